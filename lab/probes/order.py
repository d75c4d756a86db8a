"""How much word order matters: the probes `order` and `pairs`, and the user's own texts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from data.corpus import Tokens
from data.loader import IGNORE, Ids, choose_masks
from lab.probes.rows import Row
from lab.probes.subject import Draw, Subject, longest
from lab.probes.words import REORDERINGS, Word, has_spaces, split_sentences, split_words
from lab.scoring import Floats, Window, mask_id
from posenc import EncodingError

TIE = 1e-3  # nats; a smaller difference between two sentences is rounding
NO_SPACES = "the text has no spaces, so each token counts as a word"


def word_windows(s: Subject, spaces: bool) -> tuple[Draw, list[list[Word]]]:
    """Spans of at most the training length that end with a whole word, the target; and their words."""
    size = min(s.block_size, max(s.lengths), longest(s.documents))
    slack = min(16, longest(s.documents) - size)  # room to step back to the end of a word
    raw, draw, all_words = s.draw(8 * s.samples, size + slack, 16), Draw([], []), []
    for span, document in zip(raw.spans, raw.documents):
        end = split_words(s.tokenizer, span, spaces)[-1][0]  # the last word may be cut short
        span = span[max(0, end - size) : end]
        if len(words := split_words(s.tokenizer, span, spaces)) >= 5:
            draw.spans.append(span)
            draw.documents.append(document)
            all_words.append(words)
    return draw, all_words


def target_window(span: Tokens, slots: list[int], target: Word, mask: int | None, seed: int) -> Window:
    """The span's tokens in the order of `slots`, scored on the target word. Masks move with their tokens."""
    tokens = span.astype(np.int64)
    in_target = np.arange(len(span)) >= target[0]
    targets = np.where(in_target, tokens, IGNORE)
    if mask is None:
        return tokens[slots][:-1], targets[1:]
    return np.where(choose_masks(np.random.default_rng(seed), 1, len(span))[0] | in_target, mask, tokens)[
        slots
    ], targets


def order(s: Subject, variants: Sequence[str] = tuple(REORDERINGS), most: int = 2**20) -> Iterator[Row]:
    """The rise in the target word's loss when all but the nearest x words before it are reordered."""
    spaces, mask = has_spaces(s.tokenizer, s.documents), mask_id(s.model)
    draw, all_words = word_windows(s, spaces)
    if not all_words:
        yield from (Row("order", variant, 1, note="no window holds five words") for variant in variants)
        return

    def losses(variant: str, intact: int) -> list[Floats]:
        windows = []
        for i, (span, words) in enumerate(zip(draw.spans, all_words)):
            # The window's edge may have cut the first word, so that one stays too.
            far = split_sentences(s.tokenizer, span, words[1 : -1 - intact])
            reordered = REORDERINGS[variant](far, np.random.default_rng([i, intact]))
            slots = [slot for word in (words[0], *reordered, *words[1:][-1 - intact :]) for slot in word]
            windows.append(target_window(span, slots, words[-1], mask, i))
        return s.score(windows)

    real = losses("shuffle", s.block_size)  # every word intact
    limit = min(most, np.median([len(words) for words in all_words]) * 2 / 3)
    for variant in variants:
        for x in (2**k for k in range(int(limit).bit_length())):
            row = draw.row("order", variant, x, [after - before for after, before in zip(losses(variant, x), real)])
            yield row if spaces else replace(row, note=NO_SPACES)


def sentence_losses(s: Subject, sentences: Sequence[Ids]) -> Floats:
    """Nats for each sentence after its first token, which is context. A masked model gives a pseudo-likelihood."""
    mask = mask_id(s.model)
    if mask is None:
        return np.array([v.sum() for v in s.score([(tokens[:-1], tokens[1:]) for tokens in sentences])])
    windows = [
        (np.where(hidden, mask, tokens), np.where(hidden, tokens, IGNORE))
        for tokens in sentences
        for hidden in np.eye(len(tokens), dtype=bool)[1:]
    ]
    return np.add.reduceat(np.concatenate(s.score(windows)), np.cumsum([0, *(len(t) - 1 for t in sentences[:-1])]))


def real_sentences(s: Subject, spaces: bool) -> Draw:
    """Whole sentences of 6 to 24 words that fit the training length, each with the token before it."""
    raw, found = s.draw(32 * s.samples, min(256, longest(s.documents)), 256), []
    for span, document in zip(raw.spans, raw.documents):
        sentences = split_sentences(s.tokenizer, span, split_words(s.tokenizer, span, spaces))[1:-1]
        whole = [span[words[0][0] - 1 : words[-1][-1] + 1] for words in sentences if 6 <= len(words) <= 24]
        found += [(tokens, document) for tokens in whole if len(tokens) <= s.block_size][:1]
    found = [found[i] for i in np.unique(np.linspace(0, len(found) - 1, 6 * s.samples).astype(int))] if found else []
    return Draw([tokens for tokens, _ in found], [document for _, document in found])


def pairs(s: Subject) -> Iterator[Row]:
    """How often a sentence is likelier than itself with two words, x apart, exchanged. A tie counts a half."""
    spaces = has_spaces(s.tokenizer, s.documents)
    draw = real_sentences(s, spaces)
    if not draw.spans:
        yield Row("pairs", "exchange", 1, note="the text has no sentence of 6 to 24 words that fits block_size")
        return
    sentences = [span.astype(np.int64) for span in draw.spans]
    real = sentence_losses(s, sentences)
    for x in (1, 2, 4, 8):
        changed = {}
        for i, (span, tokens) in enumerate(zip(draw.spans, sentences)):
            words = [tokens[1:][word].tolist() for word in split_words(s.tokenizer, span[1:], spaces)]
            # Never the first or the last word: a capital or a full stop out of place would give the answer away.
            if choices := [a for a in range(1, len(words) - 1 - x) if words[a] != words[a + x]]:
                a = np.random.default_rng([i, x]).choice(choices)
                words[a], words[a + x] = words[a + x], words[a]
                changed[i] = np.concatenate([tokens[:1], *words])
        gaps = dict(zip(changed, sentence_losses(s, list(changed.values())) - real[list(changed)])) if changed else {}
        wins = [
            np.array([0.5 if abs(gaps[i]) < TIE else gaps[i] > 0] if i in gaps else [], float) for i in range(len(real))
        ]
        row = draw.row("pairs", "exchange", x, wins, "share")
        yield row if spaces or row.note else replace(row, note=NO_SPACES)


def own_texts(s: Subject, texts: Sequence[str]) -> Iterator[Row]:
    """Each text's total loss as a document. A space goes first, so that a word has the same tokens in any place."""
    spaces = any(" " in text for text in texts)
    for text in texts:
        tokens = np.array([s.tokenizer.eot, *s.tokenizer.encode(" " * spaces + text.strip())])
        try:
            [nats] = sentence_losses(s, [tokens])
            yield Row("text", text, len(tokens) - 1, float(nats), n=1, unit="nats")
        except EncodingError as error:
            yield Row("text", text, len(tokens) - 1, note=str(error))
