"""From settings to a checked experiment: its text, its model's config and its batches."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

import posenc
from data.corpus import Corpus, HeldOut
from data.errors import UserError
from data.examples import Window, refuse_too_long
from data.loader import IGNORE, Loader, validation_run_length, validation_windows
from data.words import Scrambler, has_spaces
from lab.checkpoint import Checkpoint, stored_config
from lab.options import LARGEST, read_number
from lab.provenance import Origin, training_origin
from lab.training.earlier import is_older_than_epochs
from lab.training.scaffold import check_scaffold
from lab.training.texts import load_text
from lab.transfer import describe_source, inherit
from model import WIDEST_FLEX, GPTConfig
from settings import MODEL, Settings

MOST_TOKENS = 2**27  # in one update, whose inputs and targets are drawn all at once
VARIANTS = {"words": "shuffle", "sentences": "sentence", "reverse": "reverse"}  # their names in the probe


@dataclass
class Experiment:
    settings: Settings
    corpus: Corpus
    config: GPTConfig
    source: dict[str, Any] | None = None  # what a run keeps of the checkpoint that init_from names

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
        spaces = has_spaces(tokenizer, self.corpus.val.documents())  # as the probe decides it
        return Scrambler(tokenizer, spaces, *read_scramble(self.settings))


def plan(
    settings: Settings,
    source: Checkpoint | None,
    load_text: Callable[[Settings, Checkpoint | None], Corpus] = load_text,
) -> Experiment:
    """Refuse what cannot work, cheap checks first. `source` is the checkpoint that init_from names, if any."""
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
            config.vocab_size += 1  # for the mask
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
    """Notices about the text, and about settings that do nothing or are probably not what the user means."""
    settings, corpus = experiment.settings, experiment.corpus
    yield from corpus.notes
    run_length = validation_run_length(settings.eval_tokens)
    if not corpus.examples and len(corpus.val) > settings.eval_tokens and settings.block_size > run_length:
        yield f"validation reads stretches of {run_length:,} tokens, fewer than block_size. Raise eval_tokens."
    if is_older_than_epochs(settings) and "sampling" in settings.explicit:
        yield "the stored runs are older than the setting sampling, so sequences are still drawn with replacement."
    for key, reason in idle_settings(experiment).items():
        if key in settings.explicit and getattr(settings, key) != getattr(Settings, key):
            yield f"{key}={getattr(settings, key)} does nothing here: {reason}."

    rate_is_for_adamw = "learning_rate" in settings.explicit and settings.learning_rate <= 0.003
    if rate_is_for_adamw and settings.optimizer == "muon" and "optimizer" not in settings.explicit:
        yield (
            f"learning_rate={settings.learning_rate} goes to Muon, whose usual one is {Settings.learning_rate}. "
            "If it is meant for AdamW, as in nanoGPT, add --optimizer=adamw."
        )


def idle_settings(experiment: Experiment) -> dict[str, str]:
    settings, tokenizer = experiment.settings, experiment.corpus.tokenizer
    parts = posenc.build(settings.posenc, experiment.config.shape).simple_parts
    idle = {}
    if tokenizer.name != settings.tokenizer:
        idle["tokenizer"] = f"this text comes with the {tokenizer.name} tokenizer"
    if not settings.first_data:
        idle["first_iters"] = "there is no first_data"
    if settings.optimizer != "muon":
        idle["momentum"] = "it is Muon's, and AdamW has beta1"
    if not any(part.reads_positions for part in parts):
        idle["random_positions"] = f"{settings.posenc} does not read position ids"
    if not any(part.uses("distance_bias") or part.attention_window for part in parts):
        idle["flex"] = f"{settings.posenc} has no distance bias and no window"
    elif settings.flex and widest_query(settings.posenc, experiment.config) > WIDEST_FLEX:
        idle["flex"] = f"q is wider than {WIDEST_FLEX} channels, which outgrows most cards' shared memory"
    if settings.stop_at >= settings.max_iters:
        idle["stop_at"] = f"the run ends after max_iters={settings.max_iters}"
    if settings.keep_interval > settings.max_iters:
        idle["keep_interval"] = f"the run ends after max_iters={settings.max_iters}"
    if settings.data == "recall":
        idle["sampling"] = "the recall task makes new sequences at every step"
    if settings.wandb == "disabled":
        idle |= dict.fromkeys(("wandb_project", "wandb_run_name", "wandb_group"), "wandb is disabled")
    return idle


def widest_query(spec: str, config: GPTConfig) -> int:
    encoding = posenc.build(spec, config.shape)
    q, pos = torch.zeros(1, config.n_head, 1, config.shape.head_dim), torch.zeros(1, 1, dtype=torch.long)
    return max(encoding.in_layer(layer).rotate(q, q, pos, layer)[0].size(-1) for layer in range(config.n_layer))
