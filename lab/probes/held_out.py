"""The text that a model is probed on, which it was never trained on."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from data.corpus import Split, Tokens
from data.errors import UserError
from data.tokenizer import Tokenizer
from lab.checkpoint import Checkpoint
from lab.probes.options import EvalOptions
from lab.settings import Settings, folder_name


@dataclass
class HeldOut:
    documents: list[Tokens] = field(default_factory=list)
    name: str = ""  # for the folder of the results; none for the run's own validation set
    training: Split | None = None  # only beside the run's own validation set
    synthetic: bool = False


def held_out_text(saved: Checkpoint, tokenizer: Tokenizer, options: EvalOptions) -> HeldOut:
    if not options.chosen_probes:
        return HeldOut()
    trained = Settings.from_stored(saved.get("settings", {}))
    asked = replace(
        trained,
        data=options.data or trained.data,
        text_key=options.text_key or trained.text_key,
        text_encoding=options.text_encoding or trained.text_encoding,
    )
    synthetic = asked.data == "recall"
    name = Path(asked.data).name
    if name == Path(trained.data).name:  # the training text, perhaps moved: only its held-out part counts
        try:
            corpus = asked.corpus(tokenizer)
        except UserError as error:
            raise UserError(f"{error}\nThe run was trained on {trained.data}; --data says where that is now.") from None
        if corpus.fingerprint == saved.get("data_fingerprint", corpus.fingerprint):
            return HeldOut(corpus.val.documents(), "", corpus.train, synthetic)
        if not options.data:
            raise UserError(
                f"{asked.data} has changed since training. Restore it, or name the text to probe with --data."
            )
    corpus = asked.corpus(tokenizer, held_out=True)
    return HeldOut(corpus.val.documents(), f"{folder_name([name], {})}-{corpus.fingerprint[:6]}", None, synthetic)
