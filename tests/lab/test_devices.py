"""What a GPU meets, as far as a CPU can show it: the branches for other devices, memory, and a GPU out of reach."""

import json
import sys
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from models import randomised, tokens
from scripts import ROOT, run
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks

import model as transformer
import posenc
from data.errors import UserError
from lab.configs import read_config
from lab.device import choose_device, peak_flops, warn_of_unusable_gpu
from model import GPT, GPTConfig
from optim import make_optimizers
from settings import Settings

SPECS = [
    *posenc.ENCODINGS,
    "learned:scaling=linear:factor=2",
    "rope:layout=half:partial=0.5:scaling=yarn:factor=2",
    "rope:rerope=3",
    "rope:selfextend=4:group=2",
    "rope+t5+shift",
    "rope:window=5/fox+alibi",
]
FAULTY = """
import torch
from nanopos import posenc

@posenc.register("left_on_the_cpu")
class LeftOnTheCpu(posenc.Encoding):
    def distance_bias(self, n, layer):
        return torch.ones(self.shape.n_head, 1) * n

@posenc.register("in_float64")
class InFloat64(posenc.Encoding):
    def embed(self, x, pos):
        return x + pos[..., None].double().sin().float()
"""


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    plugin = tmp_path_factory.mktemp("plugin") / "faulty.py"
    plugin.write_text(FAULTY)
    specs = [*SPECS, "left_on_the_cpu", "in_float64"]
    return json.loads(run("tests/pretend_device", plugin, *specs, env={"PYTHONPATH": str(ROOT)}).out)


@pytest.mark.slow
def test_every_encoding_gives_the_cpus_results_on_another_device(faults):
    failed = [spec for spec in SPECS if faults[spec]]
    assert not failed, faults[failed[0]]


@pytest.mark.slow
def test_the_pretend_device_refuses_what_a_gpu_would(faults):
    assert "tensors on two devices" in faults["left_on_the_cpu"]
    assert "no float64" in faults["in_float64"]


@pytest.fixture
def kernel_calls(monkeypatch):
    """Take a GPU's branches on the CPU, whose autocast the pretend device lacks. Gives each fused call's q and k."""
    calls = []
    fused = F.scaled_dot_product_attention

    def spy(q, k, *args, **kwargs):
        calls.append((q, k))
        return fused(q, k, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    return calls


@pytest.mark.parametrize("spec", SPECS)
def test_a_gpus_branches_train_in_bfloat16_and_share_no_keys_among_heads(spec, kernel_calls):
    model = randomised(spec, n_kv_head=2).train()
    exact = model(tokens(2, 16))
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(tokens(2, 16))
    logits.square().mean().backward()
    assert (logits - exact).norm() < 0.1 * exact.norm()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert kernel_calls or model.posenc.uses(*posenc.UNFUSED_HOOKS)
    assert all(q.size(1) == k.size(1) for q, k in kernel_calls)


def test_a_distance_bias_sums_its_gradient_in_float32(monkeypatch):
    length = 499  # which bfloat16 cannot hold
    row = torch.zeros(1, 2 * length - 1, requires_grad=True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    encoding = randomised("t5").posenc
    monkeypatch.setattr(encoding, "distance_bias", lambda *_: row)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, mask, *_, **__: mask)
    q = torch.zeros(1, 1, length, 8, dtype=torch.bfloat16)
    transformer.attend(q, q, q, None, None, encoding, 0).sum().backward()
    assert row.grad[0, length - 1] == length  # distance 0 occurs once for each query


def saved_bytes(spec, batch_size, length):
    """What one layer of the `gpu` preset keeps for the backward pass in bfloat16. Fake tensors compute nothing."""
    preset = read_config("gpu")
    storages = set()

    def note(tensor):
        storages.add(tensor.untyped_storage())
        return tensor

    with FakeTensorMode():
        model = GPT(GPTConfig(preset["vocab_size"], length, 1, preset["n_head"], preset["n_embd"], spec))
        with saved_tensors_hooks(note, lambda tensor: tensor), torch.autocast("cpu", torch.bfloat16):
            model.hidden(torch.zeros(batch_size, length, dtype=torch.long))
    return sum(storage.nbytes() for storage in storages)


@cache
def ropes_bytes(batch_size, length):
    return saved_bytes("rope", batch_size, length)


GPU_PRESET = (read_config("gpu")["batch_size"], read_config("gpu")["block_size"])


@pytest.mark.parametrize("size", [GPU_PRESET, pytest.param((1, 8192), marks=pytest.mark.slow)], ids=["gpu", "8192"])
@pytest.mark.parametrize("spec", posenc.ENCODINGS)
def test_training_keeps_at_most_twice_ropes_bytes(spec, size):
    ratio = saved_bytes(spec, *size) / ropes_bytes(*size)
    print(f"{spec}: {ratio:.2f}x")
    assert ratio <= 2


def test_keeping_every_score_would_break_that_limit(monkeypatch):
    monkeypatch.setattr(transformer, "SHORT", 10**6)
    assert saved_bytes("cope", *GPU_PRESET) > 2 * saved_bytes("rope", *GPU_PRESET)


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """A machine on which torch sees no GPU. Call it with what the driver's tool prints."""
    if sys.platform == "win32":
        pytest.skip("needs a shell script")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    def install(output):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    warn_of_unusable_gpu.cache_clear()
    return install


A100 = "GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-5d5ba0d6)"


@pytest.mark.parametrize(("cuda", "reason"), [(None, "built without CUDA"), ("13.0", "built for CUDA 13.0")])
def test_auto_warns_once_of_a_gpu_that_torch_cannot_use(nvidia_smi, monkeypatch, capsys, cuda, reason):
    nvidia_smi(A100)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert choose_device("auto") == choose_device("auto") == torch.device("cpu")
    warning = capsys.readouterr().err
    assert warning.count("RUNNING ON THE CPU") == 1
    assert all(words in warning for words in ("(NVIDIA A100-SXM4-80GB)", reason, "pytorch.org/get-started"))


@pytest.mark.parametrize(
    ("listing", "device", "environment"),
    [
        (None, "auto", {}),
        ("No devices were found", "auto", {}),
        (A100, "cpu", {}),
        (A100, "auto", {"CUDA_VISIBLE_DEVICES": ""}),
        (A100, "auto", {"LOCAL_RANK": "1"}),
    ],
)
def test_there_is_no_warning_where_no_gpu_is_missed(nvidia_smi, monkeypatch, capsys, listing, device, environment):
    if listing:
        nvidia_smi(listing)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert choose_device(device) == torch.device("cpu")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("capability", "builds", "runs"),
    [
        ((7, 0), "sm_75 sm_80 sm_90 compute_90", False),
        ((8, 9), "sm_75 sm_86 sm_90", True),
        ((9, 0), "sm_80 sm_90a", True),
        ((12, 0), "sm_80 sm_90", False),
        ((12, 0), "sm_80 compute_90", True),
        ((9, 4), "gfx90a gfx942", True),
    ],
)
def test_a_card_that_torch_has_no_kernels_for_is_refused(capability, builds, runs, monkeypatch):
    answers = {"is_available": True, "device_count": 1, "get_device_name": "Card"}
    for name, answer in (answers | {"get_device_capability": capability, "get_arch_list": builds.split()}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    if runs:
        assert choose_device("auto") == torch.device("cuda", 0)
    else:
        with pytest.raises(UserError, match="no kernels for this GPU"):
            choose_device("auto")


@pytest.mark.parametrize(
    ("name", "peak"), [("RTX A1000", None), ("A100-SXM4-80GB", 312e12), ("H100 PCIe", 756e12), ("GH200 480GB", 989e12)]
)
def test_a_peak_rate_goes_by_the_cards_whole_number(name, peak, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: f"NVIDIA {name}")
    assert peak_flops(torch.device("cuda"), torch.bfloat16) == peak


def test_a_large_activation_does_not_overflow_float16():
    mlp, x = randomised().blocks[0].mlp, torch.ones(1, 1, 32)
    mlp.up.weight.data[0] = 300 / 32
    with torch.autocast("cpu", torch.float16):
        assert mlp(x).isfinite().all()


def test_an_update_that_float16_skips_leaves_no_trace():
    def weights_after(overflows):
        model = randomised()
        optimizers = make_optimizers(model, Settings(weight_decay=0.1))
        for overflow in overflows:
            (model(tokens(2, 8)).square().mean() * (torch.inf if overflow else 1)).backward()
            for optimizer in optimizers:
                optimizer.found_inf = None if overflow is None else torch.tensor(float(overflow))
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    torch.testing.assert_close(weights_after([True, False, True, False]), weights_after([None, None]))


@pytest.mark.parametrize(("spec", "causal"), [("t5", True), ("t5:window=5", True), ("t5:window=5", False)])
def test_the_compilers_mask_on_a_gpu_gives_the_same_logits(spec, causal, monkeypatch):
    model = randomised(spec, causal=causal)
    expected = model(tokens(2, 16))
    monkeypatch.setattr(transformer, "CHUNK", 6)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    torch.testing.assert_close(model(tokens(2, 16)), expected, atol=1e-5, rtol=0)
