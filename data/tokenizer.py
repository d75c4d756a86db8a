"""Each tokenizer has one id, `eot`, that starts a document, and a `state()` from which it can be rebuilt offline."""

import base64
import codecs
import json
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.errors import UserError, notice

Encoded = NDArray[np.uint32]  # the ids of a piece of text

TOKENIZERS = ("bpe", "gpt2", "char", "byte")
GPT2_REPO = "openai-community/gpt2"
GPT2_MERGES_SHA256 = "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5"
GPT2_VOCAB_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"
PLAIN_SENTENCE = "The cat sat on the mat."
# GPT-2's way of splitting text into words before merging: a space leads its word.
PATTERN = r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"""
# These stand for eot in a stream of bytes or text. UTF-8 never uses the byte, and "surrogateescape" decodes it to MARK.
MARK_BYTE = b"\xff"
MARK = "\udcff"
# These match up to the last word that a space, a new document or a line end follows. No token spans such a place.
_TO_LAST_WORD_END = re.compile(rf"(?s).*[^\s{MARK}](?=[ {MARK}])")
_TO_LAST_LINE_END = re.compile(rf"(?s).*[^\s{MARK}](?=\n)")


def pieces(blocks: Iterable[str], size: int = 1 << 16) -> Iterator[str]:
    """Yield the same text in pieces of at most `size` characters, cut between words wherever there are any.

    That bounds memory, and keeps from tiktoken the very long runs that overflow its regex engine.
    Where a run has no such place, the tokens at the cut can differ from those of the uncut text.
    """
    text = ""
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > size:
            limit = start + size
            cut = _TO_LAST_WORD_END.match(text, start, limit) or _TO_LAST_LINE_END.match(text, start, limit)
            end = cut.end() if cut else limit
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def utf8(text: str) -> bytes:
    """Encode text as UTF-8. Half of a surrogate pair, such as a cut emoji in JSON, becomes U+FFFD."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return re.sub("[\ud800-\udfff]", "\ufffd", text).encode()


class Tokenizer(ABC):
    def __init__(self, name: str, vocab: list[bytes], eot: int) -> None:
        self.name = name
        self.vocab = vocab  # each token's bytes, by id
        self.eot = eot
        self.vocab_size = len(vocab)

    @abstractmethod
    def encode_piece(self, text: str, first: bool) -> Encoded:
        """Encode one of the `pieces` of a text. It is `first` if it starts its document. This is thread-safe."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return plain strings and integers, from which `from_state` rebuilds this tokenizer."""

    def encode(self, text: str) -> list[int]:
        """Encode text without adding or parsing special tokens. A literal <|endoftext|> is ordinary text."""
        ids: list[int] = []
        for index, piece in enumerate(pieces([text])):
            ids += self.encode_piece(piece, first=index == 0).tolist()
        return ids

    def encode_prompt(self, text: str) -> list[int]:
        """Encode text that a model is to continue."""
        return self.encode(text)

    def encode_document(self, text: str, has_words: bool) -> list[int]:
        """Encode text to be scored on its own. A leading space gives the first word its usual tokens."""
        return [self.eot, *self.encode(" " + text.strip() if has_words else text.strip())]

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def stream(self, tokens: Iterable[int], has_begun: bool = True) -> Iterator[str]:
        """Decode tokens as they come. A split character comes out whole, and a new document after a blank line."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for token in tokens:
            piece = self.token_bytes(token)
            if piece and not has_begun:
                has_begun = True
                # Decoding drops the space that SentencePiece puts before a text.
                opening = self.decode([token]).encode()
                piece = opening if piece.endswith(opening) else piece
            yield decoder.decode(b"\n\n" if token == self.eot else piece)
        yield decoder.decode(b"", final=True)

    def token_bytes(self, id: int) -> bytes:
        """Return a token's bytes. A special token has none, nor has an id that only pads a vocabulary."""
        return self.vocab[id] if id < self.vocab_size else b""


class ByteTokenizer(Tokenizer):
    def __init__(self) -> None:
        super().__init__("byte", [bytes([i]) for i in range(256)] + [b""], eot=256)

    def encode_piece(self, text: str, first: bool) -> Encoded:
        return np.frombuffer(utf8(text), np.uint8).astype(np.uint32)

    def state(self) -> dict[str, Any]:
        return {"kind": "byte"}


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class CharTokenizer(Tokenizer):
    def __init__(self, chars: str) -> None:
        super().__init__("char", [char.encode() for char in chars] + [b""], eot=len(chars))
        self.chars = chars
        # This maps each code point to its id, or to eot if it is unknown.
        self._ids = np.full(sys.maxunicode + 1, self.eot, np.uint32)
        self._ids[_code_points(chars)] = np.arange(len(chars))

    def encode_piece(self, text: str, first: bool) -> Encoded:
        ids = self._ids[_code_points(text)]
        unknown = ids == self.eot
        if unknown.any():
            char = text[unknown.argmax()]
            raise UserError(
                f"the character {char!r} (U+{ord(char):04X}) is not in this model's char vocabulary: "
                "remove it, or train with --tokenizer=bpe, which takes any text"
            )
        return ids

    def state(self) -> dict[str, Any]:
        return {"kind": "char", "chars": self.chars}


class BPETokenizer(Tokenizer):
    """This is a byte-level BPE that tiktoken runs. `tokens` are in the order of their merges, and eot follows them."""

    def __init__(self, name: str, tokens: list[bytes]) -> None:
        super().__init__(name, [*tokens, b""], eot=len(tokens))

    @cached_property
    def _encoding(self) -> Any:
        import tiktoken

        ranks = {token: rank for rank, token in enumerate(self.vocab[:-1])}
        return tiktoken.Encoding(self.name, pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})

    def encode_piece(self, text: str, first: bool) -> Encoded:
        valid_text = utf8(text).decode()
        return self._encoding.encode_to_numpy(valid_text, disallowed_special=())

    def state(self) -> dict[str, Any]:
        # One string rather than a list: torch's weights_only loader is slow on 50,000 items.
        tokens = b" ".join(base64.b64encode(token) for token in self.vocab[:-1])
        return {"kind": self.name, "tokens": tokens.decode()}


class HubTokenizer(Tokenizer):
    """This wraps a pretrained model's tokenizer.json. `files` holds its other files, which an export needs."""

    def __init__(self, tokenizer_json: str, eot: int, files: dict[str, str] | None = None) -> None:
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
        self.files = files or {}
        self._inner.encode_special_tokens = True  # that is, as ordinary text
        self._inner.no_truncation()
        self._inner.no_padding()
        super().__init__("hub", self._read_vocab(eot), eot)

    def _read_vocab(self, eot: int) -> list[bytes]:
        decoder = json.dumps(json.loads(self._json)["decoder"], ensure_ascii=False)
        to_bytes = _wordpiece_bytes
        if "ByteLevel" in decoder:
            to_bytes = _byte_level_bytes
        elif "▁" in decoder:
            to_bytes = _sentencepiece_bytes

        spellings = self._inner.get_vocab(with_added_tokens=False)
        by_id = {token_id: to_bytes(spelling) for spelling, token_id in spellings.items()}
        for token_id, added in self._inner.get_added_tokens_decoder().items():
            if added.special:
                by_id[token_id] = b""
            else:
                by_id.setdefault(token_id, added.content.encode())
        by_id[eot] = b""
        return [by_id.get(token_id, b"") for token_id in range(max(by_id) + 1)]

    def encode_prompt(self, text: str) -> list[int]:
        """Encode as transformers does, with any start token and with special tokens parsed, but add no end token."""
        self._inner.encode_special_tokens = False
        try:
            encoded = self._inner.encode(utf8(text).decode())
        finally:
            self._inner.encode_special_tokens = True
        own_places = [place for place, sequence in enumerate(encoded.sequence_ids) if sequence is not None]
        return encoded.ids[: max(own_places, default=0) + 1]

    def encode_document(self, text: str, has_words: bool) -> list[int]:
        adds_start_token = self.encode_prompt("a")[0] != self._encode("a")[0]
        return self.encode_prompt(text) if adds_start_token else [self.eot, *self.encode_prompt(text)]

    def checked(self) -> "HubTokenizer":
        """Warn if the tokenizer garbles text. A run that was trained with such a one must still open."""
        with suppress(Exception):  # the library raises one for a letter that it lacks
            if self.decode(self.encode(PLAIN_SENTENCE)).replace(" .", ".").strip().lower() == PLAIN_SENTENCE.lower():
                return self
        notice(f"warning: this model's tokenizer cannot give back {PLAIN_SENTENCE!r}, so the model sees another text")
        return self

    def _encode(self, text: str) -> list[int]:
        valid_text = utf8(text).decode()
        # Of the library's calls, only those for batches let other threads run.
        batch = self._inner.encode_batch_fast([valid_text], add_special_tokens=False)
        return batch[0].ids

    def encode_piece(self, text: str, first: bool) -> Encoded:
        if not first:
            # SentencePiece puts a space before whatever it is given: let a dummy word take that space.
            dummy = self._encode("a")
            ids = self._encode("a" + text)
            if ids[: len(dummy)] == dummy:
                return np.array(ids[len(dummy) :], np.uint32)
        return np.array(self._encode(text), np.uint32)

    def decode(self, ids: Iterable[int]) -> str:
        ordinary_ids = [int(token_id) for token_id in ids if self.token_bytes(token_id)]
        return self._inner.decode(ordinary_ids)  # takes SentencePiece's leading space off again

    def state(self) -> dict[str, Any]:
        return {"kind": "hub", "json": self._json, "eot": self.eot} | ({"files": self.files} if self.files else {})


# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the other 68 as U+0100 onwards.
_INVISIBLE_BYTES = [*range(33), *range(127, 161), 173]
_BYTE_OF_STAND_IN = {0x100 + index: byte for index, byte in enumerate(_INVISIBLE_BYTES)}


def _byte_level_bytes(token: str) -> bytes:
    try:
        return token.translate(_BYTE_OF_STAND_IN).encode("latin-1")
    except UnicodeEncodeError:  # an added token, spelled as it is
        return token.encode()


def _sentencepiece_bytes(token: str) -> bytes:
    single_byte = re.fullmatch("<0x([0-9A-F]{2})>", token)
    if single_byte:
        return bytes.fromhex(single_byte[1])
    return token.replace("▁", " ").encode()


def _wordpiece_bytes(token: str) -> bytes:
    """A token that starts a word gets a space before it. Punctuation stays with the word that it follows."""
    if token.startswith("##") or not token[:1].isalnum():
        return token.removeprefix("##").encode()
    return f" {token}".encode()


def from_state(state: dict[str, Any]) -> Tokenizer:
    match state.get("kind"):
        case "byte":
            return ByteTokenizer()
        case "char":
            return CharTokenizer(state["chars"])
        case "bpe" | "gpt2":
            tokens = [base64.b64decode(token) for token in state["tokens"].split()]
            return BPETokenizer(state["kind"], tokens)
        case "hub":
            return HubTokenizer(state["json"], state["eot"], state.get("files")).checked()
    raise UserError(f"unknown kind of tokenizer {state.get('kind')!r}: a newer nanopos may read it")


# The functions below get the vocabulary of each named tokenizer.


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    import rustbpe

    # A merge rewrites each word that it touches, so text without spaces is cut into short words.
    short_pieces = (piece for text in texts for piece in pieces([text], 256))
    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(short_pieces, vocab_size - 1, pattern=PATTERN)  # eot is the last id
    by_rank = sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])
    tokens = [bytes(token) for token, _rank in by_rank]
    distinct_tokens = list(dict.fromkeys(tokens))  # two merges can spell the same bytes
    tokenizer = BPETokenizer("bpe", distinct_tokens)
    if tokenizer.vocab_size < vocab_size:
        notice(f"the text has enough variety for {tokenizer.vocab_size:,} token ids, not {vocab_size:,}")
    return tokenizer


def collect_chars(texts: Iterable[str]) -> Tokenizer:
    seen: set[str] = set()
    for text in texts:
        seen.update(text)
    return CharTokenizer("".join(sorted(seen - {MARK})))


def load_gpt2() -> Tokenizer:
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks

    try:
        merges = _gpt2_file("merges.txt")
        vocab = _gpt2_file("vocab.json")
        ranks = data_gym_to_mergeable_bpe_ranks(merges, vocab, GPT2_MERGES_SHA256, GPT2_VOCAB_SHA256)
    except Exception as error:  # the Hub client's errors share no base class
        raise UserError(
            f"cannot get GPT-2's vocabulary from {GPT2_REPO} on Hugging Face ({type(error).__name__}): "
            "check the connection, or use --tokenizer=bpe, which needs no download"
        ) from None
    return BPETokenizer("gpt2", sorted(ranks, key=lambda token: ranks[token]))


def _gpt2_file(name: str) -> str:
    """Return a file of GPT-2's vocabulary. It comes from Hugging Face, as tiktoken's own download has no timeout."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(GPT2_REPO, name)
    if isinstance(cached, str):
        return cached
    return hf_hub_download(GPT2_REPO, name)
