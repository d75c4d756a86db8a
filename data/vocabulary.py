"""Where each named tokenizer gets its vocabulary."""

from collections.abc import Iterable

import numpy as np

from data.errors import UserError, notice
from data.tokenizer import MARK, PATTERN, BPETokenizer, CharTokenizer, Tokenizer, code_points, pieces

TOKENIZERS = ("bpe", "gpt2", "char", "byte")
GPT2_FILES = {
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
}


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    import rustbpe

    # A merge rewrites each word that it touches, so text without spaces is cut into short words.
    parts = (piece for text in texts for document in text.split(MARK) for piece in pieces([document], 256))
    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(parts, vocab_size - 1, pattern=PATTERN)
    ranked = sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])
    tokenizer = BPETokenizer("bpe", list(dict.fromkeys(bytes(token) for token, _ in ranked)))
    if tokenizer.vocab_size < vocab_size:
        notice(f"the text has enough variety for {tokenizer.vocab_size:,} token ids, not {vocab_size:,}")
    return tokenizer


def collect_chars(texts: Iterable[str]) -> Tokenizer:
    seen = np.zeros(0x110000, bool)
    for text in texts:
        seen[code_points(text)] = True
    seen[ord(MARK)] = False
    return CharTokenizer("".join(map(chr, np.flatnonzero(seen))))


def load_gpt2() -> Tokenizer:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks

    repo = "openai-community/gpt2"  # tiktoken's own download has no timeout
    try:
        cached = {name: try_to_load_from_cache(repo, name) for name in GPT2_FILES}
        merges, vocab = (
            path if isinstance(path, str) else hf_hub_download(repo, name) for name, path in cached.items()
        )
        ranks = data_gym_to_mergeable_bpe_ranks(merges, vocab, GPT2_FILES["merges.txt"], GPT2_FILES["vocab.json"])
    except Exception as error:  # the Hub client's errors share no base class
        raise UserError(
            f"cannot get GPT-2's vocabulary from {repo} on Hugging Face ({type(error).__name__}): "
            "check the connection, or use --tokenizer=bpe, which needs no download"
        ) from None
    return BPETokenizer("gpt2", sorted(ranks, key=ranks.__getitem__))
