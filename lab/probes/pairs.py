"""The probe `pairs` measures how often a sentence is likelier than the same with two words, x apart, exchanged.

The sentences have 6 to 24 words, and their first and last never move. The variant `exchange` is the model's
share. `bigram` is that of a table of bigram counts on the same sentences, which is the floor that a model must beat.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import probes
from data.corpus import Tokens
from data.words import NO_SPACES, has_spaces, split_sentences, split_words
from lab.probes.inputs import ProbeInput, Spans, bigram_ids, spread, typical_length
from lab.probes.rows import Row
from lab.probes.text import token_losses

DISTANCES = (1, 2, 4, 8)
PASSAGE = 256  # sentences are looked for in passages of this many tokens
TIE = 1e-3  # a difference of fewer nats than this is rounding, and counts as half a win


@probes.register(
    "pairs", title="Real sentence preferred to one with two words exchanged", x_name="distance between the words"
)
def pairs(probe: ProbeInput) -> Iterator[Row]:
    spaces = has_spaces(probe.tokenizer, probe.documents)
    sentences = real_sentences(probe, spaces)
    if not sentences:
        yield Row("pairs", "exchange", 1, note="the text has no sentence of 6 to 24 words that fits block_size")
        return
    real_losses = token_losses(probe, sentences.tokens)

    for distance in DISTANCES:
        changed = {}
        for i, tokens in enumerate(sentences.tokens):
            twin = exchange(probe, tokens, spaces, distance, np.random.default_rng([i, distance]))
            if twin is not None:
                changed[i] = twin
        changed_losses = token_losses(probe, list(changed.values()))
        gaps = {
            "exchange": {i: losses.sum() - real_losses[i].sum() for i, losses in zip(changed, changed_losses)},
            "bigram": {i: bigram_gap(probe, sentences.tokens[i], twin) for i, twin in changed.items()},
        }
        for variant, by_sentence in gaps.items():
            wins = [np.empty(0)] * len(sentences)  # a sentence with no such pair has no target
            for i, gap in by_sentence.items():
                wins[i] = np.heaviside([0.0 if abs(gap) < TIE else gap], 0.5)  # NaN stays NaN
            row = sentences.row("pairs", variant, distance, wins, "share")
            yield row if spaces or row.note else replace(row, note=NO_SPACES)


def bigram_gap(probe: ProbeInput, real: Tokens, changed: Tokens) -> float:
    """Return how much likelier the real sentence is, in nats, by bigram counts with add-one smoothing.

    Both sentences have the same tokens, so the counts need no normalising.
    """
    bigrams = bigram_ids(np.stack([real, changed]))
    counts = probe.count(bigrams)
    if not probe.training:  # the counts are those of the probed text, where the real sentence must not vouch for itself
        counts -= (bigrams[..., None] == bigrams[0]).sum(-1)
    real_score, changed_score = np.log1p(counts).sum(1)
    return float(real_score - changed_score)


def real_sentences(probe: ProbeInput, spaces: bool) -> Spans:
    """Find whole sentences of 6 to 24 words that fit the training length, each with the token before it."""
    found = Spans()
    for document, passage, is_whole in passages(probe):
        start = int(is_whole)  # the eot that leads a whole document is no word
        words = [[start + slot for slot in word] for word in split_words(probe.tokenizer, passage[start:], spaces)]
        sentences = split_sentences(probe.tokenizer, passage, words)
        for sentence in sentences if is_whole else sentences[1:-1]:  # a passage's edges may cut the outer two
            tokens = passage[sentence[0][0] - 1 : sentence[-1][-1] + 1]
            if 6 <= len(sentence) <= 24 and len(tokens) <= probe.block_size:
                found.add(tokens, document)
                break
    if not found:
        return found
    picks = np.unique(np.linspace(0, len(found) - 1, 6 * probe.samples).astype(int))
    return Spans([found.tokens[i] for i in picks], [found.documents[i] for i in picks])


def passages(probe: ProbeInput) -> list[tuple[int, Tokens, bool]]:
    """Choose stretches in which to look for sentences: each with its document, and whether it is the whole of that."""
    count = 32 * probe.samples
    if typical_length(probe.documents) < PASSAGE:
        return spread([(number, tokens, True) for number, tokens in enumerate(probe.documents)], count)
    spans = probe.spans(count, PASSAGE, apart=PASSAGE)
    return [(number, tokens, False) for number, tokens in zip(spans.documents, spans.tokens)]


def exchange(probe: ProbeInput, tokens: Tokens, spaces: bool, distance: int, rng: np.random.Generator) -> Tokens | None:
    """Return the sentence with two different words exchanged, or None if it has no such pair."""
    lead, sentence = tokens[:1], tokens[1:]
    words = [sentence[word].tolist() for word in split_words(probe.tokenizer, sentence, spaces)]
    # The first and the last word stay, since a capital or a full stop out of place would give the answer away.
    choices = [i for i in range(1, len(words) - 1 - distance) if words[i] != words[i + distance]]
    if not choices:
        return None
    i = rng.choice(choices)
    words[i], words[i + distance] = words[i + distance], words[i]
    return np.concatenate([lead, *words])
