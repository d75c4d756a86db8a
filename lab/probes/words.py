"""Words and sentences in a row of tokens, and ways to reorder them that keep the same tokens."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from data.corpus import Tokens
from data.tokenizer import Tokenizer

Word = list[int]  # the slots of its tokens
Sentence = list[Word]
NO_SPACES = "the text has no spaces, so each token counts as a word"
SENTENCE_END = re.compile(r"""[.!?。！？]["'”’)\]]*\s*$""")


def has_spaces(tokenizer: Tokenizer, documents: Sequence[Tokens]) -> bool:
    sample = np.concatenate([text[:2000] for text in documents[:50]])
    text = tokenizer.decode(sample.tolist())
    return 20 * len(text.split()) > len(text)


def split_words(tokenizer: Tokenizer, tokens: Tokens, spaces: bool) -> list[Word]:
    """A word is led by its whitespace. Without spaces, every token is a word."""
    words: list[Word] = []
    after_space = False
    for slot, token in enumerate(tokens.tolist()):
        piece = tokenizer.token_bytes(token)
        if not words or not spaces or (piece[:1].isspace() and not after_space):
            words.append([])
        words[-1].append(slot)
        after_space = piece[-1:].isspace()
    return words


def split_sentences(tokenizer: Tokenizer, tokens: Tokens, words: list[Word]) -> list[Sentence]:
    """A sentence ends at a full stop, a question mark, an exclamation mark or a blank line."""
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
    """A random order other than the original one, where there is another."""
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
