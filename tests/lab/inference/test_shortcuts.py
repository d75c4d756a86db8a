"""Scoring skips what cannot matter. Whatever it skips, it must equal the model on the whole input."""

import random
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import randomised, tokens

import posenc
from data.examples import IGNORE
from data.tokenizer import ByteTokenizer
from lab.inference.extend import METHODS, Extension
from lab.inference.scoring import position_ids
from lab.probes.inputs import ProbeInput

ROPES = ["layout=half", "partial=0.5", "skip_every=2", "rerope=2", "selfextend=2:group=3", "scaling=yarn:factor=2"]
PARTS = [*posenc.ENCODINGS, *(f"rope:{options}" for options in ROPES), "learned:size=64"]
TURNERS = [part for part in PARTS if posenc.build(part, randomised().config.shape).uses("rotate")]


def random_entry(rng):
    """Most have a part that turns q and k, since that is what another part can misread."""
    parts = rng.choices(PARTS, k=rng.choice([1, 1, 2]))
    if rng.random() < 0.7:
        parts.insert(rng.randint(0, len(parts)), rng.choice(TURNERS))
    if rng.random() < 0.8:
        parts[0] += f":window={rng.randint(1, 7)}"
    return "+".join(parts)


def random_case(seed):
    """A model, and the same under an extension method. What is refused is drawn again."""
    rng = random.Random(seed)
    while True:
        spec = "/".join(random_entry(rng) for _ in range(rng.choice([1, 1, 2, 3])))
        config = {"n_layer": rng.randint(1, 3), "n_kv_head": rng.choice([2, 4]), "causal": rng.random() < 0.85}
        config |= {"block_size": 8, "window": rng.choice([0, 0, 4]), "random_positions": rng.choice([0] * 9 + [64])}
        method = rng.choice([*METHODS, "plain", "window:size=3", "rerope:size=2", "selfextend:size=2:group=3"])
        method = rng.choice([method] * 4 + ["rerope+logn", "window:size=12+logn+ntk", "linear+window"])
        length = rng.randint(24, 64)
        with suppress(posenc.EncodingError):
            model = randomised(spec, seed, **config)
            extended = Extension.parse(method).apply(model, length)
            can_train = config["random_positions"] <= model.posenc.max_length
            if can_train and length <= extended.posenc.max_length:
                return model, extended, length, rng.randint(1, 6)


@torch.no_grad()
def assert_scores_the_whole(model, extended, length, n_targets):
    x, y = tokens(3, length), tokens(3, length, seed=1)
    expected = F.cross_entropy(extended(x, position_ids(extended, length)).mT, y, reduction="none")
    y[:, :-n_targets] = IGNORE
    losses = ProbeInput(model, ByteTokenizer()).score(list(zip(x.numpy(), y.numpy())), extended)
    np.testing.assert_allclose(np.stack(losses), expected[:, -n_targets:], atol=1e-4, err_msg=str(extended.config))


@pytest.mark.parametrize("seed", [*range(48), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(48, 200))])
def test_probes_score_the_model_on_the_whole_input(seed):
    model, extended, length, n_targets = random_case(seed)
    assert_scores_the_whole(model, extended, length, n_targets)
    if extended.posenc.relative:
        x = tokens(2, 24)
        torch.testing.assert_close(extended(x, torch.arange(24) + 37), extended(x), atol=1e-3, rtol=0)


@torch.no_grad()
def test_path_makes_no_denormal_numbers():
    """On a CPU they are many times slower. A query dies away as it is carried back, so far logits would be such."""
    path = randomised("path").posenc
    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, 1, 4, 2048, 8, generator=generator)
    pos = torch.arange(2048)
    state = path.state(torch.randn(1, 2048, 32, generator=generator), 0)
    logits = path.score(posenc.Chunk(q[:, :, -4:], k, pos[-4:, None], pos, state, pos[-4:, None] >= pos), 0).abs()
    assert logits[..., -64:].max() > 1 and logits[..., :64].max() < 1e-20
    assert not ((logits > 0) & (logits < torch.finfo().tiny)).any()
