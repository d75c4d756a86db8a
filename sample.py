"""Print a prompt and a model's continuation of it.

python sample.py --prompt="The state of the Union is"
python sample.py out/sinusoidal --max_new_tokens=400 --extend=plain
python sample.py hf:openai-community/gpt2 --prompt_file=opening.txt
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from data.errors import UserError
from data.reading.text import read_text
from data.tokenizer import from_state
from lab.checkpoint import Stale, find, load, load_model, stale_option
from lab.cli import Parser, short_errors
from lab.device import out_of_memory, using_device
from lab.inference.extend import METHODS, Extension, borrowed, default_crop, sampling_extension
from lab.inference.scoring import has_shortcuts, position_ids, refuse_broken_weights, refuse_unknown_ids
from lab.options import checked, option
from lab.plugins import plugged_in, plugin_option
from model import GPT

MEMORY_ADVICE = "Lower --max_new_tokens, or leave --extend out."


@torch.inference_mode()
def generate(model: GPT, prompt: list[int], count: int, sampler: "Sampler", extension: Extension) -> Iterator[int]:
    """Yield `count` tokens. Each round runs the tokens that the cache has not seen, and draws from the last logits."""
    can_cache = has_shortcuts(model)  # an edit to the model can make its cache wrong
    length = len(prompt) + count - 1  # the last token that is drawn is never run
    model = extension.apply(model, length)
    most_context = model.config.block_size if extension.name == "crop" else length
    ids = position_ids(model, most_context)

    context = prompt[-most_context:]
    cache = model.new_cache()
    for _ in range(count):
        if len(context) > most_context:  # drop the oldest tokens, and start again from position 0
            context = context[min(extension.stride or 1, most_context) :]
            cache = model.new_cache()
        unseen = slice(cache.length, len(context))
        idx = torch.tensor([context[unseen]], device=model.device)
        pos = None if ids is None else ids[unseen]
        logits = model.logits(model.hidden(idx, pos, cache)[0, -1]) if can_cache else model(idx, pos)[0, -1]
        token = sampler.draw(logits)
        context.append(token)
        yield token


class Sampler:
    def __init__(self, temperature: float = 0.8, top_k: int = 200, top_p: float = 1.0, seed: int = 0) -> None:
        self.temperature = temperature
        self.top_k = top_k  # 0 means no limit
        self.top_p = top_p
        self.generator = torch.Generator().manual_seed(seed)

    def draw(self, logits: Tensor) -> int:
        if not logits.isfinite().all():
            raise UserError("the model's logits are not finite here, so no token can be drawn. Shorten the context.")
        if self.temperature == 0:
            return int(logits.argmax())
        count = min(self.top_k or len(logits), len(logits))
        logits, ids = logits.cpu().double().topk(count)
        p = ((logits - logits[0]) / self.temperature).softmax(0)
        if self.top_p < 1:  # keep the fewest tokens that hold top_p of the mass
            mass_before = p.cumsum(0)[:-1]
            p[1:][mass_before >= self.top_p] = 0
        return int(ids[torch.multinomial(p, 1, generator=self.generator)])


def short_sample(model: GPT, prompt: list[int]) -> Iterator[int]:
    """Continue the prompt with the default settings, for the summary that ends a training run."""
    return generate(model, prompt, 80, Sampler(), default_crop(model.config.block_size))


@dataclass(frozen=True)
class SampleOptions:
    prompt: str = option("", "the text to continue; an empty one starts a document", high=10_000_000)
    prompt_file: str = option("", "a file that holds the prompt", path=True)
    text_encoding: str = option("auto", "the encoding of the prompt file, as in cp1252")
    max_new_tokens: int = option(200, "how many tokens to draw", high=10_000_000)
    temperature: float = option(0.8, "the temperature of the softmax; 0 is greedy")
    top_k: int = option(200, "draw only from this many of the likeliest tokens; 0 means all")
    top_p: float = option(1.0, "draw only from the likeliest tokens that together have this probability", high=1)
    seed: int = option(0, "the seed of the draws", high=2**63)
    num_samples: int = option(1, "how many texts to make", low=1)
    extend: str = option("", f"what to do past the training length: {', '.join(METHODS)}, or a sum (default: crop)")
    device: str = option("auto", "the device: cpu, cuda or mps")
    plugin: tuple[str, ...] = plugin_option()
    stale: Stale = stale_option()

    def read_prompt(self) -> str:
        if not self.prompt_file:
            return self.prompt
        if self.prompt:
            raise UserError("give either --prompt or --prompt_file, not both.")
        return "".join(read_text(Path(self.prompt_file), self.text_encoding))


def sample(
    run: str | Path | None = None, *, model: GPT | None = None, stream: TextIO | None = None, **flags: Any
) -> list[str]:
    """Return samples, each with the prompt. The keywords are the script's flags, as in prompt="We".

    They are also written to any `stream`, as they come. A `model` takes the place of the run's own.
    """

    def show(text: str) -> None:
        if stream:
            print(text, end="", file=stream, flush=True)

    if model is not None:
        flags = {"device": str(model.device)} | flags
    options = SampleOptions(**checked(SampleOptions, flags))
    prompt = options.read_prompt()
    with plugged_in(options.plugin), out_of_memory(MEMORY_ADVICE), ExitStack() as stack:
        device = stack.enter_context(using_device(options.device))
        if model is None:
            model, tokenizer = load_model(run, stale=options.stale)
        else:
            tokenizer = from_state(load(find(run))["tokenizer"])
        if not model.config.causal:
            raise UserError("this model was trained with objective=mlm: it fills in masks, and cannot continue a text.")
        stack.enter_context(borrowed(model, device))
        refuse_broken_weights(model)
        prompt_ids = tokenizer.encode_prompt(prompt) or [tokenizer.eot]
        refuse_unknown_ids(model, max(prompt_ids))
        extension = sampling_extension(model, options.extend, len(prompt_ids) + options.max_new_tokens - 1)
        sampler = Sampler(options.temperature, options.top_k, options.top_p, options.seed)

        texts: list[str] = []
        for _ in range(options.num_samples):
            if texts:
                show("---\n")
            text = prompt
            show(prompt)
            tokens = generate(model, prompt_ids, options.max_new_tokens, sampler, extension)
            for piece in tokenizer.stream(tokens, has_begun=bool(prompt)):
                text += piece
                show(piece)
            show("\n")
            texts.append(text)
    return texts


def main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        parser = Parser("sample", __doc__, SampleOptions, common="prompt max_new_tokens temperature num_samples extend")
        parser.add_run()
        sample(**parser.read(argv), stream=sys.stdout)


if __name__ == "__main__":
    main()
