"""What users stored with any release opens. Each release wrote its own fixtures, which are never made again."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from scripts import ROOT, TINY, load, metrics, printed, snapshot, tiny

from ablate import ablate
from eval import evaluate
from lab.checkpoint import load_model
from lab.probes.rows import Row
from lab.training.texts import open_text
from settings import Settings
from train import train

RELEASES = ["312ecd8", "4e0f1d6"]  # the first release has tests of its own, in test_checkpoint.py and test_study.py


@pytest.fixture(params=RELEASES)
def stored(tmp_path, monkeypatch, request):
    """Enter a copy of a release's project, with a paused run, a study and their tokens. Return what it expects."""
    monkeypatch.chdir(shutil.copytree(ROOT / f"tests/fixtures/format1-{request.param}", tmp_path / "project"))
    monkeypatch.setenv("NANOPOS_CACHE", str(Path("cache").absolute()))
    return json.loads(Path("expected.json").read_text())


def test_stored_tokens_are_found_and_would_be_made_again_alike(stored, monkeypatch):
    before = snapshot(Path("cache/tokens"))
    settings = Settings.from_stored(load(Path("out/run"))["settings"])
    corpus = open_text(settings)
    assert [corpus.fingerprint, [len(corpus.train), len(corpus.val)]] == [stored["fingerprint"], stored["tokens"]]
    assert snapshot(Path("cache/tokens")) == before
    monkeypatch.setenv("NANOPOS_CACHE", str(Path("empty").absolute()))
    assert open_text(settings).fingerprint == stored["fingerprint"]


@pytest.mark.parametrize("stored", ["4e0f1d6"], indirect=True)
@pytest.mark.parametrize(("flags", "prefix"), [("run_flags", ""), ("named_flags", "named_")])
def test_a_paused_run_resumes_on_the_same_tokens_with_no_cache(stored, flags, prefix):
    shutil.rmtree("cache")
    run = train(**stored[flags])
    assert metrics(run, "train_loss")[-1][1] == pytest.approx(stored[f"{prefix}final_train_loss"], abs=1e-3)


def test_a_stored_run_whose_validation_text_was_all_trained_on_resumes_without_it(tmp_path, text):
    book = text / "0.txt"
    (part := tmp_path / "part.txt").write_text(book.read_text()[:900])
    settings = replace(tiny(data=book, val_data=part, out_dir=tmp_path / "run", stop_at=2), rules=2)
    train(settings=settings)
    assert "it is not validated" in printed(
        train, **TINY | {"summary": True}, data=book, val_data=part, out_dir=settings.out_dir
    )
    assert load(tmp_path / "run")["iter"] == 20 and not metrics(tmp_path / "run", "val_loss")


@pytest.mark.parametrize("run", ["out/run", "out/run/ckpt-10.pt"])
def test_stored_checkpoints_give_the_logits_that_they_had(stored, run):
    model, tokenizer = load_model(run)
    assert tokenizer.encode(stored["text"]) == stored["ids"]
    logits = model(torch.tensor([stored["ids"]]))[0, -1]
    torch.testing.assert_close(logits, torch.tensor(stored["last_logits"]), atol=1e-4, rtol=0)


def test_a_paused_run_keeps_its_rows_and_resumes(stored):
    rows = json.loads(Path("out/run/eval/eval.json").read_text())["rows"]
    evaluate("out/run", text="a dog", no_figures=True)
    assert any(
        json.loads(path.read_text())["rows"][: len(rows)] == rows for path in Path("out/run/eval").glob("*.json")
    )
    records = [Row.from_stored(row).record() | {"over": "windows" if row["n"] else ""} for row in rows]
    assert evaluate("out/run", **stored["eval_flags"]) == [pytest.approx(row, abs=1e-4) for row in records]
    shown = printed(train, **stored["run_flags"])
    assert "resuming after update 10" in shown and "changed" not in shown
    assert metrics(Path("out/run"), "val_loss")[-1][1] == pytest.approx(stored["final_val_loss"], abs=1e-3)


@pytest.mark.slow
def test_a_stored_study_goes_on_with_no_flag(stored):
    weights = {path: path.read_bytes() for path in Path("out/study").rglob("ckpt.pt")}
    rows = pd.read_csv("out/study/results.csv")
    assert "an earlier version of nanopos trained 4 of these runs" in printed(ablate, **stored["study_flags"])
    assert {path: path.read_bytes() for path in Path("out/study").rglob("ckpt.pt")} == weights
    now = pd.read_csv("out/study/results.csv").query("variant != 'copy_gain'")  # earlier versions wrote no such row
    pd.testing.assert_frame_equal(now[rows.columns].reset_index(drop=True), rows, atol=1e-4)
