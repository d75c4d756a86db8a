"""The real wandb client, offline."""

import json
import os
import pty
import struct

import pytest
import yaml
from scripts import ROOT, flags, free_port, load, metrics, run, train, train_process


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


def test_a_run_logs_settings_metrics_and_a_sample_and_keeps_its_id(tmp_path, text):
    out = tmp_path / "run"
    assert "wandb: offline (WANDB_MODE)" in train(out, text, wandb="auto", stop_at=10)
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
    assert config["posenc"] == "rope" and config["n_embd"] == 16
    assert [(line["iter"], line["train_loss"]) for line in early + late if "train_loss" in line] == metrics(
        out, "train_loss"
    )
    assert {"summary/loss_16x", "summary/shuffle_cost", "val_bpb"} <= {key for line in late for key in line}
    assert "text" in json.loads(next(out.glob("**/sample*.table.json")).read_text())["columns"]


def test_a_wandb_failure_does_not_stop_training(tmp_path, text):
    done = train(tmp_path, text, wandb="offline", wandb_project="no/slashes")
    assert "wandb failed" in done and len(metrics(tmp_path, "train_loss")) == 20


@pytest.mark.slow
def test_a_logged_in_user_goes_online_and_falls_back_when_the_server_is_down(tmp_path, text):
    env = {"WANDB_MODE": None, "WANDB_API_KEY": "a" * 40, "WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}"}
    done = train_process(tmp_path / "run", text, wandb="auto", env=env | {"HOME": str(tmp_path)})
    assert "wandb: offline (going online failed" in done.err and offline_runs(tmp_path)[-1][2]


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
