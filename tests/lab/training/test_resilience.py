"""Many processes, the compiler, and kills."""

import pickle
import random
import shutil
import signal
import time

import psutil
import pytest
import torch
from models import randomised, tokens
from scripts import (
    ROOT,
    finish,
    flags,
    free_port,
    load,
    logged,
    metrics,
    same_weights,
    start,
    torchrun,
    train,
    train_process,
    wait_for,
)

from lab.device import using_device
from model import GPT, GPTConfig
from settings import Settings
from train import Loss


def assert_same_losses(a, b, tolerance=2e-4):
    for key in ("train_loss", "val_loss"):
        assert [step for step, _ in metrics(a, key)] == [step for step, _ in metrics(b, key)]
        assert dict(metrics(a, key)) == pytest.approx(dict(metrics(b, key)), abs=tolerance)


@pytest.mark.slow
def test_two_processes_equal_one_and_resume_as_one(tmp_path, text):
    # 9 sequences: one process takes 4 passes and the other 5.
    settings = {"batch_size": 1, "gradient_accumulation_steps": 9, "eval_interval": 5, "posenc": "t5", "grad_clip": 0.5}
    settings["scaffold"] = 0.9
    train(tmp_path / "one", text, **settings | {"batch_size": 9, "gradient_accumulation_steps": 1})
    train_process(tmp_path / "two", text, launcher=torchrun(2), stop_at=15, **settings)
    train(tmp_path / "two", text, **settings | {"batch_size": 3, "gradient_accumulation_steps": 3})
    assert_same_losses(tmp_path / "one", tmp_path / "two")


@pytest.mark.slow
def test_compiled_runs_equal_an_eager_one(tmp_path, text):
    settings = {"posenc": "rope:window=8/ssmax", "scaffold": 0.5}
    train(tmp_path / "eager", text, compile="false", **settings)
    for name, launcher in (("alone", ()), ("ddp", torchrun(2))):
        assert ", compiled" in train_process(tmp_path / name, text, compile="true", launcher=launcher, **settings).err
        assert_same_losses(tmp_path / "eager", tmp_path / name)
        saved = load(tmp_path / name)
        GPT(GPTConfig(**saved["model_config"])).load_state_dict(saved["model"], strict=True)


@pytest.mark.slow
def test_compiling_leaves_the_gradients_of_float32_attention_in_float32():
    """Dynamo and its backward graph alone: the generated kernels round in their own way."""
    inputs = tokens(4, 33)
    gradients = []
    for compiled in (False, True):
        model = randomised("cope").train()
        loss = torch.compile(Loss(model, Settings()), fullgraph=True, backend="aot_eager", disable=not compiled)
        with using_device("cpu"):
            with torch.autocast("cpu", torch.bfloat16):
                terms = loss(inputs[:, :-1], inputs[:, 1:], None)
            terms["train_loss"].backward()
        gradients.append(model.blocks[-1].attn.q.weight.grad)
    eager, compiled = gradients
    assert (compiled - eager).norm() < 1e-4 * eager.norm()


@pytest.mark.slow
def test_twenty_kills_end_in_identical_weights(tmp_path, text):
    settings = {"dropout": 0.1, "max_iters": 600, "checkpoint_interval": 3, "eval_interval": 4, "n_embd": 64}
    out, rng, torn = tmp_path / "killed", random.Random(0), 0
    train(tmp_path / "whole", text, **settings)
    for kill in range(20):
        for leftover in ("ckpt.pt.tmp", ".lock"):
            (out / leftover).unlink(missing_ok=True)
        lines, process = logged(out), start("train", *flags(out_dir=out, data=text, **settings))
        try:
            if kill % 5 == 0:  # from the moment that it starts to rewrite its folder
                wait_for((out / ".lock").exists, process)
                time.sleep(rng.uniform(0, 1.5))
            else:
                wait_for(lambda lines=lines: logged(out) > lines, process)
                time.sleep(rng.uniform(0, 0.05))
            if kill % 2:
                wait_for((out / "ckpt.pt.tmp").exists, process)
        finally:
            process.kill()
        finish(process, -signal.SIGKILL)
        torn += (out / "ckpt.pt.tmp").exists()
    assert torn >= 3 and 0 < load(out)["iter"] < 600
    train(out, text, **settings)
    assert same_weights(out, tmp_path / "whole")
    assert_same_losses(out, tmp_path / "whole", tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_under_torchrun_saves(tmp_path, text, number):
    settings = flags(out_dir=tmp_path, data=text, max_iters=10**6, checkpoint_interval=10**6)
    agent = start("train", *settings, launcher=torchrun(2))
    try:
        wait_for(lambda: logged(tmp_path) > 2, agent)
    finally:
        agent.send_signal(number)
    assert "the same command again" in finish(agent, None).err
    assert load(tmp_path)["iter"] == metrics(tmp_path, "train_loss")[-1][0]


@pytest.mark.slow
def test_nodes_with_different_settings_are_refused(tmp_path, text):
    port = free_port()
    agents = [
        start(
            "train",
            *flags(out_dir=tmp_path, data=text, eval_interval=5 + rank),
            launcher=torchrun(1, "--nnodes=2", f"--node_rank={rank}", port=port),
        )
        for rank in range(2)
    ]
    assert all("different settings" in finish(agent, 1).err for agent in agents)


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_killed_worker_is_restarted_from_the_last_checkpoint(tmp_path, text, nodes):
    settings = {"max_iters": 300, "checkpoint_interval": 10, "eval_interval": 100}
    train_process(tmp_path / "whole", text, launcher=torchrun(2), **settings)
    rendezvous = ["--rdzv_backend=c10d", f"--rdzv_endpoint=127.0.0.1:{free_port()}", "--local_addr=127.0.0.1"]
    launcher = torchrun(2 // nodes, f"--nnodes={nodes}", "--max-restarts=3", *(rendezvous if nodes > 1 else ()))
    # Each node has a folder and a cache of its own, as machines with no shared disk do.
    homes = [tmp_path / f"node{i}" for i in range(nodes)]
    agents = []
    try:
        for home in homes:
            home.mkdir()
            arguments = flags(out_dir="run", data=shutil.copytree(text, home / home.name).name, **settings)
            agents.append(
                start("train", *arguments, launcher=launcher, cwd=home, env={"NANOPOS_CACHE": str(home / "c")})
            )
        wait_for(lambda: any(logged(home / "run") > 35 for home in homes), *agents)
        [out] = [home / "run" for home in homes if (home / "run").exists()]
        reached = logged(out)
        psutil.Process(agents[homes.index(out.parent) - 1].pid).children()[-1].kill()
        errors = "".join(finish(agent, None).err for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0] * nodes, errors
    assert int(errors.split("resuming after update ")[1].split()[0]) >= reached - 10
    assert same_weights(out, tmp_path / "whole") and len(metrics(out, "train_loss")) == 300


@pytest.mark.slow
def test_training_memory_grows_neither_with_the_corpus_nor_over_time(tmp_path):
    sizes = {}
    for name, n_tokens in (("small", 10**5), ("large", 15 * 10**7)):
        data, out = tmp_path / name, tmp_path / f"{name}-run"
        data.mkdir()
        for split, count in (("train", n_tokens), ("val", 10**4)):
            torch.randint(256, (count,), dtype=torch.int16).numpy().tofile(data / f"{split}.bin")
        (data / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 256, "itos": {i: chr(i + 32) for i in range(256)}}))
        process = start(
            "train",
            *flags(out_dir=out, data=data, max_iters=10**6, batch_size=32),
            env={"NANOPOS_CACHE": str(data / ".c")},
        )
        try:
            for step in (200, 1000):
                wait_for(lambda out=out, step=step: logged(out) > step, process)
                sizes[name, step] = psutil.Process(process.pid).memory_info().rss
        finally:
            process.terminate()
        finish(process, 143)
    assert max(sizes.values()) - sizes["small", 200] < 60e6, sizes  # the large corpus is 300 MB


@pytest.mark.slow
def test_a_resume_is_refused_if_only_another_node_has_the_checkpoint(tmp_path, text):
    train(tmp_path / "1", text, stop_at=2)
    port = free_port()
    nodes = [
        start(
            "train",
            *flags(data=text, out_dir=tmp_path / str(node)),
            launcher=torchrun(1, "--nnodes=2", f"--node_rank={node}", port=port),
        )
        for node in range(2)
    ]
    assert "another node than that of rank 0 has a checkpoint" in "".join(finish(node, 1).err for node in nodes)
    assert load(tmp_path / "1")["iter"] == 2 and not (tmp_path / "0").exists()


@pytest.mark.slow
def test_processes_on_unlike_devices_choose_one_precision(tmp_path, text):
    script = tmp_path / "unlike.py"
    script.write_text(
        "import os, lab.device, train\n"
        "lab.device.has_native_bfloat16 = lambda device: os.environ['RANK'] == '0'\n"
        "train.main()"
    )
    arguments = flags(data=text, out_dir=tmp_path / "run", dtype="auto", max_iters=2)
    finish(start(tmp_path / "unlike", *arguments, launcher=torchrun(2), env={"PYTHONPATH": str(ROOT)}))
    assert load(tmp_path / "run")["precision"] == "float32"
