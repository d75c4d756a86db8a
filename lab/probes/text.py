"""This module scores whole sentences, for the probe `pairs` and for the user's own under `--text`."""

from collections.abc import Iterator, Sequence

import numpy as np

from data.corpus import Tokens
from data.errors import UserError
from data.examples import IGNORE
from data.overlap import Mask, shared_tokens
from data.tokenizer import Tokenizer
from lab.inference.scoring import Floats, mask_id
from lab.probes.inputs import ProbeInput, longest
from lab.probes.rows import Row
from posenc import EncodingError, require

MASKED_LIMIT = 4096  # a masked model takes a pass for each token, so --text may have only this many


def as_documents(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Tokens]:
    has_words = any(" " in text for text in texts)
    return [np.array(tokenizer.encode_document(text, has_words)) for text in texts]


def token_names(tokenizer: Tokenizer, tokens: Tokens) -> list[str]:
    """Spell each token. One that is part of a character shows its bytes, and a special token its id."""
    pieces = [tokenizer.token_bytes(token).decode(errors="backslashreplace") for token in tokens]
    return [piece or f"<{token}>" for piece, token in zip(pieces, tokens)]


def own_texts(probe: ProbeInput, texts: Sequence[str]) -> Iterator[Row]:
    """Yield each text's total loss as a document."""
    documents = as_documents(probe.tokenizer, texts)
    if mask_id(probe.model) is not None and longest(documents) > MASKED_LIMIT:
        raise UserError(
            f"--text has {longest(documents):,} tokens. A masked model takes a pass for each, "
            f"so its limit is {MASKED_LIMIT:,}. Give a longer text as --data."
        )
    for text, tokens in zip(texts, documents):
        is_new = ~trained_tokens(probe, text, tokens)
        if not is_new.any():
            raise UserError(f"the model was trained on the --text {text[:60]!r}, so it is not scored. Give other text.")
        note = "" if is_new.all() else f"{1 - is_new.mean():.0%} of its tokens were trained on, and are not scored"
        try:
            [losses] = token_losses(probe, [tokens])
            nats = losses[is_new].sum()
            require(bool(np.isfinite(nats)), "the result is not finite")
            by_token = tuple(zip(token_names(probe.tokenizer, tokens[1:][is_new]), losses[is_new].tolist()))
            yield Row("text", text, int(is_new.sum()), float(nats), n=1, unit="nats", note=note, by_token=by_token)
        except EncodingError as error:
            yield Row("text", text, len(tokens) - 1, note=str(error))


def trained_tokens(probe: ProbeInput, text: str, tokens: Tokens) -> Mask:
    """Mark the targets of a text that the model was trained on. The tokens may begin with a space that a file lacks."""
    as_in_a_file = np.array([probe.tokenizer.eot, *probe.tokenizer.encode(text)])
    return shared_tokens(tokens, probe.trained)[1:] | shared_tokens(as_in_a_file, probe.trained)[1:].all()


def token_losses(probe: ProbeInput, sentences: Sequence[Tokens]) -> list[Floats]:
    """Return the losses of each sentence after its first token. A masked model gives a pseudo-likelihood."""
    sentences = [tokens.astype(np.int64) for tokens in sentences]
    mask = mask_id(probe.model)
    if mask is None:
        return probe.score([(tokens[:-1], tokens[1:]) for tokens in sentences])

    windows = []
    for tokens in sentences:
        for is_masked in np.eye(len(tokens), dtype=bool)[1:]:
            windows.append((np.where(is_masked, mask, tokens), np.where(is_masked, tokens, IGNORE)))
    losses = iter(probe.score(windows, whole=True))
    return [np.concatenate([next(losses) for _ in tokens[1:]]) for tokens in sentences]
