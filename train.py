"""Train a transformer on real text. The same command again resumes an unfinished run.

python train.py config/rope.py
python train.py sink
python train.py config/alibi.py config/gpu.py --data=my.txt --seed=1
torchrun --nproc_per_node=8 train.py config/rope.py config/gpt2_124m.py
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from data.loader import batches
from lab.cli import Parser, deferred_signals, short_errors
from lab.inference.scoring import has_shortcuts, score
from lab.plugins import list_encodings
from lab.probes.recall import copy_gain
from lab.reports.summary import summarize
from lab.training.experiment import Experiment
from lab.training.processes import World
from lab.training.run import Run, open_run
from lab.training.scaffold import Scaffold
from model import GPT
from optim import make_optimizers
from sample import short_sample
from settings import Settings, read_settings


class Loss(nn.Module):
    """This module holds the model and its loss, so that they compile as one graph."""

    def __init__(self, model: GPT, settings: Settings) -> None:
        super().__init__()
        self.model = model
        self.settings = settings

    def forward(self, inputs: Tensor, targets: Tensor, pos: Tensor | None) -> dict[str, Tensor]:
        """Return the terms of the loss, each summed over the targets. All are trained on, and logged by name."""
        logits = self.model(inputs, pos).flatten(0, 1).float()  # (B * T, V)
        targets = targets.flatten()  # a masked model has -100 where nothing is to be predicted
        terms = {"train_loss": F.cross_entropy(logits, targets, reduction="sum")}
        return terms


def schedule(step: int, settings: Settings) -> float:
    """Return the share of the peak learning rate for update `step`. It rises, holds and falls, and is never 0."""
    rise = (step + 1) / (settings.warmup_iters + 1)
    fall = (settings.max_iters - step) / max(settings.decay_share * settings.max_iters, 1)
    return min(rise, 1.0, fall)


def validate(model: GPT, experiment: Experiment, world: World, dtype: torch.dtype) -> dict[str, float]:
    """Score the validation targets, which are the same in every run on one text. The processes share the windows."""
    settings = experiment.settings
    windows, n_targets, n_bytes = experiment.validation_set()
    own_windows = [windows[i] for i in world.share(len(windows))]
    in_float32 = dtype == torch.float32 or model.device.type == "cpu"  # there, exactly as the probes compute
    model.eval()
    shortcuts = has_shortcuts(model)
    with torch.autocast(model.device.type, dtype, enabled=not in_float32):
        losses = score(model, own_windows, settings.batch_size * settings.block_size, shortcuts=shortcuts)
    nats = world.sum(sum(window.sum() for window in losses))
    scores = {"val_loss": nats / n_targets, "val_bpb": nats / math.log(2) / n_bytes}
    if (gain := copy_gain(model, experiment)) is not None:
        scores["copy_gain"] = gain
    model.train()
    return scores


def fit(run: Run) -> None:
    """Train the model. `run` keeps the books: the folder and its lock, the count of updates, and the clock."""
    settings, experiment, world, device = run.settings, run.experiment, run.world, run.device

    # The model
    torch.manual_seed(settings.seed)
    model = GPT(experiment.config)
    run.load_weights(model)  # those of the folder's checkpoint or of init_from, if there are any
    model.to(device)
    model.use_flex(settings.flex)
    scaffold = Scaffold(model, settings)  # it acts only under --scaffold

    # The loss: compiled where that pays, and shared among torchrun's processes
    compute_loss: Any = Loss(model, settings)
    if run.should_compile(model):
        compute_loss = torch.compile(compute_loss, fullgraph=True, dynamic=False)
    if world.is_distributed:
        compute_loss = DistributedDataParallel(compute_loss, process_group=world.gpus, gradient_as_bucket_view=True)

    # The precision
    autocast = torch.autocast(device.type, run.dtype, enabled=run.dtype != torch.float32)
    scaler = torch.amp.GradScaler(device.type, enabled=run.dtype == torch.float16)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # this allows TF32

    # The optimizers: Muon for the blocks' matrices, and AdamW for every other parameter
    optimizers = make_optimizers(model, settings, run.dtype)
    if run.saved:
        for optimizer, state in zip(optimizers, run.saved["optimizers"]):
            optimizer.load_state_dict(state)
        if run.saved["scaler"]:
            scaler.load_state_dict(run.saved["scaler"])

    # The text. Each process takes its share of an update's sequences, in passes of at most batch_size.
    loader = experiment.loader()
    updates = batches(loader, run.step, world.share(settings.step_sequences), settings.batch_size, device)

    # Up to here, nothing in the folder has changed.
    wandb_run = run.begin(model)

    def log(metrics: Mapping[str, float | Tensor]) -> None:
        line = run.record_metrics(metrics)  # this adds the update and the time, and writes metrics.jsonl
        wandb_run.log(line)

    all_finite = torch.ones((), dtype=torch.bool, device=device)  # every loss and gradient so far
    with deferred_signals() as signals, run.progress_bar() as bar:
        for passes in updates:
            if settings.dropout:  # seeded by the step, so that a resume needs no generator state
                torch.manual_seed(hash((settings.seed, run.step, world.rank)))
            scaffold.fade(run.step)

            # Forward and backward. The processes exchange gradients only in the last pass.
            losses: dict[str, Tensor] = {}
            n_targets = loader.count_targets(run.step)
            for batch in passes:
                keeps_gradients = world.is_distributed and batch is not passes[-1]
                with compute_loss.no_sync() if keeps_gradients else nullcontext():
                    with autocast:
                        terms = compute_loss(batch.inputs, batch.targets, batch.pos)
                    loss = torch.stack(list(terms.values())).sum() / n_targets
                    scaler.scale(loss * world.size).backward()  # DDP averages, and the shares must add up
                all_finite &= loss.isfinite()
                for name, term in terms.items():
                    losses[name] = losses.get(name, 0) + term.detach() / n_targets
            signals.wait = True  # from now on, Ctrl-C waits for the end of an update. Until now it stops a compile.
            if run.step == 0:
                run.warn_of_idle_parameters(model)

            # Clip. float16's scaler meets infinite gradients by design, and then every optimizer skips the update.
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            limit = settings.grad_clip or math.inf
            grad_norm = nn.utils.clip_grad_norm_(model.parameters(), limit, foreach=device.type != "mps")
            if not scaler.is_enabled():
                all_finite &= grad_norm.isfinite()

            # Step
            share_of_peak = schedule(run.step, settings)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group["peak_lr"] * share_of_peak
                if scaler.is_enabled():  # scaler.step would stall a GPU to look, and skip only one optimizer
                    optimizer.found_inf = (~grad_norm.isfinite()).float()  # type: ignore[attr-defined]
                optimizer.step()
                optimizer.zero_grad()
            scaler.update()
            run.step += 1
            bar.update()

            # Log, validate and save. Other updates look at no value, since that would stall a GPU.
            is_final = run.step == settings.max_iters
            should_stop = world.any(signals.received) or is_final or run.step == settings.stop_at
            should_log = is_final or run.step % settings.log_interval == 0
            should_validate = experiment.corpus.val and (is_final or run.step % settings.eval_interval == 0)
            should_save = should_stop or run.is_snapshot_due or run.step % settings.checkpoint_interval == 0
            if not (should_log or should_validate or should_save):
                continue

            with run.clock_stopped():
                run.refuse_divergence(all_finite & nn.utils.get_total_norm(model.parameters()).isfinite())
                if should_log:
                    totals = {name: world.sum(share.item()) for name, share in losses.items()}
                    speed = run.speed(model)
                    skipped = run.count_skipped(scaler, optimizers[-1])
                    log({**totals, "lr": settings.learning_rate * share_of_peak, **speed, **skipped})
                    bar.set_postfix_str(f"loss {totals['train_loss']:.3f}, {speed['tokens_per_sec']:,.0f} tokens/s")
                if should_validate:
                    scores = validate(model, experiment, world, run.dtype)
                    run.refuse_divergence(math.isfinite(scores["val_loss"]))
                    log(scores)
                    run.announce(scores)
                if should_save:
                    states = [optimizer.state_dict() for optimizer in optimizers]
                    run.save(model, optimizers=states, scaler=scaler.state_dict())
            if should_stop:
                break

    if run.step < settings.max_iters:
        run.pause(signals.received)
    elif world.is_main and settings.summary:
        print(summarize(model.eval(), experiment, wandb_run, short_sample))


def train(*configs: str | Path, settings: Settings | None = None, **flags: Any) -> Path:
    """Train a model, and return its folder. train("rope", max_iters=50) is `python train.py rope --max_iters=50`.

    A study passes `settings`, already checked, in place of configs and flags.
    """
    settings = settings or read_settings(configs, flags)
    with open_run(settings) as run:
        if run:  # there is no run if it is already finished or paused
            fit(run)
    return Path(settings.out_dir)


def main(argv: Sequence[str] | None = None) -> None:
    common = "posenc data max_iters block_size n_layer n_embd batch_size learning_rate seed out_dir"
    with short_errors():
        parser = Parser("train", __doc__, Settings, common=common, lists=[list_encodings()])
        parser.add_configs()
        flags = parser.read(argv)
        train(*flags.pop("configs"), **flags)


if __name__ == "__main__":
    main()
