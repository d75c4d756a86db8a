"""Print a prompt and a model's continuation of it.

python sample.py --prompt="The state of the Union is"
python sample.py out/sinusoidal --max_new_tokens=400 --extend=plain
python sample.py hf:openai-community/gpt2 --prompt_file=opening.txt
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import torch

from data.errors import UserError, notice
from lab.checkpoint import load_model
from lab.cli import Parser, short_errors
from lab.device import out_of_memory, using_device
from lab.inference.generate import Sampler, choose_extension, generate, stream_text
from lab.inference.options import SampleOptions
from lab.inference.scoring import refuse_broken_weights, refuse_unknown_ids
from lab.options import checked
from lab.plugins import plugged_in

MEMORY_ADVICE = "Lower --max_new_tokens, or leave --extend out."


def sample(run: str | Path | None = None, *, stream: TextIO | None = None, **flags: Any) -> list[str]:
    """sample(run, prompt="We") is `python sample.py RUN --prompt=We`. Returns the texts, each with the prompt.

    They are also written to any `stream`, as they come.
    """

    def show(text: str) -> None:
        if stream:
            print(text, end="", file=stream, flush=True)

    options = SampleOptions(**checked(SampleOptions, flags))
    prompt = options.read_prompt()
    for message in options.idle():
        notice(message)
    with plugged_in(options.plugin), out_of_memory(MEMORY_ADVICE), using_device(options.device) as device:
        model, tokenizer = load_model(run)
        if not model.config.causal:
            raise UserError("this model was trained with objective=mlm: it fills in masks, and cannot continue a text.")
        model.to(device)
        refuse_broken_weights(model)
        prompt_ids = tokenizer.encode_prompt(prompt) or [tokenizer.eot]
        refuse_unknown_ids(model, max(prompt_ids))
        extension = choose_extension(model, options.extend, len(prompt_ids) + options.max_new_tokens - 1)
        sampler = Sampler(options.temperature, options.top_k, options.top_p)
        generator = torch.Generator().manual_seed(options.seed)

        texts: list[str] = []
        for _ in range(options.num_samples):
            if texts:
                show("---\n")
            text = prompt
            show(prompt)
            tokens = generate(model, prompt_ids, options.max_new_tokens, sampler, generator, extension)
            for piece in stream_text(tokenizer, tokens):
                text += piece
                show(piece)
            show("\n")
            texts.append(text)
    return texts


def main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        parser = Parser("sample", __doc__, SampleOptions)
        parser.add_run()
        sample(**parser.read(argv), stream=sys.stdout)


if __name__ == "__main__":
    main()
