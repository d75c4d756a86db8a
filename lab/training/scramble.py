"""Training text whose order is destroyed, by the reorderings of the probe `order`."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

import posenc
from data.corpus import Tokens
from data.errors import UserError
from data.tokenizer import Tokenizer
from lab.probes.words import REORDERINGS, split_sentences, split_words
from lab.settings import Settings

VARIANTS = {"words": "shuffle", "sentences": "sentence", "reverse": "reverse"}  # their names in the probe


def read_scramble(settings: Settings) -> tuple[str, int]:
    """The probe's variant, and how many words it takes at a time: 0 means all."""
    if settings.data == "recall":
        raise UserError("scramble needs real text, and the recall task has no words.")
    name, options = posenc.split_spec(settings.scramble)
    window = options.pop("window", None) if name == "words" else None
    if name not in VARIANTS or options:
        raise UserError(f"scramble is none, words, words:window=N, sentences or reverse, not {settings.scramble!r}.")
    if window is not None and not (window.isdecimal() and int(window) >= 2):
        raise UserError(f"window takes a whole number of words, at least 2: {settings.scramble}")
    return VARIANTS[name], int(window or 0)


@dataclass
class Scrambler:
    tokenizer: Tokenizer
    spaces: bool  # whether they separate the text's words
    variant: str
    window: int

    def __call__(self, tokens: Tokens, rng: np.random.Generator) -> Tokens:
        """One training sequence with its words reordered. Its edges may have cut the outer two, so those stay."""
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
