"""From settings to a checked experiment: its text, its model's config and its batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import posenc
from data.corpus import Corpus
from data.errors import UserError
from data.loader import Loader
from data.tokenizer import from_state
from lab.checkpoint import Checkpoint
from lab.device import memory_bytes
from lab.probes.words import has_spaces
from lab.settings import Settings
from lab.training.scaffold import check_scaffold
from lab.training.scramble import Scrambler, read_scramble
from lab.transfer import SHAPE, inherit, updates_behind
from model import GPTConfig, general_chunk_size


@dataclass
class Experiment:
    settings: Settings
    corpus: Corpus
    config: GPTConfig
    skipped_batches: int = 0  # those that init_from has seen
    source_settings: Settings | None = None  # of init_from, if nanopos trained it

    @property
    def mask_id(self) -> int | None:
        return None if self.config.causal else self.config.vocab_size - 1

    def loader(self) -> Loader:
        settings = self.settings
        return Loader(
            self.corpus,
            seed=settings.seed,
            sequences=settings.step_sequences,
            length=settings.block_size,
            mask_id=self.mask_id,
            random_positions=settings.random_positions,
            recall_steps=settings.max_iters if settings.data == "recall" else 0,
            skipped_steps=self.skipped_batches,
            in_epochs=settings.sampling == "epochs",
            scramble=self.scrambler(),
        )

    def scrambler(self) -> Scrambler | None:
        if self.settings.scramble == "none":
            return None
        tokenizer = self.corpus.tokenizer
        spaces = has_spaces(tokenizer, self.corpus.val.documents())  # as the probe decides it
        return Scrambler(tokenizer, spaces, *read_scramble(self.settings))


def load_text(settings: Settings, source: Checkpoint | None) -> Corpus:
    return settings.corpus(from_state(source["tokenizer"]) if source else None)


def plan(
    settings: Settings,
    source: Checkpoint | None,
    device: torch.device,
    load_text: Callable[[Settings, Checkpoint | None], Corpus] = load_text,
) -> Experiment:
    """Refuse what cannot work, cheap checks first. `source` is the checkpoint that init_from names, if any."""
    if source:
        settings = inherit(settings, source)
    if settings.learning_rate == 0:
        raise UserError("learning_rate must be above 0.")
    check_scaffold(settings)
    if settings.scramble != "none":
        read_scramble(settings)
    config = model_config(settings, source)
    check_memory(config, settings.batch_size, device)
    encoding = checked_encoding(config, device)

    corpus = load_text(settings, source)
    if not source:
        config.vocab_size = corpus.tokenizer.vocab_size
        if not config.causal:
            config.vocab_size += 1  # for the mask
    check_memory(config, settings.batch_size, device, encoding)
    for name, split, needed in (("training", corpus.train, settings.block_size + 1), ("validation", corpus.val, 2)):
        if len(split) < needed:
            advice = "Give more text, or lower block_size."
            raise UserError(f"{settings.data} has {len(split)} {name} tokens, and {needed} are needed. {advice}")
    if not source:
        return Experiment(settings, corpus, config)
    source_settings = Settings.from_stored(source["settings"]) if source.get("settings") else None
    return Experiment(settings, corpus, config, updates_behind(source), source_settings)


def model_config(settings: Settings, source: Checkpoint | None) -> GPTConfig:
    values: dict[str, Any] = dict(source["model_config"]) if source else {}
    for key in (*SHAPE, "block_size", "dropout", "posenc", "random_positions"):
        values[key] = getattr(settings, key)
    values["causal"] = settings.objective == "causal"
    try:
        return GPTConfig(**values)
    except ValueError as error:
        raise UserError(f"{error}.") from None


def memory_needed(config: GPTConfig, batch_size: int) -> tuple[int, int]:
    """Lower bounds in bytes: for the weights with their gradients and optimizer state, and for one pass."""
    block_weights = config.n_embd * (2 * config.n_embd + 2 * config.mlp_width)
    weights = config.n_layer * block_weights + config.vocab_size * config.n_embd
    values_per_token = config.n_layer * (6 * config.n_embd + config.mlp_width) + config.vocab_size
    return 12 * weights, 2 * batch_size * config.block_size * values_per_token


def memory_for_scores(config: GPTConfig, batch_size: int, encoding: posenc.Encoding) -> int:
    """A lower bound in bytes for attention without a fused kernel: one chunk's scores, weights and gradient."""
    if not (encoding.general or (config.random_positions and encoding.uses("distance_bias"))):
        return 0
    queries = min(config.block_size, general_chunk_size(config.block_size))
    keys = min(config.block_size, encoding.attention_window or config.block_size)
    return 3 * 4 * batch_size * config.n_head * queries * keys


def check_memory(
    config: GPTConfig, batch_size: int, device: torch.device, encoding: posenc.Encoding | None = None
) -> None:
    weights, activations = memory_needed(config, batch_size)
    needed = weights + activations
    if encoding is not None:
        needed += memory_for_scores(config, batch_size, encoding)
    available = memory_bytes(device)
    if needed > available:
        names = "n_embd, n_layer or vocab_size" if weights > available / 2 else "batch_size or block_size"
        raise UserError(
            f"this run needs over {needed / 1e9:,.0f} GB, and the {device.type} has {available / 1e9:,.0f}. "
            f"Lower {names}."
        )


def checked_encoding(config: GPTConfig, device: torch.device) -> posenc.Encoding:
    too_large = UserError(f"the parameters of {config.posenc} do not fit in memory. Lower its size.")
    try:
        encoding = posenc.build(config.posenc, config.shape)
    except posenc.EncodingError:
        if "," in config.posenc:
            raise UserError(f"a run has one encoding. To compare {config.posenc}, use ablate.py.") from None
        raise
    except (RuntimeError, MemoryError, TypeError) as error:
        if any(sign in str(error).lower() for sign in ("alloc", "overflow")):
            raise too_large from None
        raise
    if 16 * sum(p.numel() for p in encoding.parameters()) > memory_bytes(device):
        raise too_large
    if 0 < config.random_positions < config.block_size:
        raise UserError("random_positions must be at least block_size.")
    if config.random_positions > encoding.max_length:
        raise UserError(f"random_positions must be at most the {encoding.max_length} positions of {encoding.spec}.")
    return encoding
