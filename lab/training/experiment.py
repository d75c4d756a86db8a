"""This module checks a run's settings, and makes its text, its model's config and its batches from them."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

import posenc
from data.corpus import Corpus, HeldOut
from data.errors import UserError
from data.examples import IGNORE, Window, refuse_too_long
from data.loader import Loader, validation_run_length, validation_windows
from data.words import Scrambler, has_spaces
from lab.checkpoint import Checkpoint, stored_config
from lab.options import LARGEST, read_number
from lab.provenance import Origin, training_origin
from lab.training.earlier import is_older_than_epochs
from lab.training.scaffold import check_scaffold
from lab.training.texts import load_text
from lab.transfer import describe_source, inherit
from model import GPTConfig
from settings import MODEL, Settings

MOST_TOKENS = 2**27  # an update may have this many tokens, since its inputs and targets are drawn at once
# These are the values of scramble, each with the name that the probe `order` gives that reordering.
VARIANTS = {"words": "shuffle", "sentences": "sentence", "reverse": "reverse"}


@dataclass
class Experiment:
    settings: Settings
    corpus: Corpus
    config: GPTConfig
    source: dict[str, Any] | None = None  # this describes the checkpoint that init_from names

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
            skipped_steps=self.source["iter"] if self.source else 0,
            first_steps=settings.first_iters if settings.first_data else 0,
            in_epochs=settings.sampling == "epochs",
            scramble=self.scrambler(),
        )

    def validation_set(self) -> tuple[list[Window], int, int]:
        """Return the validation windows, the number of targets that they score, and the bytes of text in those."""
        settings, corpus = self.settings, self.corpus
        L = settings.block_size
        if corpus.examples:  # the probe `exact` tests the longer ones
            windows = [window for _, window in corpus.examples.val if len(window[0]) <= L]
        else:
            windows = validation_windows(corpus.val, L, settings.eval_tokens, self.mask_id)
        targets = np.concatenate([targets[targets != IGNORE] for _, targets, *_ in windows])
        token_bytes = np.array([len(corpus.tokenizer.token_bytes(token)) for token in range(self.config.vocab_size)])
        return windows, len(targets), max(1, int(token_bytes[targets].sum()))

    def origin(self) -> Origin:
        source_weights = self.source["weights"] if self.source else ""
        return training_origin(self.config, source_weights) | {"the text": self.corpus.fingerprint}

    def scrambler(self) -> Scrambler | None:
        if self.settings.scramble == "none":
            return None
        tokenizer = self.corpus.tokenizer
        spaces = has_spaces(tokenizer, self.corpus.val.documents())  # the probe `order` decides it in the same way
        return Scrambler(tokenizer, spaces, *read_scramble(self.settings))


def plan(
    settings: Settings,
    source: Checkpoint | None,
    load_text: Callable[[Settings, Checkpoint | None], Corpus] = load_text,
) -> Experiment:
    """Check the settings, and prepare the text. `source` is the checkpoint that init_from names, if any."""
    if source:
        settings = inherit(settings, source)
    if settings.learning_rate == 0:
        raise UserError("learning_rate must be above 0.")
    check_scaffold(settings)
    check_first_data(settings)
    if settings.scramble != "none":
        read_scramble(settings)
    config = model_config(settings, source)
    if settings.step_tokens > MOST_TOKENS:
        raise UserError(f"the limit for an update is {MOST_TOKENS:,} tokens. Lower its sequences, or block_size.")
    check_encoding(config)

    corpus = load_text(settings, source)
    if not source:
        config.vocab_size = corpus.tokenizer.vocab_size
        if not config.causal:
            config.vocab_size += 1  # the mask token gets the last id
    if corpus.examples:
        corpus = check_examples(settings, corpus)
    for name, text in ((settings.data, corpus), (settings.first_data, corpus.first)):
        if text and not text.examples and len(text.train) <= settings.block_size:
            raise UserError(
                f"{name} has {len(text.train)} training tokens, and {settings.block_size + 1} are needed. "
                "Give more text, or lower block_size."
            )
    return Experiment(settings, corpus, config, describe_source(source) if source else None)


def check_first_data(settings: Settings) -> None:
    if not settings.first_data:
        return
    if settings.first_iters >= settings.max_iters:
        raise UserError(
            f"first_iters={settings.first_iters} leaves none of the {settings.max_iters} updates for {settings.data}. "
            "Lower first_iters, or raise max_iters."
        )
    if settings.answer_key or any(
        name == "recall" or name.startswith("task:") for name in (settings.data, settings.first_data)
    ):
        raise UserError(
            "first_data works only from one text to another, and not with a task or examples. Leave it out."
        )


def check_examples(settings: Settings, corpus: Corpus) -> Corpus:
    """Refuse examples that this run cannot learn. Return the corpus with a note of those that validation leaves out."""
    if (settings.objective, settings.scramble, settings.sampling) != ("causal", "none", "random"):
        raise UserError("objective, scramble and sampling do not apply to examples with answers. Leave them out.")
    val = [window for _, window in corpus.examples.val]
    refuse_too_long(corpus.examples.train or val, settings.block_size)
    if settings.random_positions and any(len(window) == 3 for window in val):
        raise UserError("this task gives its own position ids. Leave random_positions out.")
    n_longer = sum(len(inputs) > settings.block_size for inputs, *_ in val)
    if not n_longer:
        return corpus
    note = f"{n_longer:,} held-out examples are longer than block_size. Validation leaves them to the probe `exact`."
    held_out = corpus.val if n_longer < len(val) else HeldOut(corpus.val.tokens[:0], corpus.val.eot)
    return replace(corpus, val=held_out, notes=[*corpus.notes, note])


def read_scramble(settings: Settings) -> tuple[str, int]:
    """Return the name of the reordering, and the number of words that it takes at a time, where 0 means all."""
    if settings.data == "recall":
        raise UserError("scramble needs real text, and the recall task has no words. Leave scramble out.")
    name, options = posenc.split_spec(settings.scramble)
    window = options.pop("window", None) if name == "words" else None
    if name not in VARIANTS or options:
        raise UserError(f"scramble is none, words, words:window=N, sentences or reverse, not {settings.scramble!r}.")
    if window is not None and not (window.isdecimal() and int(window) >= 2):
        raise UserError(f"window takes a whole number of words, at least 2: {settings.scramble}")
    return VARIANTS[name], int(window or 0)


def model_config(settings: Settings, source: Checkpoint | None) -> GPTConfig:
    values: dict[str, Any] = asdict(stored_config(source)) if source else {}
    values |= {key: getattr(settings, key) for key in MODEL}
    values["causal"] = settings.objective == "causal"
    try:
        return GPTConfig(**values)
    except ValueError as error:
        raise UserError(f"{error}.") from None


def check_encoding(config: GPTConfig) -> None:
    for part in posenc.part_specs(config.posenc):
        for key, text in posenc.split_spec(part)[1].items():
            if read_number(text) > LARGEST or 0 < read_number(text) < 1 / LARGEST:
                raise UserError(f"an encoding's {key} is 0, or from {1 / LARGEST} to {LARGEST:,}, not {text}.")
    try:
        encoding = posenc.build(config.posenc, config.shape)
    except posenc.EncodingError:
        if "," in config.posenc:
            raise UserError(f"a run has one encoding. To compare {config.posenc}, use ablate.py.") from None
        raise
    if 0 < config.random_positions < config.block_size:
        raise UserError("random_positions must be at least block_size.")
    if config.random_positions > encoding.max_length:
        raise UserError(f"random_positions must be at most the {encoding.max_length} positions of {encoding.spec}.")


def advice(experiment: Experiment) -> Iterator[str]:
    """Yield the notices about the text, and about settings that would give other numbers than the user expects."""
    settings, corpus = experiment.settings, experiment.corpus
    yield from corpus.notes
    run_length = validation_run_length(settings.eval_tokens)
    if not corpus.examples and len(corpus.val) > settings.eval_tokens and settings.block_size > run_length:
        yield f"validation reads stretches of {run_length:,} tokens, fewer than block_size. Raise eval_tokens."
    if is_older_than_epochs(settings) and "sampling" in settings.explicit:
        yield "the stored runs are older than the setting sampling, so sequences are still drawn with replacement."
    if not settings.inherits and corpus.tokenizer.name != settings.tokenizer:
        yield f"{settings.data} needs the {corpus.tokenizer.name} tokenizer, which replaces {settings.tokenizer}."

    rate_is_for_adamw = "learning_rate" in settings.explicit and settings.learning_rate <= 0.003
    if rate_is_for_adamw and settings.optimizer == "muon" and "optimizer" not in settings.explicit:
        yield (
            f"learning_rate={settings.learning_rate} goes to Muon, whose usual one is {Settings.learning_rate}. "
            "If it is meant for AdamW, as in nanoGPT, add --optimizer=adamw."
        )
