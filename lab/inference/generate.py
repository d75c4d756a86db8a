"""Drawing tokens from a model through its cache, and turning them into text as they come."""

import codecs
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from data.errors import UserError, notice
from data.tokenizer import Tokenizer
from lab.inference.extend import Extension
from lab.inference.scoring import position_ids
from model import GPT
from posenc import EncodingError


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.8
    top_k: int = 200  # 0 means no limit
    top_p: float = 1.0

    def draw(self, logits: Tensor, generator: torch.Generator) -> int:
        if not logits.isfinite().all():
            raise UserError("the model's logits are not finite here, so no token can be drawn.")
        if self.temperature == 0:
            return int(logits.argmax())
        count = min(self.top_k or len(logits), len(logits))
        logits, ids = logits.cpu().double().topk(count)
        p = ((logits - logits[0]) / self.temperature).softmax(0)
        if self.top_p < 1:  # the fewest tokens that hold top_p of the mass
            mass_before = p.cumsum(0)[:-1]
            p[1:][mass_before >= self.top_p] = 0
        return int(ids[torch.multinomial(p, 1, generator=generator)])


def default_extension(model: GPT) -> Extension:
    """Cropping is sound for every encoding. Dropping a quarter at a time keeps the cache in use."""
    return Extension("crop", math.ceil(model.config.block_size / 4))


def choose_extension(model: GPT, spec: str, length: int) -> Extension:
    """The method that the user names, or the default. It is checked for `length` tokens, and announced if it acts."""
    extension = Extension.parse(spec) if spec else default_extension(model)
    try:
        extension.apply(model, length)
    except EncodingError as error:
        raise UserError(f"--extend={extension} cannot reach {length} tokens: {error}. Leave --extend out.") from None
    L = model.config.block_size
    if spec and (reason := extension.why_idle(model, length)):
        notice(reason)
    elif length > L and extension.name == "crop":
        seen = f"{L + 1 - int(extension.option)} to {L}" if extension.option > 1 else L
        notice(
            f"past its training length the model reruns on the last {seen} tokens; "
            "--extend=plain lets the context grow instead"
        )
    elif length > L:
        notice(f"the context grows past the training length of {L} tokens, with --extend={extension}")
    return extension


@torch.inference_mode()
def generate(
    model: GPT, prompt: list[int], count: int, sampler: Sampler, generator: torch.Generator, extension: Extension
) -> Iterator[int]:
    length = len(prompt) + count - 1  # the last token drawn is never fed
    model = extension.apply(model, length)
    L = model.config.block_size
    crops = extension.name == "crop"
    ids = position_ids(model, L if crops else length)
    tokens = list(prompt)
    unseen = prompt  # by the cache
    cache = model.new_cache()
    for _ in range(count):
        if crops and cache.length + len(unseen) > L:  # start again from position 0
            stride = int(extension.option or 1)
            keep = max(1, L + 1 - stride) if cache.length else L
            unseen = tokens[-keep:]
            cache = model.new_cache()
        pos = None if ids is None else ids[cache.length : cache.length + len(unseen)]
        hidden = model.hidden(torch.tensor([unseen], device=model.device), pos, cache)
        token = sampler.draw(model.logits(hidden[0, -1]), generator)
        tokens.append(token)
        unseen = [token]
        yield token


def stream_text(tokenizer: Tokenizer, tokens: Iterable[int]) -> Iterator[str]:
    """A character that is split over tokens comes out whole. A new document starts after a blank line."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for token in tokens:
        yield decoder.decode(b"\n\n" if token == tokenizer.eot else tokenizer.token_bytes(token))
    yield decoder.decode(b"", final=True)


def short_sample(model: GPT, tokenizer: Tokenizer, opening: list[int], count: int = 80) -> str:
    """For summaries and reports: some tokens of real text, continued with the default settings."""
    tokens = generate(model, opening, count, Sampler(), torch.Generator().manual_seed(0), default_extension(model))
    return "".join(stream_text(tokenizer, [*opening, *tokens])).strip()
