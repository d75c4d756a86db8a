"""A stream of text in, a stream of tokens out, on all cores."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from data.corpus import Tokens
from data.threads import usable_cores
from data.tokenizer import MARK, Tokenizer, pieces


def encode_stream(blocks: Iterable[str], tokenizer: Tokenizer, pool: ThreadPoolExecutor) -> Iterator[Tokens]:
    """The tokens in order, with an eot for each MARK. Threads are enough, because the tokenizers release the GIL."""
    max_pending = 4 * usable_cores()  # keeps every core busy, and little text in memory
    pending: deque[Future[Tokens]] = deque()
    for piece in pieces(blocks):
        pending.append(pool.submit(_encode_piece, piece, tokenizer))
        if len(pending) > max_pending:
            yield pending.popleft().result()
    for future in pending:
        yield future.result()


def _encode_piece(piece: str, tokenizer: Tokenizer) -> Tokens:
    eot = np.array([tokenizer.eot], np.uint32)
    continuation, *documents = piece.split(MARK)  # what precedes the first MARK began in an earlier piece
    parts = [tokenizer.encode_piece(continuation, first=False)]
    for document in documents:
        parts.append(eot)
        parts.append(tokenizer.encode_piece(document, first=True))
    return np.concatenate(parts)
