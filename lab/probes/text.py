"""The loss of whole sentences, and with `--text` that of the user's own."""

from collections.abc import Iterator, Sequence

import numpy as np

from data.loader import IGNORE, Ids
from lab.inference.scoring import Floats, mask_id
from lab.probes.inputs import ProbeInput
from lab.probes.rows import Row
from posenc import EncodingError


def own_texts(probe: ProbeInput, texts: Sequence[str]) -> Iterator[Row]:
    """Each text's total loss as a document. A space goes first, so that a word has the same tokens in any place."""
    lead = " " if any(" " in text for text in texts) else ""
    for text in texts:
        tokens = probe.tokenizer.encode(lead + text.strip())
        try:
            [nats] = sentence_losses(probe, [np.array([probe.tokenizer.eot, *tokens])])
            yield Row("text", text, len(tokens), float(nats), n=1, unit="nats")
        except EncodingError as error:
            yield Row("text", text, len(tokens), note=str(error))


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
