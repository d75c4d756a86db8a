"""The probe `hits` measures what a model gains from far context in real text, with nothing planted.

A hit is a token that completes a rare pair of tokens which occurred earlier in the window. Its distance is that to the
latest occurrence. The value is the nats gained over crop, for the hits between x / 2 and x, under a context of x.
`hits_near` and `hits_other` give what that context gains or costs on nearer hits, and on all other tokens.
Which pairs are rare depends on the text alone, so all models with one text and tokenizer share their hits.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

import probes
from data.corpus import Tokens
from data.examples import Window
from data.loader import Ids
from lab.inference.extend import room_note
from lab.inference.scoring import Floats
from lab.probes.inputs import ProbeInput, bigram_ids
from lab.probes.length import tail_contexts, tail_losses, tail_windows
from lab.probes.rows import Row
from posenc import EncodingError

TARGETS = 128  # this many tokens are scored at the end of each span
RARE_SHARE = 6e-5  # a rare bigram has at most this share of all, which is 300 in 5 million
RARE_COUNT = 5  # a pair that occurs no more often is rare in a text of any size


@probes.register(
    "hits", title="Gain over truncation on rare bigrams that occurred far back", x_name="maximum distance in tokens"
)
def hits(probe: ProbeInput) -> Iterator[Row]:
    L = probe.block_size
    contexts = [L * 2**k for k in range(1, (max(probe.lengths) // L).bit_length())]  # 2 L, 4 L and so on
    if not probe.model.config.causal or not contexts:
        needed = "a context of twice the training length" if probe.model.config.causal else "a causal model"
        yield Row("hits", "plain", 0, note=f"hits needs {needed}")
        return
    n_targets = min(TARGETS, max(1, probe.reach // 5))
    spans = probe.spans(probe.samples, probe.reach, apart=n_targets)
    examples = spans.windows(probe.model)
    distances = hit_distances(probe, np.stack(spans.tokens), n_targets)  # (spans, targets); 0 where there is no hit
    same_hits = hashlib.sha256(spans.hash.encode() + distances.astype("<u4").tobytes()).hexdigest()[:12]
    is_near = (distances > 0) & (distances <= L)
    cropped = crop_losses(probe, examples, distances >= tail_contexts(n_targets, L))

    for extension in probe.extensions:
        for x in contexts:
            try:
                model = probe.far_model(extension, x, judged_at=x)
            except EncodingError as error:
                yield Row("hits", str(extension), x, note=str(error))
                continue
            losses = cropped
            if extension.name != "crop":
                losses = np.stack(tail_losses(probe, model, examples, n_targets, x))
            gains = cropped - losses
            in_bin = (distances > x // 2) & (distances < tail_contexts(n_targets, x))
            for name, is_counted in (("hits", in_bin), ("hits_near", is_near), ("hits_other", distances == 0)):
                row = spans.row(name, extension, x, [span[counted] for span, counted in zip(gains, is_counted)])
                note = row.note or room_note(extension, x, L)
                if not is_counted.any():
                    note = "the text repeats no rare pair of tokens at this distance"
                yield replace(row, note=note, targets=same_hits)


def crop_losses(probe: ProbeInput, examples: list[Window], needs_own_window: NDArray[np.bool_]) -> Floats:
    """Return the losses (spans, targets) with the context truncated to the training length.

    Targets share windows, as in `length`, so most see fewer than L tokens. A hit whose earlier occurrence would be lost
    by that gets a full window of its own.
    """
    L = probe.block_size
    n_targets = needs_own_window.shape[1]
    losses = np.stack(tail_losses(probe, probe.model, examples, n_targets, L))
    own_windows = []  # each of these has exactly the last L tokens
    for span, target in np.argwhere(needs_own_window):
        inputs, targets = examples[span]
        end = len(inputs) - n_targets + target + 1
        own_windows += tail_windows((inputs[:end], targets[:end]), 1, L)
    if own_windows:
        losses[needs_own_window] = np.concatenate(probe.score(own_windows))
    return losses


def hit_distances(probe: ProbeInput, spans: Tokens, n_targets: int) -> Ids:
    pairs = bigram_ids(spans)
    first_target = pairs.shape[1] - n_targets
    distances = np.zeros((len(spans), n_targets), np.int64)
    is_rare = probe.count(pairs[:, first_target:]) <= max(RARE_COUNT, RARE_SHARE * (len(probe.bigrams) + 1))
    for span, target in np.argwhere(is_rare):
        slot = first_target + target
        earlier = np.flatnonzero(pairs[span, :slot] == pairs[span, slot])
        if len(earlier):
            distances[span, target] = slot - earlier[-1]
    return distances
