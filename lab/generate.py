"""Drawing tokens from a model through its cache, and turning them into text as they come."""

import codecs
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from data.tokenizer import Tokenizer
from lab.extend import Extension
from lab.scoring import position_ids
from model import GPT


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.8
    top_k: int = 200  # 0 means no limit
    top_p: float = 1.0

    def draw(self, logits: Tensor, generator: torch.Generator) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        logits, ids = logits.cpu().double().topk(min(self.top_k or len(logits), len(logits)))
        p = ((logits - logits[0]) / self.temperature).softmax(0)
        if self.top_p < 1:  # the fewest tokens that hold top_p of the mass
            p[1:][p.cumsum(0)[:-1] >= self.top_p] = 0
        return int(ids[torch.multinomial(p, 1, generator=generator)])


def default_extension(model: GPT) -> Extension:
    """Cropping is sound for every encoding. Dropping a quarter at a time keeps the cache in use."""
    return Extension("crop", math.ceil(model.config.block_size / 4))


@torch.inference_mode()
def generate(
    model: GPT, prompt: list[int], count: int, sampler: Sampler, generator: torch.Generator, extension: Extension
) -> Iterator[int]:
    model = extension.apply(model, len(prompt) + count - 1)
    L, tokens, new, cache = model.config.block_size, list(prompt), prompt, model.new_cache()
    ids = position_ids(model, L if extension.name == "crop" else len(prompt) + count - 1)
    for _ in range(count):
        if extension.name == "crop" and cache.length + len(new) > L:
            keep = max(1, L + 1 - int(extension.option or 1)) if cache.length else L
            new, cache = tokens[-keep:], model.new_cache()
        pos = None if ids is None else ids[cache.length : cache.length + len(new)]
        hidden = model.hidden(torch.tensor([new], device=model.embed.weight.device), pos, cache)
        new = [sampler.draw(model.logits(hidden[0, -1]), generator)]
        tokens += new
        yield new[0]


def stream_text(tokenizer: Tokenizer, tokens: Iterable[int]) -> Iterator[str]:
    """A character that is split over tokens comes out whole. A new document starts after a blank line."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for token in tokens:
        yield decoder.decode(tokenizer.token_bytes(token) or b"\n\n" * (token == tokenizer.eot))
    yield decoder.decode(b"", final=True)


def short_sample(model: GPT, tokenizer: Tokenizer, opening: list[int], count: int = 80) -> str:
    """For summaries and reports: some tokens of real text, continued with the default settings."""
    tokens = generate(model, opening, count, Sampler(), torch.Generator().manual_seed(0), default_extension(model))
    return "".join(stream_text(tokenizer, [*opening, *tokens])).strip()
