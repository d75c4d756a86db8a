"""This module finds the words and sentences in a row of tokens, and reorders them without changing the tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import regex

from data.corpus import Tokens
from data.tokenizer import Tokenizer

Word = list[int]  # a word is the indices of its tokens
Sentence = list[Word]
NO_SPACES = "the text has no spaces between its words, so each character or longer token counts as a word"
SENTENCE_END = regex.compile(r"""\p{Sentence_Terminal}["'”’)\]」』）》»]*\s*$""")
CHARACTER = regex.compile(r"\X")  # this matches a character with its combining marks
UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")


def has_spaces(tokenizer: Tokenizer, documents: Sequence[Tokens]) -> bool:
    sample = np.concatenate([text[:2000] for text in documents[:50]])
    text = tokenizer.decode(sample.tolist())
    return 20 * len(text.split()) > len(text) > 3 * len(UNSPACED.findall(text))


def character_edges(raw: bytes) -> dict[int, bool]:
    """Map each byte offset between two characters to True if either is of a script that is written without spaces."""
    if raw.isascii():
        return dict.fromkeys(range(len(raw)), False)
    edges = {}
    offset = 0
    after_unspaced = False
    for character in CHARACTER.findall(raw.decode(errors="surrogateescape")):
        is_unspaced = bool(UNSPACED.match(character))
        is_fragment = "\udc80" <= character[0] <= "\udcbf"  # the later bytes of a character that the window cuts
        if not is_fragment:
            edges[offset] = is_unspaced or after_unspaced
        offset += len(character.encode(errors="surrogateescape"))
        after_unspaced = is_unspaced
    return edges


def split_words(tokenizer: Tokenizer, tokens: Tokens, spaces: bool) -> list[Word]:
    """Split tokens into words, each with the whitespace before it. Without spaces, a word is a character or a token."""
    pieces = [tokenizer.token_bytes(token) for token in tokens.tolist()]
    edges = character_edges(b"".join(pieces))
    words: list[Word] = []
    offset = 0
    after_space = False
    for slot, piece in enumerate(pieces):
        starts_word = not after_space and (piece[:1].isspace() or edges.get(offset))
        if not spaces:  # a line end stays with the full stop before it
            starts_word = not piece.isspace()
        if not words or (starts_word and offset in edges):
            words.append([])
        words[-1].append(slot)
        offset += len(piece)
        after_space = piece[-1:].isspace()
    return words


def split_sentences(tokenizer: Tokenizer, tokens: Tokens, words: list[Word]) -> list[Sentence]:
    """Group words into sentences, which end at a full stop, a question mark, an exclamation mark or a blank line."""
    sentences: list[Sentence] = []
    ended = True
    for word in words:
        text = b"".join(map(tokenizer.token_bytes, tokens[word].tolist())).decode(errors="replace")
        if ended or text.startswith("\n\n"):
            sentences.append([])
        sentences[-1].append(word)
        ended = bool(SENTENCE_END.search(text))
    return sentences


def flat(sentences: Sequence[Sentence]) -> list[Word]:
    return [word for sentence in sentences for word in sentence]


def moved(count: int, rng: np.random.Generator) -> list[int]:
    """Return a random permutation that is not the identity, if there is one."""
    while True:
        order = rng.permutation(count).tolist()
        if count < 2 or order != sorted(order):
            return order


def shuffle(sentences: list[Sentence], rng: np.random.Generator) -> list[Word]:
    words = flat(sentences)
    return [words[i] for i in moved(len(words), rng)]


def swap(sentences: list[Sentence], rng: np.random.Generator) -> list[Word]:
    """Exchange neighbours, pairing them from the near end."""
    words = flat(sentences)
    for i in range(len(words) - 1, 0, -2):
        words[i - 1], words[i] = words[i], words[i - 1]
    return words


REORDERINGS: dict[str, Callable[[list[Sentence], np.random.Generator], list[Word]]] = {
    "shuffle": shuffle,
    "reverse": lambda sentences, rng: flat(sentences)[::-1],
    "swap": swap,
    "sentence": lambda sentences, rng: flat([sentences[i] for i in moved(len(sentences), rng)]),
}


@dataclass
class Scrambler:
    """A scrambler destroys the word order of training text, with the reorderings of the probe `order`."""

    tokenizer: Tokenizer
    spaces: bool  # it is True if spaces separate the text's words
    variant: str
    window: int

    def __call__(self, tokens: Tokens, rng: np.random.Generator) -> Tokens:
        """Reorder the words of a training sequence. Its edges may have cut the outer two, so those stay."""
        words = split_words(self.tokenizer, tokens, self.spaces)
        inner = words[1:-1]
        if not inner:
            return tokens
        size = self.window or len(inner)
        reordered = []
        for start in range(0, len(inner), size):
            group = inner[start : start + size]
            sentences = split_sentences(self.tokenizer, tokens, group) if self.variant == "sentence" else [group]
            reordered += REORDERINGS[self.variant](sentences, rng)
        return tokens[list(chain(words[0], *reordered, words[-1]))]
