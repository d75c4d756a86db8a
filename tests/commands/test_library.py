"""The scripts as functions, and plugins."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import matplotlib
import psutil
import pytest
import torch
from models import randomised, tokens
from scripts import ROOT, TINY, example, finish, load, printed, torchrun, train_process

import posenc
from ablate import ablate
from data.errors import UserError
from eval import evaluate
from lab.checkpoint import load_model
from sample import sample
from train import train

QUICK = {"probes": ["length"], "extend": ["plain"], "samples": 2}


@pytest.fixture
def plugin(tmp_path):
    path = tmp_path / "my_enc.py"
    path.write_text(example("add-an-encoding.md"))
    return path


def test_in_a_clone_the_prefix_is_optional():
    import nanopos.lab.checkpoint
    import nanopos.posenc
    from nanopos.train import train as prefixed

    assert nanopos.posenc is posenc and prefixed is train and nanopos.lab.checkpoint.load_model is load_model
    with pytest.raises(ImportError):
        from nanopos import json  # noqa: F401


def surroundings():
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "threads": (threading.enumerate(), torch.get_num_threads()),
        "hooks": (sys.exit, sys.excepthook),
        "processes": psutil.Process().children(),
        "folder": os.getcwd(),
        "environment": {key: value for key, value in os.environ.items() if not key.startswith("TORCHINDUCTOR")},
        "random": torch.get_rng_state().tolist(),
        "encodings": dict(posenc.ENCODINGS),
        "style": {key: matplotlib.rcParams[key] for key in ("font.size", "text.parse_math")},
    }


@pytest.mark.slow
def test_two_calls_in_a_row_agree_and_leave_nothing_behind(tmp_path, text, plugin):
    before, results = surroundings(), []
    settings = TINY | {"data": text, "posenc": "power", "plugin": plugin, "wandb": "offline", "dropout": 0.1}
    for name in "ab":
        run = train(**settings, out_dir=tmp_path / name)
        assert run == tmp_path / name
        results.append((evaluate(run, **QUICK, plugin=plugin), sample(run, max_new_tokens=9, plugin=plugin)))
    study = ablate(**settings | QUICK, seed=0, out_dir=tmp_path / "study")
    assert results[0] == results[1] and (study / "report.html").exists()
    assert surroundings() == before


@pytest.mark.parametrize("function", [train, evaluate, sample, ablate])
def test_the_functions_raise(function):
    with pytest.raises(UserError, match="unknown setting devise. Did you mean device"):
        function(devise="cpu")


def test_training_works_outside_the_main_thread(tmp_path, text):
    thread = threading.Thread(target=train, kwargs=TINY | {"data": text, "out_dir": tmp_path})
    thread.start()
    thread.join()
    assert load(tmp_path)["iter"] == 20


def test_a_checkpoint_names_its_plugin_and_never_imports_it(tmp_path, text, plugin):
    settings = TINY | {"data": text, "posenc": "power:exponent=0.7", "out_dir": tmp_path / "run"}
    run = train(**settings, plugin=plugin, stop_at=5)
    source = plugin.read_text()
    plugin.write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    for call in (load_model, evaluate, sample, lambda run: train(**settings)):
        with pytest.raises(UserError, match="needs the encoding 'power'.*--plugin=.*my_enc.py"):
            call(run)
    assert not (tmp_path / "imported").exists()

    plugin.write_text(source.replace("return -", "return -2 * "))
    assert load_model(run, plugin=plugin, stale="keep")[0].posenc.exponent == 0.7
    assert "the model changed after" in printed(train, **settings, plugin=plugin, stale="keep")
    assert json.loads((run / "config.json").read_text())["origin"]["the model"] == "several"


def test_a_bad_plugin_is_named(tmp_path, trained):
    with pytest.raises(UserError, match="no plugin file"):
        sample(trained, plugin=tmp_path / "a.py")
    (tmp_path / "a.py").write_text("x = 1\nprint(y)")
    with pytest.raises(UserError, match="a.py, line 2: NameError"):
        sample(trained, plugin=tmp_path / "a.py")


def test_a_study_refuses_an_encoding_that_its_workers_would_lack(tmp_path, text, monkeypatch):
    monkeypatch.setitem(posenc.ENCODINGS, "local", type("Local", (posenc.Alibi,), {"__module__": "__main__"}))
    with pytest.raises(UserError, match="local is registered in this process alone.*plugin"):
        ablate(**TINY, data=text, posenc="local", out_dir=tmp_path)


@pytest.mark.slow
def test_a_plugin_reaches_torchruns_ranks(tmp_path, text, plugin):
    train_process(tmp_path / "run", text, launcher=torchrun(2), posenc="power", plugin=plugin)
    assert load(tmp_path / "run")["iter"] == 20


@pytest.mark.slow
def test_the_contract_catches_a_plugin_that_looks_ahead(plugin):
    def contract():
        command = [sys.executable, "-c", "from lab.command import main; main()", "contract", f"--plugin={plugin}"]
        return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    assert "passed" in finish(contract()).out
    plugin.write_text(plugin.read_text() + "\n    def embed(self, x, pos):\n        return x + x.roll(-1, 1)\n")
    assert "test_a_token_changes_no_earlier_logit[power]" in finish(contract(), 1).out


def registering(path, *classes):
    """A plugin that registers each (name, class name) as a kind of ALiBi."""
    path.parent.mkdir(exist_ok=True)
    lines = [f"@posenc.register({name!r})\nclass {cls}(posenc.Alibi): pass" for name, cls in classes]
    path.write_text("\n".join(["from nanopos import posenc", *lines]))
    return path


def test_an_encoding_that_replaces_another_gets_a_notice_that_names_both(tmp_path, trained):
    first, second = (registering(tmp_path / folder / "enc.py", ("mine", "Mine")) for folder in "ab")
    assert f"mine is Mine from {second}, in place of Mine from {first}" in printed(load_model, trained, [first, second])
    shadow = registering(tmp_path / "shadow.py", ("t5", "Mine"))
    assert f"t5 is Mine from {shadow}, in place of the built-in T5" in printed(load_model, trained, shadow)
    twice = registering(tmp_path / "twice.py", ("mine", "One"), ("mine", "Two"))
    assert f"mine is Two from {twice}, in place of One from {twice}" in printed(load_model, trained, twice)
    assert printed(load_model, trained, [first, first]) == ""


def test_a_model_pickles_after_its_plugin_is_read_again(tmp_path, text, plugin):
    run = train(**TINY | {"max_iters": 3}, data=text, posenc="power", plugin=plugin, out_dir=tmp_path / "run")
    models = [load_model(run, plugin)[0] for _ in range(2)]
    plugin.write_text(plugin.read_text().replace("return -", "return -2 * "))
    models.append(load_model(run, plugin, stale="keep")[0])
    first, second, edited = (pickle.loads(pickle.dumps(m)).posenc.distance_bias(torch.arange(5), 0) for m in models)
    assert torch.equal(first, second) and torch.equal(edited, 2 * first) and first.any()


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def torch_state():
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    return torch.get_default_dtype(), torch.get_default_device(), modes, depth


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "choice",
    [
        lambda: default_dtype(torch.float64),
        lambda: default_dtype(torch.bfloat16),
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
        torch.no_grad,
        torch.inference_mode,
    ],
    ids=["float64", "bfloat16", "meta", "autocast", "no_grad", "inference_mode"],
)
def test_the_callers_choices_in_torch_play_no_part_and_come_back(tmp_path, text, choice, dtype):
    def results(out):
        settings = TINY | {"data": text, "max_iters": 4, "dtype": dtype, "posenc": "xpos+alibi"}
        run = train(**settings, out_dir=out)
        model, _ = load_model(run)
        weights = [tensor.tolist() for tensor in (*model.parameters(), *model.buffers())]
        rows = evaluate(run, **QUICK, lengths=32, no_figures=True)
        ablate(**settings, seed=0, dry_run=True, out_dir=out / "study")
        return weights, load(run)["origin"], rows, sample(run, max_new_tokens=9, model=model)

    expected = results(tmp_path / "plain")
    with choice():
        before = torch_state()
        assert results(tmp_path / "chosen") == expected
        with pytest.raises(UserError):
            sample(tmp_path / "missing")
        assert torch_state() == before


def test_targets_in_the_place_of_position_ids_get_a_warning():
    window = tokens(2, 13)
    x, y = window[:, :-1], window[:, 1:]
    for model in (randomised(), randomised().train()):
        with pytest.warns(UserWarning, match="second argument is position ids"):
            logits, loss = model(x, y)


@pytest.mark.filterwarnings("error")
def test_real_position_ids_get_no_warning_and_a_device_in_training_is_never_read():
    model, x, steps = randomised(), tokens(2, 12), torch.arange(12)
    rows = [steps, 7 * steps + 3, steps % 3, (steps - 5).clamp(min=0), steps.flip(0), 5 * steps % 12, 0 * steps]
    for row in rows:
        model(x, row)
        model(x, row.expand(2, -1))
        model(x, torch.stack((row, steps + 100)))
    model.train().check_positions(x.to("meta"), x.to("meta"), None, 12)  # a meta tensor has no values to read


@pytest.mark.slow
def test_position_ids_by_row_compile_as_one_graph():
    model, x, pos = randomised(), tokens(2, 12), tokens(2, 12, seed=1).cumsum(1)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x, pos), model(x, pos))
