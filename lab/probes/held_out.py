"""The text that a model is probed on, which it was never trained on."""

from dataclasses import replace
from pathlib import Path

from data.corpus import Tokens
from data.errors import UserError
from data.tokenizer import Tokenizer
from lab.checkpoint import Checkpoint
from lab.probes.options import EvalOptions
from lab.settings import Settings, folder_name


def held_out_text(saved: Checkpoint, tokenizer: Tokenizer, options: EvalOptions) -> tuple[list[Tokens], str]:
    """The documents to probe, and a name for them unless they are the run's own validation set."""
    trained = Settings.from_stored(saved.get("settings", {}))
    asked = replace(
        trained,
        data=options.data or trained.data,
        text_key=options.text_key or trained.text_key,
        text_encoding=options.text_encoding or trained.text_encoding,
    )
    name = Path(asked.data).name
    if name == Path(trained.data).name:  # the training text, perhaps moved: only its held-out part counts
        try:
            corpus = asked.corpus(tokenizer)
        except UserError as error:
            raise UserError(f"{error}\nThe run was trained on {trained.data}; --data says where that is now.") from None
        if corpus.fingerprint == saved.get("data_fingerprint", corpus.fingerprint):
            return corpus.val.documents(), ""
        if not options.data:
            raise UserError(
                f"{asked.data} has changed since training. Restore it, or name the text to probe with --data."
            )
    corpus = asked.corpus(tokenizer, held_out=True)
    return corpus.val.documents(), f"{folder_name([name], {})}-{corpus.fingerprint[:6]}"
