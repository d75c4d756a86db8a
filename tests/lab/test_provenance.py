"""A result knows what made it, and held-out text is known by its content."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scripts import example, load, metrics, printed, tiny, train, write_text
from test_study import jobs_of, small

import probes
from data.errors import UserError
from eval import evaluate
from lab.checkpoint import load_model
from lab.device import has_native_bfloat16
from lab.training.experiment import plan
from sample import sample

CPU = torch.device("cpu")
QUICK = {"probes": "length", "extend": "plain", "samples": 4, "no_figures": True}


@pytest.mark.slow
def test_an_encoding_that_changes_after_training_is_kept_on_request_and_its_rows_are_set_aside(tmp_path, text):
    plugin, run = tmp_path / "my_enc.py", tmp_path / "run"
    plugin.write_text(example("add-an-encoding.md"))
    train(run, text, posenc="power", plugin=plugin)
    evaluate(run, text="a dog", plugin=plugin)
    plugin.write_text("# A remark.\n" + plugin.read_text())
    assert "changed" not in printed(evaluate, run, text="a cat", plugin=plugin)
    plugin.write_text(plugin.read_text().replace("return -", "return -2 * "))
    assert "the model's code changed after" in printed(sample, run, max_new_tokens=1, plugin=plugin, stale="keep")
    assert "the model's code changed after" in printed(evaluate, run, text="a man", plugin=plugin, stale="keep")
    kept = [json.loads(path.read_text())["rows"] for path in sorted(run.glob("eval/eval*.json"))]
    assert [[row["variant"] for row in rows] for rows in kept] == [["a dog", "a cat"], ["a man"]]


@pytest.mark.slow
def test_a_source_that_is_trained_again_is_noticed(tmp_path, text, trained):
    source = shutil.copytree(trained, tmp_path / "source")
    settings = small(tmp_path / "study", text, init_from=source, posenc="rope", seed=0)
    [job] = jobs_of(**settings)
    assert "changed" not in train(job.folder, text, init_from=source) and not jobs_of(**settings)[0].stale
    train(source, text, seed=1, overwrite=True)
    assert "the weights of init_from changed" in train(job.folder, text, init_from=source)
    assert jobs_of(**settings)[0].stale == "made before the weights of init_from changed"


def test_continued_training_draws_new_batches_and_inherits_random_positions(tmp_path, text):
    train(tmp_path / "first", text, random_positions=64)
    train(tmp_path / "second", text, init_from=tmp_path / "first", max_iters=5)
    third = plan(tiny(data=text, init_from=tmp_path / "second"), load(tmp_path / "second"))
    uninterrupted = plan(tiny(data=text, random_positions=64), None)
    assert all(map(np.array_equal, third.loader().batch(0, range(6)), uninterrupted.loader().batch(25, range(6))))


@pytest.mark.slow
def test_a_resumed_run_keeps_its_precision(tmp_path, text):
    train(tmp_path / "a", text, dtype="float16", dropout=0.1, stop_at=2)
    shown = train(tmp_path / "a", text, dtype="auto", dropout=0.1, batch_size=3, gradient_accumulation_steps=2)
    assert "float16, eager" in shown
    train(tmp_path / "b", text, dtype="auto", dropout=0.1)
    assert load(tmp_path / "b")["precision"] == ("bfloat16" if has_native_bfloat16(CPU) else "float32")
    assert metrics(tmp_path / "b", "val_loss")[0][1] == pytest.approx(
        metrics(tmp_path / "a", "val_loss")[0][1], abs=0.1
    )


@pytest.mark.parametrize("documents", [1, 20])
@pytest.mark.slow
def test_the_training_text_is_recognised_by_content_and_found_from_any_folder(tmp_path, monkeypatch, documents):
    write_text(tmp_path / "project/text", documents, 1200 // documents)
    monkeypatch.chdir(tmp_path / "project")
    train("out/run", "text")
    own = evaluate("out/run", **QUICK)
    monkeypatch.chdir(tmp_path)
    assert evaluate("project/out/run", **QUICK) == own
    Path("project").rename("moved")
    assert evaluate("moved/out/run/ckpt.pt", **QUICK) == own
    copy = shutil.copytree("moved/text", "another name")
    assert evaluate("moved/out/run", data=copy, **QUICK) == own
    shutil.rmtree("moved/text")
    assert evaluate("moved/out/run", data=copy, **QUICK) == own


@pytest.mark.slow
def test_val_data_is_the_validation_set(tmp_path, text):
    held_out = write_text(tmp_path / "held", documents=1, seed=9)
    train(tmp_path / "a", text, val_data=held_out)
    as_other_text = evaluate(tmp_path / "a", data=held_out, **QUICK)
    assert evaluate(tmp_path / "a", **QUICK) == as_other_text


def test_an_interrupted_eval_keeps_its_finished_probes(tmp_path, trained, monkeypatch):
    def interrupt(probe):
        raise KeyboardInterrupt

    monkeypatch.setitem(probes.PROBES, "pairs", probes.PROBES["pairs"]._replace(function=interrupt))
    with pytest.raises(KeyboardInterrupt):
        evaluate(trained, out_dir=tmp_path, **QUICK | {"probes": "length,pairs"})
    assert {row["probe"] for row in json.loads((tmp_path / "eval.json").read_text())["rows"]} == {"length"}


@pytest.mark.parametrize("scale", [1e30, float("nan")])
def test_broken_weights_get_a_short_message(tmp_path, trained, scale):
    saved = load(trained)
    saved["model"]["head.weight"] *= scale
    del saved["outputs"]
    torch.save(saved, tmp_path / "ckpt.pt")
    for call in (sample, evaluate):
        with pytest.raises(UserError, match="huge or not finite"):
            call(tmp_path)
    assert load_model(tmp_path)[0].config.n_layer == 2
