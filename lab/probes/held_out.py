"""This module chooses the text that a model is probed on, and cuts from it all that the model was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from data.corpus import Corpus, HeldOut, Split, Tokens
from data.errors import UserError, notice
from data.examples import Examples
from data.overlap import without_training_text
from data.prepare import cut
from data.reading.build import RULES
from data.tokenizer import Tokenizer
from lab.checkpoint import Checkpoint
from lab.configs import folder_name
from lab.probes.inputs import halves
from lab.probes.options import EvalOptions
from lab.probes.rows import results_folder
from lab.training.texts import find_text, open_text, training_texts
from model import GPT
from settings import Settings
from tasks import TASKS

TEXT_OPTIONS = ("data", "text_key", "answer_key", "text_encoding", "separator", "join")  # these override training's


@dataclass
class ProbedText:
    held_out: HeldOut
    trained: list[Split] = field(default_factory=list)  # the model and its sources are known to have seen these
    name: str = ""  # it names the folder of the results, and is empty for the run's own validation set
    training: Split | None = None  # the rest of the same text, if this is the run's own validation set
    synthetic: bool = False
    examples: Examples | None = None
    documents: list[Tokens] = field(default_factory=list)  # the probes read these
    tuning: list[Tokens] = field(default_factory=list)  # under --half, these are kept for tuning


def probed_text(run: str, saved: Checkpoint, tokenizer: Tokenizer, options: EvalOptions) -> ProbedText:
    """Choose the run's own validation set, or the text of --data. `share_text` then cuts it."""
    if (options.separator or options.join) and not options.data:
        raise UserError("--separator and --join apply to --data. A run's own text is read as it was in training.")
    given = {key: value for key in TEXT_OPTIONS if (value := getattr(options, key))}
    is_pretrained = "settings" not in saved
    settings = Settings() if is_pretrained else Settings.from_stored(saved["settings"])
    own = None
    if not is_pretrained:
        own = find_text(saved, tokenizer, run, **given)
        if given and not own:  # the flags name another text, so look for the run's own where it was in training
            own = find_text(saved, tokenizer, run)
        if options.runs_probes and not (options.data or own):
            raise missing_text(settings.data)
    trained = list(training_texts(saved, tokenizer, run, own))

    if not options.runs_probes:
        return ProbedText(own.val if own else HeldOut(np.empty(0, np.uint16), tokenizer.eot), trained)
    asked = replace(settings, **given)
    if options.data:  # other text has answers only if the user says so
        asked = replace(asked, answer_key=options.answer_key)
    if is_pretrained and asked.data == settings.data:  # it then gets the same targets as a default run
        return ProbedText(open_text(asked, tokenizer).val)
    if options.data:
        other = open_text(replace(asked, val_data="", rules=RULES), tokenizer, held_out=True)
        if not (own and is_training_text(other, own, asked)):
            for note in other.notes:
                notice(note)
            name = f"{folder_name(Path(asked.data).name)}-{other.fingerprint[:6]}"
            return ProbedText(other.val, trained, name, None, asked.data == "recall", other.examples)
        notice(f"{asked.data} is the text that this model was trained on, so only its validation set is read")
    assert own
    return ProbedText(own.val, trained, "", own.train, settings.data == "recall", own.examples)


def missing_text(data: str) -> UserError:
    if data.startswith("task:") and data.removeprefix("task:") not in TASKS:
        return UserError(f"the run was trained on {data}. Give the file that registers it as --plugin.")
    return UserError(f"the run was trained on {data}, which has changed or is gone. Give it as --data.")


def is_training_text(other: Corpus, own: Corpus, asked: Settings) -> bool:
    """Return True if --data names the very text, under any name, that holds the run's training and validation sets."""
    if asked.val_data or other.examples or not without_training_text(other.val, [own.train]).cut_share:
        return False
    try:
        return open_text(asked, own.tokenizer).fingerprint == own.fingerprint
    except UserError:
        return False


@dataclass
class LoadedRun:
    name: str  # this is the run's name as the user gave it
    model: GPT
    tokenizer: Tokenizer
    text: ProbedText
    is_pretrained: bool
    identity: dict[str, Any]  # eval.json records these facts about the model

    @property
    def folder(self) -> Path:
        """Return the folder of the run's own results on this text."""
        return results_folder(self.name) / self.text.name

    def shares_tokens_with(self, other: "LoadedRun") -> bool:
        return self.tokenizer.vocab == other.tokenizer.vocab


def share_text(runs: Sequence[LoadedRun], options: EvalOptions) -> None:
    """Give the runs with one tokenizer the text of the first that nanopos trained, less what any of them has seen."""
    notes: list[str] = []
    texts = []
    for run in runs:
        peers = [other for other in runs if other.shares_tokens_with(run)]
        text = min(peers, key=lambda other: other.is_pretrained).text
        trained = list(dict.fromkeys(split for other in peers for split in other.text.trained))
        if text.examples:
            examples, held_out = text.examples.without(trained, notes)
            text = replace(text, examples=examples)
        elif options.runs_probes:
            held_out = cut(text.held_out, trained, notes)
        else:
            held_out = without_training_text(text.held_out, trained)
        documents = held_out.documents()
        tuning, documents = halves(documents) if options.half else ([], documents)
        texts.append(replace(text, held_out=held_out, trained=trained, documents=documents, tuning=tuning))
    for run, text in zip(runs, texts):
        run.identity["cut_share"] = text.held_out.cut_share if run.text.trained else None
        run.text = text
    for note in dict.fromkeys(notes):
        notice(note)
