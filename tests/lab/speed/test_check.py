"""`bench.py --check`, as far as it applies to a CPU."""

import shutil
from dataclasses import replace

import pytest
import test_gpu
import torch
from scripts import run
from torch.utils._python_dispatch import TorchDispatchMode

import posenc
from lab.device import using_device
from lab.plugins import plugged_in
from model import GPT
from train import train

CPU = torch.device("cpu")

FAULTY = """
import os
import torch
from nanopos import posenc

poisoned = False

@posenc.register("wrong_values")
class WrongValues(posenc.Encoding):
    def embed(self, x, pos):
        return -x if torch.is_autocast_enabled("cpu") else x

@posenc.register("lost_gradient")
class LostGradient(posenc.Encoding):
    def rotate(self, q, k, pos, layer):
        return q, k.detach() if torch.is_autocast_enabled("cpu") else k

@posenc.register("crashes")
class Crashes(posenc.Encoding):
    def embed(self, x, pos):
        os._exit(11)

@posenc.register("poisons")
class Poisons(posenc.Encoding):
    def embed(self, x, pos):
        global poisoned
        poisoned = True
        raise RuntimeError("CUDA error: device-side assert triggered")

@posenc.register("sound")
class Sound(posenc.Encoding):
    def embed(self, x, pos):
        assert not poisoned
        return x
"""


def table(printed):
    """Each path's cells, by the column's name."""
    header, *rows = (line[2:-2].split(" | ") for line in printed.splitlines() if line.startswith("| "))
    return {row[0]: dict(zip(header, row)) for row in rows}


@pytest.mark.slow
def test_every_path_that_applies_to_a_cpu_passes_and_planted_faults_do_not_stop_the_rest(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    done = run("bench", "--check", "--device=cpu", "--plugin=faulty.py", cwd=tmp_path, status=1)
    rows = table(done.out)
    passed = {path for path, row in rows.items() if row["Verdict"] == "ok" and row["Tokens/s"]}
    assert passed >= {f"encoding[{name}-16 bits]" for name in (*posenc.ENCODINGS, "sound")}
    assert passed >= {"torchrun", "kill_and_resume", "training", "very_long_text"}
    assert "compile" in passed or not shutil.which("g++")
    assert rows["flex"]["Verdict"] == rows["gpt2_124m[rope]"]["Verdict"] == "skipped"
    assert [path.name for path in tmp_path.iterdir()] == ["faulty.py"]

    failed = {path: row["Detail"] for path, row in rows.items() if row["Verdict"] == "FAILED"}
    names = ["wrong_values", "lost_gradient", "crashes", "poisons"]
    assert list(failed) == [f"encoding[{name}-16 bits]" for name in names]
    for detail, words in zip(failed.values(), ["logits are off", "attn.k.weight", "died", "device-side assert"]):
        assert words in detail


def test_a_pass_is_compared_with_the_cpus_and_timed(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.setattr(test_gpu, "peak_flops", lambda device, dtype: 1e9)
    with plugged_in([tmp_path / "faulty.py"]), using_device("cpu"):
        sound, faulty = (replace(test_gpu.SMALL, posenc=name) for name in ("sound", "lost_gradient"))
        _, speed, mfu = test_gpu.against_the_cpu(CPU, torch.bfloat16, sound, [16])
        assert mfu == pytest.approx(speed * GPT(sound).flops_per_token() / 1e9)
        with pytest.raises(AssertionError, match="the gradient of"):
            test_gpu.against_the_cpu(CPU, torch.bfloat16, faulty, [16])


@pytest.mark.slow
def test_the_speed_of_gpt2_comes_from_a_run_with_its_vocabulary(tmp_path, monkeypatch):
    small = {"n_layer": 1, "n_head": 2, "n_embd": 16, "batch_size": 1, "gradient_accumulation_steps": 1}
    monkeypatch.setattr(test_gpu, "train", lambda preset, **flags: train(preset, **flags | small | {"compile": False}))
    monkeypatch.chdir(tmp_path)
    assert test_gpu.gpt2_speed(CPU, "rope")[0] > 0
    assert '"vocab_size": 50257' in (tmp_path / "rope/config.json").read_text()


@pytest.mark.parametrize(("mfu", "verdict"), [(0.41, "ok"), (0.39, "slow"), (None, "ok")])
def test_speeds_are_judged_against_their_targets(monkeypatch, mfu, verdict):
    speeds = {"rope": 1000, "alibi": 850, "t5": 800}
    monkeypatch.setattr(test_gpu, "gpt2_speed", lambda _, name: (speeds[name], mfu))
    verdicts = []
    for name in speeds:
        test_gpu.test_gpt2_124m(name, torch.device("cuda"), lambda *figures: verdicts.append(figures[-1]))
    assert verdicts == [verdict, "ok", "slow"]


class TF32(TorchDispatchMode):
    """Matrix products round their inputs to ten bits, as a GPU's do in training."""

    def __torch_dispatch__(self, function, types, arguments, keywords=None):
        if function in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            arguments = [((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for x in arguments]
        return function(*arguments, **keywords or {})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rope", "fire", "cope"])
def test_the_limits_for_float32_leave_room_for_tf32(name):
    loss = test_gpu.Loss(test_gpu.noisy_model(replace(test_gpu.SMALL, posenc=name)), test_gpu.Settings())
    torch.manual_seed(test_gpu.LONG)
    batch = torch.randint(test_gpu.SMALL.vocab_size, (2, 2, test_gpu.LONG))
    exact = test_gpu.gradients(loss, torch.float32, *batch)
    with TF32():
        found = test_gpu.gradients(loss, torch.float32, *batch)
    error = max(test_gpu.relative_error(found[key], exact[key]) for key in exact)
    assert 1e-4 < error < test_gpu.TOLERANCES[torch.float32][1] * (2 if name == "cope" else 1)
