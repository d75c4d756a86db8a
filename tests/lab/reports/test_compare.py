"""eval.py on several runs, on snapshots, and on the user's own texts."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from scripts import load, printed, snapshot, train, write_text

from data.errors import UserError
from eval import evaluate, main
from lab.checkpoint import load_model
from lab.probes.inputs import Spans
from lab.probes.statistics import subtract
from lab.reports.pictures import head_maps

QUICK = {"probes": "length", "lengths": "32,64", "reach": 64, "samples": 8, "extend": "plain", "no_figures": True}


@pytest.fixture
def run(tmp_path, trained):
    """A copy, with a snapshot of other weights."""
    folder = shutil.copytree(trained, tmp_path / "run")
    saved = {key: value for key, value in load(folder).items() if key not in ("optimizers", "outputs")}
    saved["model"] = {name: 0.9 * weight for name, weight in saved["model"].items()}
    torch.save(saved | {"iter": 10}, folder / "ckpt-10.pt")
    return folder


def test_a_run_differs_from_itself_by_exactly_nothing(run):
    rows = evaluate([run, run], samples=2, reach=64, no_figures=True)
    first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    assert not any("delta" in row for row in first)
    scored = [row for row in second if row["value"] is not None]
    assert {row["probe"] for row in scored} >= {"length", "position", "chunked", "order", "recall", "decode"}
    assert {row["delta"] for row in scored} == {0}
    assert {(row["delta_low"], row["delta_high"]) for row in scored if row["n"] > 1} == {(0, 0)}


@pytest.mark.parametrize("counts", [[5] * 30, range(1, 31)])
def test_paired_intervals_match_scipys(counts):
    rng = np.random.default_rng(0)
    spans = Spans([np.arange(4)] * 30, list(range(30)))
    first = [rng.normal(3, 1, count) for count in counts]
    second = [losses + rng.normal(0.1, 0.1, len(losses)) for losses in first]
    estimate, low, high = subtract([[spans.row("length", "plain", 4, losses) for losses in (second, first)]]).interval
    assert estimate == pytest.approx(np.concatenate(second).mean() - np.concatenate(first).mean())
    if len(set(counts)) == 1:
        assert (low, high) == pytest.approx(
            stats.ttest_rel(np.mean(second, 1), np.mean(first, 1)).confidence_interval()
        )
    else:
        sums = np.array([(b - a).sum() for a, b in zip(first, second)])
        np.random.seed(0)
        resampled = stats.bootstrap((sums, np.array(counts)), lambda s, n: s.sum() / n.sum(), paired=True)
        assert (high - low) / 2 == pytest.approx(stats.t.ppf(0.975, 29) * resampled.standard_error, rel=0.05)


@pytest.mark.slow
def test_snapshots_and_comparisons_leave_the_runs_own_results(run):
    own = evaluate(run, **QUICK)
    before = snapshot(run / "eval")
    early = evaluate(run / "ckpt-10.pt", **QUICK)
    rows = evaluate([run, run / "ckpt-10.pt"], **QUICK | {"no_figures": False})
    assert before.items() <= snapshot(run / "eval").items()
    assert json.loads((run / "ckpt-10-eval/eval.json").read_text())["iter"] == 10
    assert [row["run"] for row in rows] == [str(run)] * 2 + [str(run / "ckpt-10.pt")] * 2
    assert [row["delta"] for row in rows[2:]] == pytest.approx([b["value"] - a["value"] for a, b in zip(own, early)])
    assert rows[2]["delta_low"] < rows[2]["delta"] < rows[2]["delta_high"]
    assert "& run & ckpt-10 &" in next(run.glob("eval/vs-*/comparison.tex")).read_text()
    written = {path.name for path in run.glob("eval/vs-*/comparison*")}
    assert written == {f"comparison{end}" for end in (".json", ".csv", ".tex", "-length.png", "-length.pdf")}


def test_runs_of_other_training_lengths_score_the_same_targets(run, tmp_path, text):
    train(tmp_path / "short", text, posenc="alibi", block_size=16, max_iters=1)
    rows = evaluate([run, tmp_path / "short"], probes="length", samples=2, no_figures=True)
    assert len({row["targets"] for row in rows}) == 1
    assert all(row["delta"] is not None for row in rows[len(rows) // 2 :])


def test_other_tokenizers_give_no_difference_and_say_so(run, tmp_path, text):
    train(tmp_path / "bytes", text, tokenizer="byte", max_iters=1)
    flags = [f"--{key}={value}" for key, value in QUICK.items() if key != "no_figures"]
    assert "different tokenizers" in printed(main, [str(run), str(tmp_path / "bytes"), *flags])
    rows = json.loads(next(run.glob("eval/vs-*/comparison.json")).read_text())["rows"]
    assert [row["delta"] for row in rows[2:]] == [None, None]


def test_a_comparison_prints_its_table_the_notes_and_the_texts(run):
    flags = QUICK | {"probes": "length,recall", "text": "a dog"}
    shown = printed(evaluate, [run, run / "ckpt-10.pt"], **flags)
    assert "Δ ckpt-10 vs run" in shown and "cannot recall" in shown and "verdict (plain)" in shown
    assert shown.count("The loss of each token") == 2


def test_no_run_is_scored_on_text_that_it_was_trained_on(run, tmp_path, text):
    train(tmp_path / "all", text, val_data=write_text(tmp_path / "other", seed=1), max_iters=1)
    with pytest.raises(UserError, match="none of it is held out"):
        evaluate([run, tmp_path / "all"], **QUICK)
    with pytest.raises(UserError, match="Give it alone"):
        evaluate([run, "calls.py"])


@pytest.fixture(scope="module")
def continued(tmp_path_factory, text):
    """`first` has read all of `text`. `second` goes on from it on other text, and `third` from that. Then only the last
    two are left, and `third` has been resumed."""
    folder = tmp_path_factory.mktemp("continued")
    a, b, c = (write_text(folder / name, seed=seed) for seed, name in enumerate("abc", 1))
    train(folder / "first", text, val_data=a, max_iters=1)
    train(folder / "second", b, init_from=folder / "first", max_iters=1)
    for stop_at in (1, 0):
        train(folder / "third", c, init_from=folder / "second", max_iters=2, stop_at=stop_at)
    shutil.rmtree(folder / "first")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", ["second", "third"])
def test_what_a_source_was_trained_on_is_not_held_out(run, continued, text, name, tmp_path):
    with pytest.raises(UserError, match="none of it is held out"):
        evaluate([run, continued / name], **QUICK)
    known = shutil.copytree(text, tmp_path / "known", ignore=shutil.ignore_patterns("1*"))
    with pytest.raises(UserError, match="none of it is held out"):
        evaluate(continued / name, data=known, **QUICK)

    new = write_text(tmp_path / "new", documents=2, seed=9)
    expected = evaluate(continued / name, data=new, **QUICK)
    shutil.copy(text / "5.txt", new)
    assert evaluate(continued / name, data=new, **QUICK) == expected


@pytest.mark.slow
def test_of_a_sources_own_text_only_the_validation_set_is_read(continued):
    rows = evaluate(continued / "third", data=continued / "b", **QUICK)
    assert [row["targets"] for row in rows] == [row["targets"] for row in evaluate(continued / "second", **QUICK)]


def test_a_comparison_stays_narrow_whatever_options_an_encoding_has(run, tmp_path, text):
    train(tmp_path / "yarn", text, posenc="rope:scaling=yarn:factor=4", max_iters=1)
    shown = printed(evaluate, [run, tmp_path / "yarn"], **QUICK)
    header = next(line for line in shown.splitlines() if line.startswith("probe"))
    assert "yarn" in header and "base=" not in shown and len(header) < 100


def test_a_text_shows_each_tokens_loss(run):
    shown = printed(evaluate, run, text=["a dog", "dog a"], no_figures=True)
    tokens = [row for row in csv.DictReader((run / "eval/text-tokens.csv").open()) if row["text"] == "a dog"]
    model, tokenizer = load_model(run)
    ids = torch.tensor(tokenizer.encode_document("a dog", True))
    expected = torch.nn.functional.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none").tolist()
    assert "".join(row["token"] for row in tokens) == " a dog"
    assert [float(row["loss"]) for row in tokens] == pytest.approx(expected, abs=1e-4)
    assert f"{float(tokens[-1]['loss']):.3f}" in shown


def test_a_title_breaks_between_words_and_a_text_with_no_spaces_keeps_its_start(tmp_path, monkeypatch):
    titles = []
    monkeypatch.setattr("matplotlib.axes.Axes.set_title", lambda _, title, **__: titles.append(title))
    texts = ["internationalisation notwithstanding", "0123456789" * 20]
    head_maps(tmp_path / "maps.png", "", dict.fromkeys(texts, torch.ones(1, 2, 2)), {})
    assert titles[0] == "internationalisation\nnotwithstanding"
    start = titles[1].replace("\n", "").removesuffix("…")
    assert texts[1].startswith(start) and 40 < len(start) < 80 and titles[1].endswith("…")


@pytest.mark.slow
def test_a_text_shows_its_attention(run):
    evaluate(run, text=["a dog", "dog a"])
    assert {path.stem for path in run.glob("eval/*.pdf")} == {"text-attention-layer1", "text-attention-layer2"}
