"""The loss of whole sentences, and with `--text` that of the user's own."""

from collections.abc import Iterator, Sequence

import numpy as np

from data.errors import UserError
from data.loader import IGNORE, Ids
from lab.inference.scoring import Floats, mask_id
from lab.probes.inputs import ProbeInput
from lab.probes.rows import Row
from posenc import EncodingError, require

MASKED_LIMIT = 4096  # tokens


def own_texts(probe: ProbeInput, texts: Sequence[str]) -> Iterator[Row]:
    """Each text's total loss as a document."""
    has_words = any(" " in text for text in texts)
    documents = [np.array(probe.tokenizer.encode_document(text, has_words)) for text in texts]
    longest = max(map(len, documents), default=0) - 1
    if mask_id(probe.model) is not None and longest > MASKED_LIMIT:
        raise UserError(
            f"--text has {longest:,} tokens. A masked model takes a pass for each, so its limit is {MASKED_LIMIT:,}. "
            "Give a longer text as --data."
        )
    for text, tokens in zip(texts, documents):
        try:
            [nats] = sentence_losses(probe, [tokens])
            require(bool(np.isfinite(nats)), "the result is not finite")
            yield Row("text", text, len(tokens) - 1, float(nats), n=1, unit="nats")
        except EncodingError as error:
            yield Row("text", text, len(tokens) - 1, note=str(error))


def sentence_losses(probe: ProbeInput, sentences: Sequence[Ids]) -> Floats:
    """Nats for each sentence after its first token, which is context. A masked model gives a pseudo-likelihood."""
    mask = mask_id(probe.model)
    if mask is None:
        windows = [(tokens[:-1], tokens[1:]) for tokens in sentences]
        return np.array([losses.sum() for losses in probe.score(windows)])

    windows = []
    first_windows = []  # of each sentence
    for tokens in sentences:
        first_windows.append(len(windows))
        for slot in range(1, len(tokens)):
            is_masked = np.arange(len(tokens)) == slot
            windows.append((np.where(is_masked, mask, tokens), np.where(is_masked, tokens, IGNORE)))
    return np.add.reduceat(np.concatenate(probe.score(windows)), first_windows)
