"""The loss of whole sentences, and with `--text` that of the user's own."""

from collections.abc import Iterator, Sequence

import numpy as np

from data.errors import UserError
from data.loader import IGNORE, Ids
from lab.inference.scoring import Floats, Window, mask_id
from lab.probes.inputs import ProbeInput
from lab.probes.rows import Row
from posenc import EncodingError, require

MASKED_LIMIT = 4096  # tokens


def as_documents(probe: ProbeInput, texts: Sequence[str]) -> list[Ids]:
    has_words = any(" " in text for text in texts)
    return [np.array(probe.tokenizer.encode_document(text, has_words)) for text in texts]


def token_names(probe: ProbeInput, tokens: Ids) -> list[str]:
    """A token that is part of a character shows its bytes, and a special token its id."""
    pieces = [probe.tokenizer.token_bytes(token).decode(errors="backslashreplace") for token in tokens]
    return [piece or f"<{token}>" for piece, token in zip(pieces, tokens)]


def own_texts(probe: ProbeInput, texts: Sequence[str]) -> Iterator[Row]:
    """Each text's total loss as a document."""
    documents = as_documents(probe, texts)
    longest = max(map(len, documents), default=0) - 1
    if mask_id(probe.model) is not None and longest > MASKED_LIMIT:
        raise UserError(
            f"--text has {longest:,} tokens. A masked model takes a pass for each, so its limit is {MASKED_LIMIT:,}. "
            "Give a longer text as --data."
        )
    for text, tokens in zip(texts, documents):
        try:
            [losses] = token_losses(probe, [tokens])
            nats = losses.sum()
            require(bool(np.isfinite(nats)), "the result is not finite")
            by_token = tuple(zip(token_names(probe, tokens[1:]), losses.tolist()))
            yield Row("text", text, len(tokens) - 1, float(nats), n=1, unit="nats", by_token=by_token)
        except EncodingError as error:
            yield Row("text", text, len(tokens) - 1, note=str(error))


def sentence_losses(probe: ProbeInput, sentences: Sequence[Ids]) -> Floats:
    return np.array([losses.sum() for losses in token_losses(probe, sentences)])


def token_losses(probe: ProbeInput, sentences: Sequence[Ids]) -> list[Floats]:
    """Of each sentence after its first token, which is context. A masked model gives a pseudo-likelihood."""
    mask = mask_id(probe.model)
    if mask is None:
        return probe.score([(tokens[:-1], tokens[1:]) for tokens in sentences])

    windows: list[Window] = []
    first_windows = []  # of each sentence
    for tokens in sentences:
        first_windows.append(len(windows))
        for slot in range(1, len(tokens)):
            is_masked = np.arange(len(tokens)) == slot
            windows.append((np.where(is_masked, mask, tokens), np.where(is_masked, tokens, IGNORE)))
    return np.split(np.concatenate(probe.score(windows)), first_windows[1:])
