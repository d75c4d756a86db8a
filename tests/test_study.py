"""ablate.py: the grid, the statistics and the report."""

import csv
import json
import shutil
import signal
from html.parser import HTMLParser

import pytest
from scipy import stats
from scripts import ROOT, TINY, finish, flags, printed, run, snapshot, start, wait_for
from test_tracking import offline_runs

from ablate import ablate
from data.errors import UserError
from lab.study.document import plain
from lab.study.grid import read_study
from lab.study.plan import plan_study

NASTY = "=<b>$x$|*`"


def small(out, text, **more):
    return TINY | {"out_dir": out, "data": text, "samples": 2, "extend": "plain", "probes": "length"} | more


def jobs_of(*configs, **settings):
    return list(plan_study(read_study(configs, settings)).jobs.values())


def results(out):
    return list(csv.DictReader((out / "results.csv").read_text().splitlines()))


@pytest.fixture(scope="module")
def study(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("study")
    arms = {"rope": {"posenc": "rope"}, NASTY: {"posenc": "rope"}, "learned": {"posenc": "learned"}}
    (folder / "mine.py").write_text(f"arms = {arms}\nseed = [0, 1]\nquestion = {NASTY!r}")
    settings = small(folder / "out", text, probes="order,recall,inspect", wandb="offline")
    return folder / "out", settings, run("ablate", folder / "mine.py", *flags(**settings))


def test_the_report_and_its_statistics(study):
    out, _, done = study
    assert "4 of 4 runs to do" in done.err and "roughly" in done.err
    loss = {
        arm: [
            float(r["value"])
            for r in results(out)
            if (r["arm"], r["probe"], r["variant"], r["x"]) == (arm, "length", "plain", "32")
        ]
        for arm in ("rope", "learned")
    }
    low, high = stats.ttest_rel(loss["learned"], loss["rope"]).confidence_interval()
    assert f"[{low:+.3f}, {high:+.3f}]" in done.out
    [twin] = [line for line in done.out.splitlines() if line.startswith(NASTY) and "[" in line]
    assert "+0.000 [+0.000, +0.000]" in twin and "no clear difference" in twin
    assert "No arm can recall" in done.out and "learned has only 32 positions" in (out / "report.md").read_text()


def test_names_stay_text_and_the_page_needs_no_other_file(study):
    out, tags, texts = study[0], [], []
    page = HTMLParser()
    page.handle_starttag, page.handle_data = lambda *tag: tags.append(tag), texts.append
    page.feed((out / "report.html").read_text())
    assert NASTY in texts and "b" not in dict(tags)
    links = [value for _, attributes in tags for key, value in attributes if key in ("src", "href")]
    assert len(links) > 8 and all(link.startswith("data:image/png") for link in links)
    assert {row["arm"] for row in results(out)} == {"rope", "learned", f"'{NASTY}"}

    from markdown_it import MarkdownIt

    render = MarkdownIt().enable("table").render
    shown = render((out / "report.md").read_text())
    assert "<td>=&lt;b&gt;$x$|*`</td>" in shown and "<b>" not in shown
    assert all((out / part.split('"')[0]).exists() for part in shown.split('<img src="')[1:])
    for text in ("1. a", "- a", "# a", "_a_ b_c", "[a](b)", "a\\"):
        assert render(plain(text)) == f"<p>{text}</p>\n"


def test_wandb_gets_one_group_with_a_summary(study):
    runs = offline_runs(study[0])
    assert {header.run_group for header, _, _ in runs} == {"out"}
    logged = {
        header.display_name: {key.split(".")[0] for line in history for key in line} for header, _, history in runs
    }
    assert {"rope seed=0", "rope seed=1", "learned seed=0", "learned seed=1"} < logged.keys()
    assert {"results", "length"} <= logged["summary"]


def test_only_new_runs_are_added_and_stale_ones_are_flagged(study, tmp_path):
    out = shutil.copytree(study[0], tmp_path / "out", symlinks=True)
    config, settings = study[0].parent / "mine.py", study[1] | {"out_dir": out, "wandb": "disabled"}
    jobs = jobs_of(config, **settings, seed=[2, 0, 1])
    assert [job.run.seed for job in jobs if not job.finished] == [2, 2] and len(jobs) == 6
    path = next(out.glob("runs/learned-seed=1-*/config.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"code_hash": "older"}))
    with pytest.raises(UserError, match="learned-seed=1.*made before model.py, posenc.py or a plugin changed"):
        ablate(config, **settings)
    before = snapshot(out / "runs")
    kept = printed(ablate, config, **settings, stale="keep")
    assert "learned (stale)" in kept and snapshot(out / "runs") == before


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--posenc=rope,alibbi", "arm alibbi: unknown encoding"),
        ("--n_head=2,3", "n_head=3"),
        ("--baseline=t6", "no arm"),
        ("--extend=yarm", "yarn"),
        ("--lengths=99999", "too long"),
        ("--shard=2/2", "from 0 to n - 1"),
        ("--stop_at=3", "stop_at"),
        ("--learning_rate=0.1,x", "learning_rate"),
    ],
)
def test_the_whole_grid_is_checked_first(tmp_path, text, flag, words):
    with pytest.raises(UserError, match=words):
        key, value = flag.removeprefix("--").split("=")
        ablate(**small(tmp_path / "out", text) | {key: value})
    assert not (tmp_path / "out").exists()


def test_grids():
    default = read_study([], {})
    assert len(default.arms) == 6 and len(default.runs) == 18 and default.folder.name == "study"
    mine = read_study([], {"posenc": "rope,rope:base=500", "n_layer": [1, 2], "learning_rate": "0.01,0.02", "seed": 0})
    assert mine.arms == ["rope n_layer=1", "rope n_layer=2", "rope:base=500 n_layer=1", "rope:base=500 n_layer=2"]
    assert mine.tunes and mine.folder == default.folder and len({run.folder for run in mine.runs}) == 8
    presets = [path.stem for path in (ROOT / "config/studies").glob("study*.py")]
    assert len(presets) > 5 and all(read_study([name], {}).runs for name in presets)


@pytest.mark.slow
def test_killed_and_sharded_studies_equal_an_uninterrupted_one(tmp_path, text):
    def command(name):
        return flags(**small(tmp_path / name, text, posenc="rope,t5", seed="0,1", max_iters=120, checkpoint_interval=5))

    run("ablate", *command("whole"))
    # The killed study's worker lives on, and finishes the first job.
    for number, pattern, status in ((signal.SIGKILL, "*/ckpt.pt", -9), (signal.SIGTERM, "t5*/eval/study-*.json", 130)):
        process = start("ablate", *command("killed"), "--jobs=1")
        try:
            wait_for(lambda pattern=pattern: list(tmp_path.glob(f"killed/runs/{pattern}")), process)
        finally:
            process.send_signal(number)
        finish(process, status)
    assert "2 of 4 runs to do" in run("ablate", *command("killed")).err
    for shard in [start("ablate", *command("shards"), f"--shard={i}/2") for i in range(2)]:
        assert "2 of 4 runs to do" in finish(shard).err
    assert not (tmp_path / "shards/results.csv").exists()
    assert "0 of 4 runs to do" in run("ablate", *command("shards")).err
    assert results(tmp_path / "killed") == results(tmp_path / "shards") == results(tmp_path / "whole") != []

    path = next(tmp_path.glob("shards/runs/t5-seed=1-*/config.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"code_hash": "older"}))
    assert "1 of 4 runs to do" in run("ablate", *command("shards"), "--stale=redo").err
    assert results(tmp_path / "shards") == results(tmp_path / "whole")


@pytest.mark.slow
def test_rates_are_chosen_on_other_text_and_bad_runs_are_shown(tmp_path, text):
    settings = small(tmp_path, text, posenc="rope,alibi", seed=0, learning_rate="0.0001,0.02,1e12")
    blocked = next(r.folder for r in read_study([], settings).runs if r.arm == "alibi" and r.learning_rate == 0.02)
    (blocked / "metrics.jsonl.tmp").mkdir(parents=True)  # this run cannot write its metrics
    done = run("ablate", *flags(**settings), status=1)
    assert "rope, seed 0, learning rate 1000000000000.0: diverged" in done.out
    assert "alibi, seed 0, learning rate 0.02: failed" in done.out
    assert "alibi: its best learning rate, 0.0001, is at the edge" in done.out and "rope: its best" not in done.out
    assert "one seed, no interval" in done.out
    rows = [row for row in results(tmp_path) if row["arm"] == "rope" and row["probe"] in ("length", "tuning")]
    assert len({row["targets"] for row in rows}) == 2 == len({(row["probe"], row["targets"]) for row in rows})
    (blocked / "metrics.jsonl.tmp").rmdir()
    again = printed(ablate, **settings)
    assert "1 of 6 runs to do" in again and "at the edge" not in again


@pytest.mark.slow
def test_each_objective_has_its_baseline_at_the_users_own_length(tmp_path, text):
    shown = printed(ablate, **small(tmp_path, text, lengths=100, posenc="rope,none", objective="causal,mlm", seed=0))
    assert "not comparable" not in shown
    assert all(f"Loss at 100, against rope objective={name}: " in shown for name in ("causal", "mlm"))


def test_arms_of_other_sizes_and_tokenizers_score_the_same_text(tmp_path, text):
    jobs = jobs_of(**small(tmp_path, text, lengths=64, block_size="16,32"))
    assert len({job.probing for job in jobs}) == 1 and jobs[0].probing.reach == 512
    assert {run.settings.eval_tokens for run in read_study([], {"tokenizer": "bpe,char"}).runs} == {2**23}
