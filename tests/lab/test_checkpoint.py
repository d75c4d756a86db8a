import json
import os
import shutil

import pytest
import torch
from scripts import ROOT, load, metrics, printed, train

import train as train_script
from data.errors import UserError
from eval import evaluate
from lab import checkpoint

FORMAT_1 = ROOT / "tests/fixtures/format1"


def test_format_1_opens_with_the_logits_that_it_had():
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    model, tokenizer = checkpoint.load_model(FORMAT_1 / "run")
    assert tokenizer.encode(expected["text"]) == expected["ids"] and not model.training
    logits = model(torch.tensor([expected["ids"]]))[0, -1]
    torch.testing.assert_close(logits, torch.tensor(expected["last_logits"]), atol=1e-4, rtol=0)


def test_a_paused_run_of_format_1_resumes_and_keeps_its_results(tmp_path, monkeypatch):
    out = shutil.copytree(FORMAT_1, tmp_path / "copy") / "run"
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    stored = json.loads((out / "eval/eval.json").read_text())["rows"]
    evaluate(out, text="a dog", no_figures=True)
    assert [json.loads(path.read_text())["rows"] for path in out.glob("eval/eval-*.json")] == [stored]
    monkeypatch.chdir(out.parent)
    assert "resuming after update 10" in printed(train_script.main, expected["flags"])
    assert metrics(out, "val_loss")[-1][1] == pytest.approx(expected["final_val_loss"], abs=1e-3)


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_checkpoints_say_what_they_are_and_run_no_code(tmp_path, trained):
    path, good = tmp_path / "ckpt.pt", (trained / "ckpt.pt").read_bytes()
    weights = load(trained)["model"]["embed.weight"].numpy().tobytes()
    cases = [
        (good[: len(good) // 2], "truncated"),
        (b"", "truncated"),
        (good.replace(weights, bytes(len(weights))), "damaged"),
        (b"some text", "not a nanopos checkpoint"),
        ({"model": {}, "model_args": {}}, "another program"),
        ([1, 2], "another program"),
        (load(trained) | {"format_version": 2}, "newer format 2"),
        (load(trained) | {"extra": Runs(tmp_path / "ran")}, "more than tensors"),
        (load(trained) | {"model": {}}, "do not fit"),
    ]
    for content, words in cases:
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        with pytest.raises(UserError, match=words):
            checkpoint.load_model(tmp_path)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UserError, match="no checkpoint at"):
        checkpoint.load_model(tmp_path / "absent")


def test_the_latest_run_is_the_default(tmp_path, monkeypatch, trained):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="no run under out/"):
        checkpoint.find(None)
    for name, time in (("a", 1), ("b", 3), ("c", 2)):
        os.utime(shutil.copytree(trained, tmp_path / "out" / name) / "ckpt.pt", (time, time))
    assert checkpoint.find(None) == os.path.join("out", "b")


def test_continued_training_with_yarn_resumes_without_its_source(tmp_path, text, trained):
    source, out = shutil.copytree(trained, tmp_path / "source"), tmp_path / "run"
    shape = dict.fromkeys(("tokenizer", "n_layer", "n_head", "n_embd"))  # left out, so inherited
    settings = shape | {"init_from": source, "block_size": 128, "posenc": "rope:scaling=yarn:factor=4"}
    assert "afresh: none" in train(out, text, stop_at=2, **settings)
    shutil.rmtree(source)
    train(out, text, **settings)
    model, _ = checkpoint.load_model(out)
    assert (model.config.block_size, model.config.n_embd, model.posenc.train_length) == (128, 16, 32)
    assert metrics(out, "train_loss")[0][1] < metrics(trained, "train_loss")[0][1] - 0.5
