"""From given settings to a checked experiment: its text, its model's config and its batches."""

from dataclasses import dataclass
from typing import Any

import torch

import posenc
from data.corpus import Corpus
from data.loader import Loader
from data.prepare import prepare
from data.tokenizer import Tokenizer, from_state
from lab.checkpoint import Checkpoint
from lab.cli import UserError
from lab.device import memory_bytes
from lab.settings import Settings, resolve
from lab.transfer import SHAPE, inherit
from model import GPTConfig


@dataclass
class Experiment:
    settings: Settings
    corpus: Corpus
    config: GPTConfig

    def loader(self) -> Loader:
        s, mask_id = self.settings, None if self.config.causal else self.config.vocab_size - 1
        recall_steps = s.max_iters if s.data == "recall" else 0
        return Loader(self.corpus, s.seed, s.step_sequences, s.block_size, mask_id, s.random_positions, recall_steps)


def load_corpus(s: Settings, tokenizer: Tokenizer | None = None, held_out: bool = False) -> Corpus:
    return prepare(s.data, tokenizer or s.tokenizer, s.vocab_size, s.text_key, s.text_encoding, held_out)


def memory_needed(c: GPTConfig, batch_size: int) -> tuple[int, int]:
    """Lower bounds in bytes: for the weights with their gradients and optimizer state, and for one pass."""
    weights = c.n_layer * c.n_embd * (2 * c.n_embd + 2 * c.mlp_width) + c.vocab_size * c.n_embd
    per_token = c.n_layer * (6 * c.n_embd + c.mlp_width) + c.vocab_size
    return 12 * weights, 2 * batch_size * c.block_size * per_token


def check_model(config: GPTConfig, s: Settings, device: torch.device) -> None:
    weights, activations = memory_needed(config, s.batch_size)
    if weights + activations > memory_bytes(device):
        names = "n_embd, n_layer or vocab_size" if weights > memory_bytes(device) / 2 else "batch_size or block_size"
        need, have = (weights + activations) / 1e9, memory_bytes(device) / 1e9
        raise UserError(f"this run needs over {need:,.0f} GB, and the {device.type} has {have:,.0f}. Lower {names}.")
    encoding = posenc.build(config.posenc, config.shape)
    if s.random_positions and not s.block_size <= s.random_positions <= encoding.max_length:
        table = f" and at most the {encoding.max_length} positions of {encoding.spec}"
        raise UserError(f"random_positions must be at least block_size{table * (s.random_positions > s.block_size)}.")


def plan(given: dict[str, Any], source: Checkpoint | None, device: torch.device) -> Experiment:
    """Refuse what cannot work, cheap checks first. `source` is the checkpoint that init_from names, if any."""
    s = resolve(inherit(source, given) if source else given)
    if s.learning_rate == 0:
        raise UserError("learning_rate must be above 0.")
    values = {key: getattr(s, key) for key in (*SHAPE, "block_size", "dropout", "posenc", "random_positions")}
    try:
        config = GPTConfig(**(source["model_config"] if source else {}) | values | {"causal": s.objective == "causal"})
    except ValueError as error:
        raise UserError(f"{error}.") from None
    check_model(config, s, device)
    corpus = load_corpus(s, from_state(source["tokenizer"]) if source else None)
    if not source:
        config.vocab_size = corpus.tokenizer.vocab_size + (not config.causal)  # one more id, for the mask
        check_model(config, s, device)
    for name, split, needed in (("training", corpus.train, s.block_size + 1), ("validation", corpus.val, 2)):
        if len(split) < needed:
            advice = "Give more text, or lower block_size."
            raise UserError(f"{s.data} has {len(split)} {name} tokens, and {needed} are needed. {advice}")
    return Experiment(s, corpus, config)
