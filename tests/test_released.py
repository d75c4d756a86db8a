"""What was released keeps working. The fixture was written by commit 0372ca7 itself, and is never made again."""

import inspect
import json
import pkgutil
from importlib import import_module

import pytest
import torch
from models import randomised, tokens
from scripts import ROOT
from test_settings import parse

import posenc
from lab.cli import Parser
from lab.configs import read_config
from lab.settings import Settings
from lab.study.grid import StudyOptions, read_study

RELEASED = json.loads((ROOT / "tests/fixtures/interfaces-0372ca7.json").read_text())


def test_every_class_and_function_takes_its_released_arguments():
    for name, released in RELEASED["signatures"].items():
        found = pkgutil.resolve_name(name)
        if released is not None:
            parameters = list(inspect.signature(found).parameters.values())
            assert [parameter.name for parameter in parameters[: len(released)]] == released, name
            assert all(added.default is not added.empty for added in parameters[len(released) :]), name


@pytest.mark.parametrize("script", RELEASED["flags"])
def test_every_flag_is_still_there(script, capsys):
    with pytest.raises(SystemExit):
        import_module(script).main(["--help"])
    assert set(RELEASED["flags"][script]) <= set(capsys.readouterr().out.split())


def test_every_preset_is_found_by_its_old_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert all(read_config(name) == read_config(f"config/{name}.py") != {} for name in RELEASED["presets"])


def test_every_setting_keeps_its_default():
    assert Settings().stored().items() >= RELEASED["defaults"].items()


@pytest.mark.parametrize(("command", "folder"), RELEASED["run_folders"].items())
def test_run_folders_keep_their_names(command, folder):
    assert parse(command.split()).out_dir.replace("\\", "/") == folder


@pytest.mark.parametrize(("command", "last_run"), RELEASED["last_runs_of_studies"].items())
def test_studies_keep_their_arms_and_folders(command, last_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first_run = (tmp_path / last_run[1]).with_name("first")  # as the release left it: with none of the later settings
    first_run.mkdir(parents=True)
    (first_run / "config.json").write_text(json.dumps(RELEASED["defaults"] | {"code_hash": ""}))
    parser = Parser("ablate", None, Settings, StudyOptions)
    parser.add_configs()
    flags = parser.read(command.split())
    run = read_study(flags.pop("configs"), flags).runs[-1]
    assert [run.arm, run.folder.as_posix()] == last_run


def test_an_encoding_written_against_the_release_trains_in_any_precision(monkeypatch):
    class Mine(posenc.Encoding):
        name = "mine"
        file: str = ""

        def setup(self):
            self.parts = torch.nn.Parameter(torch.eye(self.shape.head_dim))

        def rotate(self, q, k, pos, layer):
            return q @ self.parts, k @ self.parts

    monkeypatch.setitem(posenc.ENCODINGS, "mine", Mine)
    model, idx = randomised("mine:file=tables/a+b.pt"), tokens(1, 9)
    exact = model(idx)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.posenc.file == "tables/a+b.pt" and (model(idx) - exact).norm() < 0.05 * exact.norm()


def test_a_program_that_sets_the_old_kernel_switches_gets_the_same_logits():
    model, idx = randomised("alibi"), tokens(1, 9)
    expected = model(idx)
    model.flex, model.pad_vocab_to = True, 64
    assert torch.equal(model(idx), expected)
