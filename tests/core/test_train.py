"""train.py, as a function and as a script."""

import json
import math
import resource
import shutil
import signal
from dataclasses import replace
from functools import partial

import pytest
import torch
from scripts import (
    finish,
    flags,
    load,
    logged,
    metrics,
    run,
    same_weights,
    snapshot,
    start,
    tiny,
    train,
    train_process,
    wait_for,
    write_text,
)

import posenc
import sample
import train as train_script
from data.errors import UserError
from eval import evaluate
from lab.checkpoint import load_model
from lab.cli import deferred_signals
from lab.device import choose_compile, choose_device, out_of_memory
from lab.training.folder import find_checkpoint
from model import GPT, GPTConfig


@pytest.mark.slow
def test_the_default_text_from_training_to_a_sample(tmp_path):
    small = [
        "--max_iters=9",
        "--eval_interval=10",
        "--n_layer=1",
        "--n_embd=16",
        "--block_size=16",
        "--eval_tokens=999",
    ]
    done = run(
        "train", "config/rope.py", *small, "--wandb=disabled", "--device=cpu", cwd=tmp_path, env={"CXX": "absent"}
    )
    [out] = (tmp_path / "out").iterdir()
    assert "eager (no C++ compiler)" in done.err
    assert all(words in done.out for words in ("bits/byte", "16x    256 tokens", "Shuffling", "A sample", "eval.py"))
    assert load(out)["iter"] == 9 and [step for step, _ in metrics(out, "val_bpb")] == [9]
    ratio = metrics(out, "val_loss")[0][1] / metrics(out, "val_bpb")[0][1] / math.log(2)
    assert 2.5 < ratio < 3.5  # bytes a token
    config = json.loads((out / "config.json").read_text())
    assert config["n_layer"] == 1 and config["data"] == "sotu" and config["versions"]["torch"] and config["code_hash"]
    assert "base=10000.0:layout=interleaved" in load(out)["model_config"]["posenc"]
    assert run("sample", "--prompt=a=b", "--max_new_tokens=30", cwd=tmp_path).out.startswith("a=b")


def test_a_resume_with_other_intervals_equals_an_uninterrupted_run(tmp_path, text, trained):
    assert "without --stop_at" in train(tmp_path, text, dropout=0.1, stop_at=10)
    assert load(tmp_path)["iter"] == 10
    with open(tmp_path / "metrics.jsonl", "a") as file:  # as after a crash
        file.write('{"iter": 11, "train_loss": 9.0}\n{"iter": 12, "train_l')
    moved = shutil.copytree(text, tmp_path / "moved")
    assert "resuming after update 10" in train(tmp_path, moved, dropout=0.1, eval_interval=3, checkpoint_interval=7)
    assert same_weights(tmp_path, trained) and metrics(tmp_path, "train_loss") == metrics(trained, "train_loss")


def test_snapshots_hold_the_weights_of_their_update(tmp_path, text, trained):
    out = tmp_path / "run"
    train(out, text, dropout=0.1, keep_interval=8, stop_at=8)
    at_8 = load(out)["model"]
    train(out, text, dropout=0.1, keep_interval=8)
    assert same_weights(out, trained)
    assert sorted(path.name for path in out.glob("*.pt")) == ["ckpt-16.pt", "ckpt-8.pt", "ckpt.pt"]
    kept = torch.load(out / "ckpt-8.pt", weights_only=True)
    assert kept["iter"] == 8 and "optimizers" not in kept
    assert all(torch.equal(weight, at_8[name]) for name, weight in kept["model"].items())
    assert sample.sample(out / "ckpt-8.pt", max_new_tokens=5)
    assert "afresh: none" in train(tmp_path / "on", text, init_from=out / "ckpt-8.pt", max_iters=1)

    with pytest.raises(UserError, match="own folder"):
        train(out, text, init_from=out / "ckpt-8.pt", overwrite=True)
    (out / "ckpt-16.pt").replace(out / "ckpt.pt")
    with pytest.raises(UserError, match="is a snapshot"):
        train(out, text, dropout=0.1)
    (out / "ckpt-best.pt").write_text("mine")
    train(out, text, max_iters=1, overwrite=True)
    assert sorted(path.name for path in out.glob("*.pt")) == ["ckpt-best.pt", "ckpt.pt"]


@pytest.mark.slow
def test_a_run_from_before_epochs_resumes_under_a_preset_that_now_has_them(tmp_path, text):
    for name, rules in (("new", 2), ("whole", 1), ("old", 1)):
        settings = tiny(data=text, out_dir=tmp_path / name, stop_at=0 if name == "whole" else 8)
        train_script.train(settings=replace(settings, rules=rules))
    with pytest.raises(UserError, match="sampling was random, now epochs"):
        train(tmp_path / "new", text, sampling="epochs")
    saved = load(tmp_path / "old")
    del saved["settings"]["sampling"], saved["settings"]["rules"]
    torch.save(saved, tmp_path / "old/ckpt.pt")
    assert "with replacement" in train(tmp_path / "old", text, sampling="epochs", stop_at=12)
    assert "with replacement" in train(tmp_path / "old", text, sampling="epochs")
    assert same_weights(tmp_path / "old", tmp_path / "whole")


def test_a_used_folder_is_left_alone_unless_overwritten(tmp_path, text, trained, monkeypatch):
    out = shutil.copytree(trained, tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    before = snapshot(out)
    assert "already finished" in train(out, text, dropout=0.1)
    with pytest.raises(UserError, match="dropout was 0.1, now 0.2"):
        train(out, text, dropout=0.2)
    with pytest.raises(UserError, match="n_head"):
        train(out, text, n_head=3, overwrite=True)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="every restart"):
        patch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
        train(out, text, overwrite=True)
    assert snapshot(out) == before
    train(out, text, overwrite=True, optimizer="adamw", dtype="float16", max_iters=4)
    assert len(metrics(out, "lr")) == 4 and load(out)["scaler"] and (out / "notes.txt").read_text() == "mine"


def test_a_foreign_folder_is_never_overwritten(tmp_path, text):
    torch.save({"model": {}, "iter_num": 5}, tmp_path / "ckpt.pt")
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="holds other files, such as ckpt.pt"):
        train(tmp_path, text, overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_finished_run_notices_other_text_and_needs_none(tmp_path, text, trained):
    with pytest.raises(UserError, match="the data differ"):
        train(trained, write_text(tmp_path / "other", seed=1), dropout=0.1)
    saved = load(trained)
    saved["settings"]["data"] = gone = str(tmp_path / "gone")
    torch.save(saved, tmp_path / "ckpt.pt")
    assert "already finished" in train(tmp_path, gone, dropout=0.1)


def test_a_run_that_failed_before_its_first_update_takes_new_settings(tmp_path, trained):
    shutil.copy(trained / "config.json", tmp_path)
    assert find_checkpoint(tiny(out_dir=tmp_path, n_embd=8)).saved is None
    shutil.copy(trained / "metrics.jsonl", tmp_path)
    with pytest.raises(UserError, match="n_embd was 16, now 8"):
        find_checkpoint(tiny(out_dir=tmp_path, n_embd=8))


def test_one_bad_gradient_under_a_finite_loss(tmp_path, text, monkeypatch):
    class Spoilt(posenc.T5):
        name = "spoilt"

        def setup(self):
            super().setup()
            self.table.register_hook(lambda grad: grad * math.nan)

    monkeypatch.setitem(posenc.ENCODINGS, "spoilt", Spoilt)
    with pytest.raises(FloatingPointError, match="by update 1"):
        train(tmp_path / "32", text, posenc="spoilt")
    train(tmp_path / "16", text, posenc="spoilt", dtype="float16", stop_at=3)  # three overflows
    saved = load(tmp_path / "16")
    torch.manual_seed(0)
    first_weights = GPT(GPTConfig(**saved["model_config"])).state_dict()
    assert all(torch.equal(weight, first_weights[name]) for name, weight in saved["model"].items())
    assert saved["scaler"]["scale"] == 2**16 / 8


@pytest.mark.slow
def test_a_full_disk_and_changed_data_leave_the_checkpoint_whole(tmp_path, text):
    data, out = shutil.copytree(text, tmp_path / "data"), tmp_path / "run"
    train(out, data, stop_at=5)
    before = (out / "ckpt.pt").read_bytes()

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)

    full = run("train", *flags(out_dir=out, data=data), preexec_fn=limit_files, status=2)
    assert "cannot write" in full.err and not list(out.glob("*.tmp"))
    (data / "0.txt").write_text("a dog bit my man so well. " * 50)
    with pytest.raises(UserError, match="the data differ"):
        train(out, data)
    assert evaluate(
        out, probes="length", extend="plain", samples=1, no_figures=True
    )  # on its own tokens, from the cache
    assert (out / "ckpt.pt").read_bytes() == before
    shutil.rmtree(data)
    assert load_model(out)[1].decode(load_model(out)[1].encode("a dog")) == "a dog"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.slow
def test_a_signal_saves_and_a_second_run_is_refused(tmp_path, text, number):
    arguments = flags(out_dir=tmp_path, data=text, max_iters=10**6, checkpoint_interval=1)
    # Under nohup, the child would inherit an ignored SIGHUP.
    process = start("train", *arguments, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    try:
        wait_for(lambda: logged(tmp_path) > 2, process)
        if number == signal.SIGINT:
            with pytest.raises(UserError, match="in use by another process"):
                train(tmp_path, text, max_iters=10**6)
        wait_for((tmp_path / "ckpt.pt.tmp").exists, process)  # inside a save
    finally:
        process.send_signal(number)
    assert "the same command again" in finish(process, 128 + number).err
    assert load(tmp_path)["iter"] == metrics(tmp_path, "train_loss")[-1][0]


def test_under_nohup_a_closed_terminal_does_not_stop_a_run():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with deferred_signals() as signals:
            signals.wait = True
            signal.raise_signal(signal.SIGHUP)
            assert signals.received == 0
            signal.raise_signal(signal.SIGTERM)
            assert signals.received == signal.SIGTERM
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.slow
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, text):
    done = train_process(tmp_path, text, weight_decay=1e5, checkpoint_interval=1, status=1)
    assert "diverged" in done.err and "Traceback" not in done.err
    assert 0 < load(tmp_path)["iter"] < 20 and all(t.isfinite().all() for t in load(tmp_path)["model"].values())
    assert all(math.isfinite(loss) for _, loss in metrics(tmp_path, "train_loss"))


def test_a_mistake_leaves_no_folder(tmp_path):
    with pytest.raises(UserError, match="absent.txt"):
        train(tmp_path / "run", tmp_path / "absent.txt")
    assert not (tmp_path / "run").exists()


def test_out_of_memory_names_the_setting():
    with pytest.raises(UserError, match="out of memory. Lower batch_size"), out_of_memory("Lower batch_size."):
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="size"), out_of_memory("Lower batch_size."):
        torch.ones(2) + torch.ones(3)


def test_device_and_compile_choices(monkeypatch):
    cpu = choose_device("cpu")
    assert choose_compile("auto", cpu, 1e12, 600)[0] is False
    for name in ("tpu", "cuda:99", "cuda:x"):
        with pytest.raises(UserError, match="device"):
            choose_device(name)
    monkeypatch.setenv("CXX", "absent")
    assert choose_compile("auto", cpu, 1e18, 10**6) == (False, "no C++ compiler")
    with pytest.raises(UserError, match="--compile=false"):
        choose_compile("true", cpu, 1, 1)


def test_auto_leaves_an_encoding_eager_that_is_slow_to_compile(tmp_path, text, monkeypatch):
    monkeypatch.setattr("lab.training.run.choose_compile", lambda *_: (True, ""))
    assert "eager (compiling none/path would outlast" in train(tmp_path, text, posenc="none/path", max_iters=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_compile(tmp_path, text, monkeypatch, number):
    def backend(graph, inputs):
        signal.raise_signal(number)
        pytest.fail("the compile went on")

    torch.compiler.reset()
    monkeypatch.setattr("lab.training.run.choose_compile", lambda *_: (True, ""))
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    with pytest.raises(KeyboardInterrupt) as stop:
        train(tmp_path, text, n_layer=1)
    assert stop.value.status == 128 + number
    monkeypatch.undo()
    assert "nats/token" in train(tmp_path, text, n_layer=1)


def test_the_closing_summary_runs_without_tf32(tmp_path, text, monkeypatch):
    seen = []
    monkeypatch.setattr(train_script, "schedule", lambda *_: torch.set_float32_matmul_precision("high") or 1)
    monkeypatch.setattr("lab.reports.summary.length", lambda _: seen.append(torch.get_float32_matmul_precision()) or [])
    train(tmp_path, text, max_iters=1, summary=True)
    assert seen == ["highest"]
