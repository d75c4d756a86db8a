"""Tiny models for tests."""

import torch
from nanopos.model import GPT, GPTConfig

TINY = {"vocab_size": 37, "block_size": 16, "n_layer": 2, "n_head": 4, "n_embd": 32}


def randomised(posenc="rope", seed=0, **config):
    """A tiny model in eval mode with noise on every parameter: a fresh one ignores its attention, being all zeros."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = GPT(GPTConfig(**TINY | config, posenc=posenc))
        for name, parameter in model.named_parameters():
            matrix = parameter.ndim == 2 and not name.startswith("posenc.")
            parameter.add_(torch.randn_like(parameter), alpha=parameter.size(1) ** -0.5 if matrix else 0.3)
    return model.eval()


def tokens(*shape, seed=0, vocab_size=TINY["vocab_size"]):
    return torch.randint(vocab_size, shape, generator=torch.Generator().manual_seed(seed))
