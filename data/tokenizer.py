"""Tokenizers. Each has one `eot` id that starts a document, and a `state()` from which it can be rebuilt offline."""

import base64
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.errors import UserError

Ids = NDArray[np.uint32]

# GPT-2's way of splitting text into words before merging: a space leads its word.
PATTERN = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""
# Stands for eot in a stream of text. It is how "surrogateescape" decodes the byte 0xFF, which UTF-8 never uses.
MARK = "\udcff"
# The last place where a word ends and a space or a document begins, or else a line ends. No token spans it.
_CUTS = [re.compile(rf"(?s).*[^\s{MARK}](?=[{after}])") for after in (" " + MARK, "\n")]


def pieces(blocks: Iterable[str], size: int = 1 << 16) -> Iterator[str]:
    """The same text in pieces of at most `size` characters, cut between words wherever there are any.

    That bounds memory, and keeps from tiktoken the very long runs that overflow its regex engine.
    """
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > size:
            cut = _CUTS[0].match(text, start, start + size) or _CUTS[1].match(text, start, start + size)
            end = cut.end() if cut else start + size
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def utf8(text: str) -> bytes:
    """Half of a surrogate pair, as left by a cut emoji in JSON or a bad byte in argv, becomes U+FFFD."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return re.sub("[\ud800-\udfff]", "\ufffd", text).encode()


def code_points(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class Tokenizer(ABC):
    def __init__(self, name: str, vocab: list[bytes], eot: int) -> None:
        self.name, self.vocab, self.eot, self.vocab_size = name, vocab, eot, len(vocab)

    @abstractmethod
    def encode_piece(self, text: str, first: bool) -> Ids:
        """The ids of one of `pieces`; `first` says that it starts its document. Safe to call from many threads."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Plain strings and integers, from which `from_state` rebuilds this tokenizer."""

    def encode(self, text: str) -> list[int]:
        """Special tokens are neither added nor parsed: a literal <|endoftext|> is ordinary text."""
        return [i for n, piece in enumerate(pieces([text])) for i in self.encode_piece(piece, n == 0).tolist()]

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        """Empty for a special token, and for the ids past the vocabulary that a padded model has."""
        return self.vocab[id] if id < self.vocab_size else b""


class ByteTokenizer(Tokenizer):
    def __init__(self) -> None:
        super().__init__("byte", [bytes([i]) for i in range(256)] + [b""], 256)

    def encode_piece(self, text: str, first: bool) -> Ids:
        return np.frombuffer(utf8(text), np.uint8).astype(np.uint32)

    def state(self) -> dict[str, Any]:
        return {"kind": "byte"}


class CharTokenizer(Tokenizer):
    def __init__(self, chars: str) -> None:
        super().__init__("char", [char.encode() for char in chars] + [b""], len(chars))
        self.chars = chars
        self._ids = np.full(0x110000, self.eot, np.uint32)  # by code point; eot stands for "unknown"
        self._ids[code_points(chars)] = np.arange(len(chars))

    def encode_piece(self, text: str, first: bool) -> Ids:
        ids = self._ids[code_points(text)]
        if (unknown := ids == self.eot).any():
            char = text[unknown.argmax()]
            raise UserError(
                f"the character {char!r} (U+{ord(char):04X}) is not in this model's char vocabulary: "
                "remove it, or train with --tokenizer=bpe, which takes any text"
            )
        return ids

    def state(self) -> dict[str, Any]:
        return {"kind": "char", "chars": self.chars}


class BPETokenizer(Tokenizer):
    """Byte-level BPE run by tiktoken. `tokens` are in the order of their merges, and eot comes after them."""

    def __init__(self, name: str, tokens: list[bytes]) -> None:
        super().__init__(name, [*tokens, b""], len(tokens))

    @cached_property
    def _encoding(self) -> Any:
        import tiktoken

        ranks = {token: rank for rank, token in enumerate(self.vocab[:-1])}
        return tiktoken.Encoding(self.name, pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})

    def encode_piece(self, text: str, first: bool) -> Ids:
        return self._encoding.encode_to_numpy(utf8(text).decode(), disallowed_special=())

    def state(self) -> dict[str, Any]:
        # One string rather than a list: torch's weights_only loader is slow on 50,000 items.
        return {"kind": self.name, "tokens": b" ".join(map(base64.b64encode, self.vocab[:-1])).decode()}


class HubTokenizer(Tokenizer):
    """A pretrained model's tokenizer.json: byte-level BPE (GPT-2, SmolLM) or SentencePiece-style (Llama 2)."""

    def __init__(self, tokenizer_json: str, eot: int) -> None:
        try:
            import tokenizers
        except ImportError:
            raise UserError("a pretrained tokenizer needs another package: pip install 'tokenizers<1'") from None
        if not tokenizers.__version__.startswith("0."):
            raise UserError(f"tokenizers {tokenizers.__version__} has another interface: pip install 'tokenizers<1'")
        try:
            self._inner = tokenizers.Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"tokenizer.json cannot be read ({error}): download the model again") from None
        self._json = tokenizer_json
        self._inner.encode_special_tokens = True  # that is, as ordinary text
        self._inner.no_truncation()
        self._inner.no_padding()

        decoder = json.dumps(json.loads(tokenizer_json)["decoder"], ensure_ascii=False)
        if "ByteLevel" not in decoder and "▁" not in decoder:
            raise UserError("tokenizer.json is neither byte-level BPE nor SentencePiece-style: choose another model")
        to_bytes = _byte_level_bytes if "ByteLevel" in decoder else _sentencepiece_bytes
        by_id = {i: to_bytes(token) for token, i in self._inner.get_vocab(with_added_tokens=False).items()}
        for i, added in self._inner.get_added_tokens_decoder().items():
            by_id[i] = b"" if added.special else by_id.get(i, added.content.encode())
        by_id[eot] = b""
        super().__init__("hub", [by_id.get(i, b"") for i in range(max(by_id) + 1)], eot)

    def _encode(self, text: str) -> list[int]:
        # Of the library's calls, only those for batches let other threads run.
        return self._inner.encode_batch_fast([utf8(text).decode()], add_special_tokens=False)[0].ids

    def encode_piece(self, text: str, first: bool) -> Ids:
        if not first:
            # SentencePiece puts a space before whatever it is given: let a dummy word take that space.
            dummy, ids = self._encode("a"), self._encode("a" + text)
            if ids[: len(dummy)] == dummy:
                return np.array(ids[len(dummy) :], np.uint32)
        return np.array(self._encode(text), np.uint32)

    def decode(self, ids: Iterable[int]) -> str:
        return self._inner.decode([int(i) for i in ids if self.token_bytes(i)])  # takes that space off again

    def state(self) -> dict[str, Any]:
        return {"kind": "hub", "json": self._json, "eot": self.eot}


# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the other 68 as U+0100 onwards.
_INVISIBLE = {0x100 + n: byte for n, byte in enumerate([*range(33), *range(127, 161), 173])}


def _byte_level_bytes(token: str) -> bytes:
    try:
        return token.translate(_INVISIBLE).encode("latin-1")
    except UnicodeEncodeError:  # an added token, spelled as it is
        return token.encode()


def _sentencepiece_bytes(token: str) -> bytes:
    return bytes.fromhex(token[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", token) else token.replace("▁", " ").encode()


def from_state(state: dict[str, Any]) -> Tokenizer:
    match state.get("kind"):
        case "byte":
            return ByteTokenizer()
        case "char":
            return CharTokenizer(state["chars"])
        case "bpe" | "gpt2":
            return BPETokenizer(state["kind"], [base64.b64decode(token) for token in state["tokens"].split()])
        case "hub":
            return HubTokenizer(state["json"], state["eot"])
    raise UserError(f"unknown kind of tokenizer {state.get('kind')!r}: a newer nanopos may read it")
