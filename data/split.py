"""Which text is for training, and which for validation. No seed is involved."""

from data.spool import Span, Spool

# The validation set aims at VAL_SHARE of the text or at VAL_BYTES, whichever is less.
VAL_SHARE = 0.1
VAL_BYTES = 4_000_000
OVERSHOOT = 1.5  # it may be this many times its aim
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # in UTF-8, no character starts with one of these


def split_spool(spool: Spool, held_out: bool) -> tuple[list[Span], list[Span]]:
    """The training spans and the validation spans. With `held_out`, nothing is for training."""
    if held_out and spool.size <= OVERSHOOT * VAL_BYTES:
        return [], [(0, spool.size)]
    share = min(1 if held_out else VAL_SHARE, VAL_BYTES / spool.size)
    target_bytes = share * spool.size

    # A document goes to validation whenever that has fallen behind its share of the text so far.
    # The choice ignores a document's length unless it is far too long, so validation has long documents too.
    train: list[Span] = []
    val: list[Span] = []
    val_bytes = 0
    ends = [*spool.starts[1:], spool.size]
    for start, end in zip(spool.starts, ends):
        is_behind = val_bytes < share * start
        fits = val_bytes + end - start <= OVERSHOOT * target_bytes
        if is_behind and fits:
            val.append((start, end))
            val_bytes += end - start
        else:
            train.append((start, end))

    # With too few documents, or too unequal ones, the end of the longest makes up the rest.
    if val_bytes < target_bytes / 2:
        longest = max(train, key=lambda span: span[1] - span[0])
        start, end = longest
        if len(spool.starts) == 1 and share == VAL_SHARE:
            cut = _cut_like_nanogpt(spool, start, end)
        else:
            cut = _cut_before_end(spool, start, end, int(target_bytes - val_bytes))
        train[train.index(longest)] = (start, cut)
        val.append((cut, end))
        val.sort()

    if held_out:
        return [], val
    return train, val


def _cut_like_nanogpt(spool: Spool, start: int, end: int) -> int:
    """The offset after the first 90% of a document's characters."""
    text_start = start + 1  # past the mark
    characters = sum(len(text) for text in spool.text_blocks(text_start, end))
    remaining = int(0.9 * characters)
    cut = text_start
    for text in spool.text_blocks(text_start, end):
        kept = text[:remaining]
        cut += len(kept.encode())
        remaining -= len(kept)
    return cut


def _cut_before_end(spool: Spool, start: int, end: int, tail_bytes: int) -> int:
    """The offset about `tail_bytes` before a document's end, moved on to the start of a character."""
    cut = max(start + 1, end - tail_bytes - 1)
    ahead = next(spool.byte_blocks(cut, end))
    rest_of_character = len(ahead) - len(ahead.lstrip(CONTINUATION_BYTES))
    return cut + rest_of_character
