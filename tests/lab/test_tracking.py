"""The real wandb client, offline."""

import json
import os
import pty
import select
import shutil
import socket
import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest
import yaml
from scripts import ROOT, TINY, flags, free_port, load, metrics, run, train, train_process

from lab.tracking import choose_mode


def records(path):
    """A .wandb file: a 7-byte header, then LevelDB's log format of 32 kB blocks that hold protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(raw):
        if (room := -at % 32768) in range(1, 7):
            at += room
            continue
        _, size, kind = struct.unpack_from("<IHB", raw, at)
        pending, at = pending + raw[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def offline_runs(folder):
    """For each: its run record, its config and its history."""
    found = []
    for path in sorted(folder.glob("**/offline-run-*/*.wandb")):
        parsed = list(records(path))
        [header] = [record.run for record in parsed if record.HasField("run")][:1]
        history = [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            for record in parsed
            if record.HasField("history")
        ]
        found.append((header, {item.key: json.loads(item.value_json) for item in header.config.update}, history))
    return found


def summary(folder):
    """The values that were put into the summary of the folder's run."""
    parsed = [record for path in sorted(folder.glob("**/offline-run-*/*.wandb")) for record in records(path)]
    return {item.key: json.loads(item.value_json) for record in parsed for item in record.summary.update}


def curves(folder):
    """The points of each metric that has an x axis of its own, by the keys of y and x."""
    parsed = [record for path in sorted(folder.glob("**/offline-run-*/*.wandb")) for record in records(path)]
    axes = {(record.metric.name, record.metric.step_metric) for record in parsed if record.metric.step_metric}
    history = [line for _, _, lines in offline_runs(folder) for line in lines]
    return {(y, x): [(line[x], line[y]) for line in history if y in line] for y, x in axes if x != "iter"}


def test_an_offline_run_holds_the_settings_and_every_loss(tmp_path, text):
    hooks = sys.exit, sys.excepthook
    train(tmp_path, text, wandb="offline", max_iters=3)
    assert (sys.exit, sys.excepthook) == hooks
    [(header, config, history)] = offline_runs(tmp_path)
    assert header.run_id == load(tmp_path)["wandb_id"] and config["posenc"] == "rope"
    losses = [(line["iter"], line["train_loss"]) for line in history if "train_loss" in line]
    assert losses == metrics(tmp_path, "train_loss")


@pytest.mark.slow
def test_a_run_logs_settings_metrics_and_a_sample_and_keeps_its_id(tmp_path, text):
    out = tmp_path / "run"
    assert "wandb: offline (by wandb's own settings)" in train(out, text, wandb="auto", stop_at=10)
    # Not logged in, and on a terminal, where wandb would prompt for ever.
    anonymous = {"WANDB_MODE": None, "HOME": str(tmp_path), "NETRC": str(tmp_path / "absent")}
    anonymous["WANDB_BASE_URL"] = f"http://127.0.0.1:{free_port()}"
    ends = pty.openpty()
    done = run("train", *flags(out_dir=out, data=text, wandb="auto", summary=True), env=anonymous, stdin=ends[1])
    for end in ends:
        os.close(end)
    assert "wandb: offline (not logged in" in done.err
    (first, config, early), (second, _, late) = offline_runs(out)
    assert first.run_id == second.run_id == load(out)["wandb_id"] and first.project == "nanopos"
    assert second.resume  # so that `wandb sync` goes on counting the steps
    assert config["posenc"] == "rope" and config["n_embd"] == 16
    assert [(line["iter"], line["train_loss"]) for line in early + late if "train_loss" in line] == metrics(
        out, "train_loss"
    )
    assert {"summary/loss_16x", "summary/shuffle_cost", "val_bpb"} <= {key for line in late for key in line}
    assert {"loss_1x", "perplexity_1x", "loss_16x", "shuffle_cost"} <= summary(out).keys()
    assert "text" in json.loads(next(out.glob("**/sample*.table.json")).read_text())["columns"]


@pytest.mark.slow
@pytest.mark.parametrize(("command", "mode"), [("disabled", "disabled"), ("offline", "offline"), (None, "offline")])
def test_a_logged_in_users_choice_keeps_everything_on_the_machine(tmp_path, text, command, mode):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        env = {"WANDB_MODE": None, "WANDB_API_KEY": "a" * 40, "HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
        env["WANDB_BASE_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
        if command:
            own = {key: value for key, value in (os.environ | env).items() if value}
            subprocess.run([sys.executable, "-m", "wandb", command], cwd=tmp_path, env=own, check=True)
        else:  # for all of the user's projects
            (tmp_path / "settings").write_text("[default]\nmode = offline\n")
            env["WANDB_CONFIG_DIR"] = str(tmp_path)
        done = run("train", *flags(out_dir="run", data=text, wandb="auto", max_iters=2), cwd=tmp_path, env=env)
        assert f"wandb: {mode} (by wandb's own settings)" in done.err
        assert select.select([listener], [], [], 0)[0] == []
    assert len(offline_runs(tmp_path)) == (mode == "offline")


def test_a_sweep_gets_the_metric_of_a_point_that_is_already_finished(tmp_path, text, trained, monkeypatch):
    out = shutil.copytree(trained, tmp_path / "run")
    monkeypatch.setenv("WANDB_RUN_ID", "point")
    assert "already finished" in train(out, text, dropout=0.1, wandb="auto")
    [(header, _, history)] = offline_runs(out)
    assert header.run_id == "point" and history[-1]["val_loss"] == metrics(out, "val_loss")[-1][1]


def test_a_wandb_failure_does_not_stop_training(tmp_path, text):
    done = train(tmp_path, text, wandb="offline", wandb_project="no/slashes")
    assert "wandb failed" in done and len(metrics(tmp_path, "train_loss")) == 20


@pytest.mark.slow
def test_a_logged_in_user_goes_online_and_falls_back_when_the_server_is_down(tmp_path, text):
    env = {"WANDB_MODE": None, "WANDB_API_KEY": "a" * 40, "WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}"}
    done = train_process(tmp_path / "run", text, wandb="auto", env=env | {"HOME": str(tmp_path)})
    assert "wandb: offline (going online failed" in done.err and offline_runs(tmp_path)[-1][2]


@pytest.mark.slow
def test_the_sweep_file_makes_a_command_that_trains(tmp_path, text):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args

    sweep = yaml.safe_load((ROOT / "config/sweep.yaml").read_text())
    point = {key: {"value": axis["values"][-1]} for key, axis in sweep["parameters"].items()}
    assert create_sweep_command(sweep["command"])[-2:] == ["${program}", "${args}"]
    arguments = create_sweep_command_args({"args": point})["args"]
    env = {"WANDB_RUN_ID": "chosen", "WANDB_PROJECT": "swept"}  # as the agent sets them
    run(sweep["program"].removesuffix(".py"), *arguments, *flags(data=text, wandb="auto"), cwd=tmp_path, env=env)
    [(header, config, history)] = offline_runs(tmp_path)
    assert (header.run_id, header.project) == ("chosen", "swept")
    assert all(config[key] == chosen["value"] for key, chosen in point.items())
    assert sweep["metric"]["name"] in history[-1]


def test_a_last_upload_that_is_cut_off_says_how_to_send_it(tmp_path, text, monkeypatch):
    import wandb

    def timed_out(run, finish=wandb.Run._on_finish):
        finish(run)
        run._finish_timed_out = True  # as wandb's service reports it

    monkeypatch.setattr(wandb.Run, "_on_finish", timed_out)
    shown = train(tmp_path, text, wandb="offline", max_iters=1)
    assert f"wandb sync {next(tmp_path.glob('wandb/offline-run-*'))}" in shown


SWEEP = """
import os, sys, wandb
from wandb.sdk.lib.config_util import save_config_file_from_dict
from train import train

def function():
    wandb.init()
    train(**wandb.config, **{flags})
    wandb.log({{"mine": 1}})

if {is_agent}:  # as wandb.agent prepares for the function
    save_config_file_from_dict("./point.yaml", {{"posenc": {{"value": "alibi"}}}})
    os.environ.update(WANDB_RUN_ID="point", WANDB_SWEEP_PARAM_PATH="point.yaml", WANDB_SWEEP_ID="sweep")
function()
wandb.finish()
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_agent", [True, False])
def test_a_sweeps_function_gets_the_metrics_in_its_own_run_and_any_other_run_is_left_alone(tmp_path, text, is_agent):
    settings = TINY | {"data": str(text), "out_dir": "run", "wandb": "auto", "summary": True}
    script = SWEEP.format(flags=settings, is_agent=is_agent)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    [(header, _, history)] = offline_runs(tmp_path / "wandb")
    losses = [(line["iter"], line["train_loss"]) for line in history if "train_loss" in line]
    assert history[-1]["mine"] == 1
    if is_agent:
        assert (header.run_id, losses) == ("point", metrics(tmp_path / "run", "train_loss"))
        assert load(tmp_path / "run")["settings"]["posenc"] == "alibi" and not offline_runs(tmp_path / "run")
        assert [x for x, _ in curves(tmp_path)["length/loss", "length/context"]] == [32, 64, 128, 512]
        [file] = tmp_path.glob("wandb/offline-*/*.wandb")
        assert "n_embd" in {item.key for record in records(file) for item in record.config.update}
    else:
        assert len(history) == 1 and len(offline_runs(tmp_path / "run")) == 1


@pytest.mark.slow
def test_the_name_in_the_environment_counts(tmp_path, text):
    train_process(tmp_path, text, wandb="offline", max_iters=1, env={"WANDB_NAME": "chosen-name"})
    assert offline_runs(tmp_path)[0][0].display_name == "chosen-name"


@pytest.mark.slow
def test_a_caller_who_has_an_online_run_open_is_not_sent_offline(monkeypatch):
    import wandb

    monkeypatch.setattr(wandb, "setup", lambda _: SimpleNamespace(settings=SimpleNamespace(mode="online")))
    monkeypatch.setattr(wandb, "run", SimpleNamespace(offline=False))
    assert wandb.login() is False and choose_mode("auto")[0] == "online"
