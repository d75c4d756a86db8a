"""Where each named tokenizer gets its vocabulary."""

from collections.abc import Iterable, Iterator

import numpy as np

from data.errors import UserError, notice
from data.tokenizer import CODE_POINTS, MARK, PATTERN, BPETokenizer, CharTokenizer, Tokenizer, code_points, pieces

TOKENIZERS = ("bpe", "gpt2", "char", "byte")
GPT2_REPO = "openai-community/gpt2"
GPT2_MERGES_SHA256 = "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5"
GPT2_VOCAB_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    import rustbpe

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(_short_pieces(texts), vocab_size - 1, pattern=PATTERN)  # eot is the last id
    by_rank = sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])
    tokens = [bytes(token) for token, _rank in by_rank]
    distinct_tokens = list(dict.fromkeys(tokens))  # two merges can spell the same bytes
    tokenizer = BPETokenizer("bpe", distinct_tokens)
    if tokenizer.vocab_size < vocab_size:
        notice(f"the text has enough variety for {tokenizer.vocab_size:,} token ids, not {vocab_size:,}")
    return tokenizer


def _short_pieces(texts: Iterable[str]) -> Iterator[str]:
    """A merge rewrites each word that it touches, so text without spaces is cut into short words."""
    for text in texts:
        for document in text.split(MARK):
            yield from pieces([document], 256)


def collect_chars(texts: Iterable[str]) -> Tokenizer:
    seen = np.zeros(CODE_POINTS, bool)
    for text in texts:
        seen[code_points(text)] = True
    seen[ord(MARK)] = False
    return CharTokenizer("".join(map(chr, np.flatnonzero(seen))))


def load_gpt2() -> Tokenizer:
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks

    try:
        merges = _gpt2_file("merges.txt")
        vocab = _gpt2_file("vocab.json")
        ranks = data_gym_to_mergeable_bpe_ranks(merges, vocab, GPT2_MERGES_SHA256, GPT2_VOCAB_SHA256)
    except Exception as error:  # the Hub client's errors share no base class
        raise UserError(
            f"cannot get GPT-2's vocabulary from {GPT2_REPO} on Hugging Face ({type(error).__name__}): "
            "check the connection, or use --tokenizer=bpe, which needs no download"
        ) from None
    return BPETokenizer("gpt2", sorted(ranks, key=lambda token: ranks[token]))


def _gpt2_file(name: str) -> str:
    """From Hugging Face, because tiktoken's own download has no timeout. A cached file needs no connection."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(GPT2_REPO, name)
    if isinstance(cached, str):
        return cached
    return hf_hub_download(GPT2_REPO, name)
