"""Print a prompt and a model's continuation of it.

python sample.py --prompt="The state of the Union is"
python sample.py out/sinusoidal --max_new_tokens=400 --extend=plain
python sample.py hf:openai-community/gpt2 --prompt_file=opening.txt
"""

import argparse
import sys
from os.path import expanduser

from lab.cli import Parser, UserError, number, say, short_errors


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser("sample", __doc__)
    add = parser.add_argument
    add("run", nargs="?", metavar="RUN", help="a run folder, a checkpoint or hf:owner/name (default: the latest run)")
    prompt = parser.add_mutually_exclusive_group().add_argument
    prompt("--prompt", default="", help="the text to continue; an empty one starts a document")
    prompt("--prompt_file", type=expanduser, help="a file that holds the prompt")
    add("--text_encoding", default="auto", help="of the prompt file, as in cp1252")
    add("--max_new_tokens", type=number(int, 0), default=200, help="(default: 200)")
    add("--temperature", type=number(float, 0), default=0.8, help="0 is greedy (default: 0.8)")
    add("--top_k", type=number(int, 0), default=200, help="draw from this many tokens; 0 means all (default: 200)")
    add("--top_p", type=number(float, 0, 1), default=1.0, help="draw from the tokens that hold this mass (default: 1)")
    add("--seed", type=number(int, 0, 2**63), default=0, help="(default: 0)")
    add("--num_samples", type=number(int, 1), default=1, help="(default: 1)")
    add(
        "--extend",
        help="past the training length: plain, crop, window, linear, ntk, yarn, llama3, logn or rerope\n"
        "(default: crop, by a quarter of the training length at a time)",
    )
    add("--device", default="auto", help="cpu, cuda or mps (default: auto)")
    return parser.read(argv)


if __name__ == "__main__":  # before torch's import, so that --help and a bad flag answer at once
    with short_errors():
        ARGS = parse(sys.argv[1:])

from pathlib import Path

import torch

from data.text import read_text
from lab.checkpoint import load_model
from lab.device import choose_device, out_of_memory
from lab.extend import Extension
from lab.generate import Sampler, default_extension, generate, stream_text
from posenc import EncodingError


def sample(args: argparse.Namespace) -> None:
    chosen = Extension.parse(args.extend) if args.extend else None
    text = "".join(read_text(Path(args.prompt_file), args.text_encoding)) if args.prompt_file else args.prompt
    device = choose_device(args.device)
    model, tokenizer = load_model(args.run)
    if not model.config.causal:
        raise UserError("this model was trained with objective=mlm: it fills in masks, and cannot continue a text.")
    prompt = tokenizer.encode(text) or [tokenizer.eot]
    extension = chosen or default_extension(model)
    length, L = len(prompt) + args.max_new_tokens - 1, model.config.block_size
    try:
        extension.apply(model.to(device), length)
    except EncodingError as error:
        raise UserError(f"--extend={extension} cannot reach {length} tokens: {error}. Leave --extend out.") from None
    if length > L and extension.name != "crop":
        say(f"the context grows past the training length of {L} tokens, with --extend={chosen}")
    elif length > L:
        seen = "the last " + f"{L + 1 - int(extension.option)} to " * (extension.option > 1) + f"{L} tokens"
        say(f"past its training length the model reruns on {seen}; --extend=plain lets the context grow instead")

    sampler, generator = Sampler(args.temperature, args.top_k, args.top_p), torch.Generator().manual_seed(args.seed)
    for i in range(args.num_samples):
        print("---\n" * (i > 0) + text, end="", flush=True)
        for piece in stream_text(
            tokenizer, generate(model, prompt, args.max_new_tokens, sampler, generator, extension)
        ):
            print(piece, end="", flush=True)
        print()


if __name__ == "__main__":
    with short_errors(), out_of_memory("Lower --max_new_tokens, or leave --extend out."):
        sample(ARGS)
