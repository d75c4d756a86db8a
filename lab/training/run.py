"""`Run` keeps the books for train.py, from opening the folder to the last checkpoint. Only rank 0 writes there."""

import json
import os
import secrets
import shutil
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data.errors import UserError
from data.files import write_json
from lab import checkpoint
from lab.checkpoint import Checkpoint
from lab.cli import Interrupted, command, progress_bar
from lab.device import choose_compile, choose_dtype, dtype_name, out_of_memory, peak_flops, synchronize, using_device
from lab.folders import owning
from lab.plugins import plugged_in, plugin_flags
from lab.provenance import CODE, continued, outputs, versions
from lab.tracking import Tracker, requested_id
from lab.training.experiment import Experiment, advice, plan
from lab.training.folder import (
    REPLACED,
    WAY_OUT,
    check_text,
    find_checkpoint,
    read_metrics,
    read_record,
    restore_if_failed,
    rewind_metrics,
    set_aside,
)
from lab.training.processes import World
from lab.training.scaffold import wire_for_copying
from lab.transfer import take_weights
from lab.weights import random_constants, store_buffers
from model import GPT
from settings import SOURCES, Settings

MEMORY_ADVICE = "Lower batch_size, and raise gradient_accumulation_steps to match; or lower block_size or n_embd."
LEAST_SCALE = 1e-4  # float16 halves the loss's scale at each skipped update. Down here, overflow is not the cause.
PER_NODE = (*SOURCES, "device", "out_dir")  # the settings in which torchrun's nodes may differ


@dataclass
class Run:
    experiment: Experiment
    world: World
    device: torch.device
    dtype: torch.dtype
    saved: Checkpoint | None  # this is the checkpoint to resume from
    source: Checkpoint | None  # this is the checkpoint that init_from names
    tracker: Tracker
    stale_reason: str  # this says why its results are marked, under --stale=keep
    record: dict[str, Any] = field(default_factory=dict)  # config.json and every checkpoint hold these facts
    step: int = 0  # this many updates are done
    seconds: float = 0.0  # they have taken this long
    clock_started: float = 0.0
    last_speed: tuple[int, float] = (0, 0.0)  # the step and the seconds when it was last measured

    @property
    def settings(self) -> Settings:
        return self.experiment.settings

    @property
    def folder(self) -> Path:
        return Path(self.settings.out_dir)

    def load_weights(self, model: GPT) -> None:
        store_buffers(model, self.saved["model"] if self.saved else random_constants(model))
        if self.saved:
            try:
                model.load_state_dict(self.saved["model"])
            except RuntimeError as error:
                raise UserError(f"the weights in {self.folder} do not fit this model.py. {WAY_OUT}\n{error}") from None
        elif self.source:
            fresh = ", ".join(take_weights(model, self.source)) or "none"
            self.world.notice(f"continuing from {self.settings.init_from}. The tensors that start afresh: {fresh}")
        elif self.settings.scaffold:
            wire_for_copying(model, self.settings.seed)

    def should_compile(self, model: GPT) -> bool:
        """Decide whether to compile, and say how the run computes."""
        settings = self.settings
        flops = settings.max_iters * settings.step_tokens * model.flops_per_token()
        if settings.compile == "auto" and any(part.slow_to_compile for part in model.posenc.simple_parts):
            compiles, why_not = False, f"compiling {model.posenc.name} would outlast its gain"
        else:
            compiles, why_not = choose_compile(settings.compile, self.device, flops, settings.max_iters)
        flex_works = compiles and self.device.type == "cuda" and model.config.shape.head_dim >= 16
        if settings.flex and (settings.dropout or not flex_works):
            raise UserError("flex=true needs device=cuda, compile=true, dropout=0 and n_embd / n_head of 16 or more.")
        mode = "compiled" if compiles else f"eager ({why_not})"
        self.world.notice(f"{self.world.size} x {self.device.type}, {dtype_name(self.dtype)}, {mode}")
        return compiles

    def begin(self, model: GPT) -> Tracker:
        """Make the folder ready, and start wandb."""
        settings = self.settings
        parameters = sum(p.numel() for p in model.parameters())
        work = f"{settings.max_iters:,} updates of {settings.step_tokens:,} tokens"
        self.world.notice(f"{self.folder}: {settings.posenc}, {parameters:,} parameters, {work}")
        if self.step:
            self.world.notice(f"resuming after update {self.step}")
        self.record = self.world.from_main(self.prepare_folder)
        if self.world.is_main:
            start_wandb(self.tracker, settings, self.record["wandb_id"], self.saved, parameters=parameters)
        self.saved = self.source = None  # this frees their weights
        return self.tracker

    def prepare_folder(self) -> dict[str, Any]:
        origin = self.experiment.origin()
        hashes = [origin[CODE]]
        if self.saved:
            hashes = [*self.saved["code_hash"].split("+"), *hashes]
            origin = continued(self.saved.get("origin", {}), origin)
        if self.settings.overwrite:
            set_aside(self.folder)
        earlier = self.saved or read_record(self.folder)
        record = {
            **self.experiment.corpus.fingerprints,
            "cut_share": self.experiment.corpus.val.cut_share,
            "code_hash": "+".join(dict.fromkeys(hashes)),
            "origin": origin,
            "stale_reason": self.stale_reason,
            "wandb_id": requested_id() or (earlier["wandb_id"] if earlier else secrets.token_hex(6)),
            "precision": dtype_name(self.dtype),
            "processes": self.world.size,
            "started_in": os.getcwd(),
            "versions": versions(),
        }
        settings = self.settings.stored()
        write_json(self.folder / "config.json", settings | record | {"model_config": asdict(self.experiment.config)})
        rewind_metrics(self.folder, self.step)
        return record | {"settings": settings, "source": self.experiment.source}

    def progress_bar(self) -> Any:
        """Start the clock, and return the progress bar."""
        self.clock_started = time.perf_counter()
        self.last_speed = self.step, self.seconds
        return progress_bar(shown=self.world.is_main, total=self.settings.max_iters, initial=self.step, unit="step")

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Stop the clock for a while, so that `train_seconds` counts the updates alone."""
        synchronize(self.device)
        self.seconds += time.perf_counter() - self.clock_started
        yield
        self.clock_started = time.perf_counter()

    def speed(self, model: GPT) -> dict[str, float]:
        """Return the speed since the last call."""
        step, seconds = self.last_speed
        self.last_speed = self.step, self.seconds
        speed = {"tokens_per_sec": (self.step - step) * self.settings.step_tokens / (self.seconds - seconds)}
        if peak := peak_flops(self.device, self.dtype):
            speed["mfu"] = speed["tokens_per_sec"] * model.flops_per_token() / (peak * self.world.size)
        return speed

    def record_metrics(self, metrics: Mapping[str, float | Tensor]) -> dict[str, float]:
        """Add a line to metrics.jsonl, and return it."""
        values = {name: value.item() if isinstance(value, Tensor) else value for name, value in metrics.items()}
        line = {"iter": self.step, **values, "train_seconds": round(self.seconds, 3)}
        if self.world.is_main:
            with open(self.folder / "metrics.jsonl", "a", encoding="utf-8") as file:
                file.write(json.dumps(line, default=float) + "\n")
        return line

    def warn_of_idle_parameters(self, model: GPT) -> None:
        if idle := [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None]:
            self.world.notice(f"warning: the loss does not depend on these, so they cannot train: {', '.join(idle)}")

    def refuse_divergence(self, is_finite: bool | Tensor) -> None:
        """Stop all processes if any has met a NaN or an infinity, before it can reach a checkpoint."""
        if self.world.any(not is_finite):
            scales = ("embedding_lr_scale", "head_lr_scale", "weight_decay")
            suspects = ["learning_rate", *(key for key in scales if key in self.settings.explicit)]
            raise FloatingPointError(
                f"training diverged: the loss or a gradient was not finite by update {self.step}. "
                f"Any checkpoint is from before that. Try a lower {' or '.join(suspects)}."
            )

    def count_skipped(self, scaler: torch.amp.GradScaler, adamw: torch.optim.Optimizer) -> dict[str, float]:
        """Return the number of updates that float16 has skipped, as a metric. Stop a run that only skips."""
        if not scaler.is_enabled():
            return {}
        taken = max(int(state["step"]) for state in adamw.state.values())
        has_learnt_nothing = self.step == self.settings.max_iters and not taken
        self.refuse_divergence(scaler.get_scale() > LEAST_SCALE and not has_learnt_nothing)
        return {"skipped_updates": self.step - taken}

    @property
    def is_snapshot_due(self) -> bool:
        return self.settings.keep_interval > 0 and self.step % self.settings.keep_interval == 0

    def save(self, model: GPT, **to_resume: Any) -> None:
        def write() -> None:
            progress = {"iter": self.step, "train_seconds": self.seconds}
            state = checkpoint.pack(model, self.experiment.corpus.tokenizer, **progress, **self.record)
            state["outputs"] = outputs(checkpoint.stored_model(state))
            if self.is_snapshot_due:  # it is saved first, since a resume never comes back to this update
                checkpoint.save(state, self.folder / f"ckpt-{self.step}.pt")
            checkpoint.save(state | to_resume, self.folder / "ckpt.pt")
            if self.step == self.settings.max_iters:
                shutil.rmtree(self.folder / REPLACED, ignore_errors=True)

        self.world.from_main(write)

    def announce(self, scores: Mapping[str, float]) -> None:
        """Show the validation scores. The final ones are the command's result, so they go to stdout."""
        words = f"validation {scores['val_loss']:.4f} nats/token, {scores['val_bpb']:.4f} bits/byte"
        if "copy_gain" in scores:
            words += f", copy gain {scores['copy_gain']:z.2f}"
        if self.step < self.settings.max_iters:
            self.world.notice(f"update {self.step}: {words}")
        elif self.world.is_main:
            print(f"{self.folder}: {words}, after {self.seconds:.0f} s of training")

    def pause(self, received_signal: int) -> None:
        """Say how to go on. After a signal to any of the processes, raise as Ctrl-C would."""
        interrupted = self.world.any(received_signal)
        again = "the same command again"
        if self.settings.overwrite:
            again += " without --overwrite"
        if not interrupted:
            again += " without --stop_at"
        self.world.notice(f"{self.folder} is paused after update {self.step}. To go on, run {again}.")
        if interrupted:
            raise Interrupted(received_signal or signal.SIGTERM)


@contextmanager
def open_run(settings: Settings) -> Iterator[Run | None]:
    """Lock the folder, find any checkpoint, and check everything. Yield None if there is nothing to train."""
    with plugged_in(settings.plugin), out_of_memory(MEMORY_ADVICE), ExitStack() as stack:
        device = stack.enter_context(using_device(settings.device))
        world = stack.enter_context(World(device))
        own = {key: getattr(settings, key) for key in PER_NODE}
        if not world.all_equal({key: value for key, value in settings.stored().items() if key not in own}):
            raise UserError("the nodes were given different settings. Give each the same config files and flags.")
        folder = Path(settings.out_dir)
        world.from_main(lambda: stack.enter_context(owning(folder, "train")))
        settled, saved, source, stale_reason = world.from_main(lambda: find_checkpoint(settings))
        if world.any((folder / "ckpt.pt").exists()) and not (saved or settings.overwrite):
            raise UserError(f"another node than that of rank 0 has a checkpoint in {folder}. Copy it to rank 0's.")
        if world.is_main and settings.overwrite:
            stack.callback(restore_if_failed, folder)
        settled = replace(settled, **own)
        tracker = stack.enter_context(Tracker())
        if saved and has_nothing_to_do(settled, saved, world, tracker):
            yield None
            return

        experiment = plan(settled, source)
        dtype = choose_dtype(settled.dtype, device, saved)
        if not world.all_equal(dtype):  # some of the devices lack bfloat16, so none uses it
            dtype = torch.float16 if device.type == "cuda" else torch.float32
        run = Run(experiment, world, device, dtype, saved, source, tracker, stale_reason)
        del saved, source  # the run frees them when it begins
        if world.size > run.settings.step_sequences:
            raise UserError(f"{world.size} processes need as many sequences in an update. Raise batch_size.")
        if not world.all_equal([experiment.corpus.fingerprints, len(experiment.corpus.val)]):
            raise UserError(f"the nodes hold different text under {settled.data}. Give each the same files.")
        if run.saved:
            resume(run, run.saved)
        if world.is_main:
            for message in advice(experiment):
                world.notice(message)
        yield run


def has_nothing_to_do(settings: Settings, saved: Checkpoint, world: World, tracker: Tracker) -> bool:
    """Return True, and print the reason, if the run is already finished or paused."""
    folder, step = settings.out_dir, saved["iter"]
    if step >= settings.max_iters:
        world.notice(f"{folder} is already finished, after {step} updates. To train it again, add --overwrite=true.")
        world.notice(f"Next: {command('eval', folder, *plugin_flags(settings.plugin))}")
        if world.is_main and requested_id():  # a sweep waits for this point's metrics
            start_wandb(tracker, settings, requested_id(), saved)
        return True
    if 0 < settings.stop_at <= step:
        world.notice(f"{folder} is paused after {step} updates. To go on, raise or drop --stop_at.")
        return True
    return False


def resume(run: Run, saved: Checkpoint) -> None:
    check_text(saved, run.settings, run.experiment.corpus)
    run.experiment.config = checkpoint.stored_config(saved)  # it has the encoding's options as they were
    run.step = saved["iter"]
    run.seconds = saved["train_seconds"]


def start_wandb(tracker: Tracker, settings: Settings, run_id: str, saved: Checkpoint | None, **facts: int) -> None:
    """Start the wandb run. If it has a new id, as in a sweep, first log the metrics that the folder already holds."""
    folder = Path(settings.out_dir)
    tracker.start(settings, folder, run_id, settings.stored() | facts)
    if saved and saved["wandb_id"] != run_id:
        for line in (*read_metrics(folder), *read_metrics(folder, "summary.jsonl")):
            tracker.log(line)
