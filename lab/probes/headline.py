"""The few values that stand for a model's probes, under the plain keys that wandb sorts and groups runs by."""

import math
from collections.abc import Sequence

from lab.probes.rows import Key, Row

SHUFFLE: Key = ("order", "shuffle", 1)


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)  # which would overflow


def headline_values(rows: Sequence[Row], block_size: int) -> dict[str, float]:
    """Those that the rows have. 1x is the training length."""
    keys: dict[str, Key] = {f"loss_{times}x": ("length", "plain", times * block_size) for times in (1, 2, 4, 8, 16)}
    keys["shuffle_cost"] = SHUFFLE
    keys["pairs_accuracy"] = ("pairs", "exchange", 1)
    keys["recall_near"] = ("recall", "plain", block_size // 4)
    keys["recall_2x"] = ("recall", "plain", 2 * block_size)
    keys["hits_4x"] = ("hits", "plain", 4 * block_size)
    keys["far_context_tokens"] = ("verdict", "plain", 0)
    measured = {row.key: row.value for row in rows if row.value is not None}
    values = {name: measured[key] for name, key in keys.items() if key in measured}
    if "loss_1x" in values:
        values["perplexity_1x"] = perplexity(values["loss_1x"])
    return values
