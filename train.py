"""Train a transformer on real text. The same command again resumes an unfinished run.

python train.py config/rope.py
python train.py config/alibi.py config/gpu.py --data=my.txt --seed=1
torchrun --nproc_per_node=8 train.py config/rope.py config/gpt2_124m.py
"""

import sys

from lab.cli import UserError, command, say, short_errors
from lab.settings import Settings, parse

if __name__ == "__main__":  # before torch's import, so that --help and a bad flag answer at once
    with short_errors():
        GIVEN = parse(sys.argv[1:], __doc__)

import math
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from data.loader import Loader, validation_windows
from lab import checkpoint, folder, resume
from lab.device import choose_compile, choose_device, choose_dtype, out_of_memory, peak_flops, synchronize
from lab.experiment import plan
from lab.optim import optimizers_for, schedule, set_rates
from lab.scoring import validate
from lab.summary import summarize
from lab.tracking import Tracker
from lab.transfer import take_weights
from lab.world import World
from model import GPT

Batch = tuple[Tensor, Tensor, Tensor | None]  # inputs, targets and any position ids, each (B, T)


class SummedLoss(nn.Module):
    """The model and its loss as one module, so that they compile as one graph."""

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, y: Tensor, pos: Tensor | None) -> Tensor:
        return F.cross_entropy(self.model(x, pos).flatten(0, 1).float(), y.flatten(), reduction="sum")


def batches(loader: Loader, start: int, rows: range, size: int, device: torch.device) -> Iterator[list[Batch]]:
    """This process's rows of each step from `start` on, `size` at a time. A GPU's are pinned and fetched ahead."""

    def fetch(step: int) -> list[Tensor]:
        tensors = [torch.from_numpy(array).contiguous() for array in loader.batch(step, rows) if array is not None]
        return [tensor.pin_memory() for tensor in tensors] if device.type == "cuda" else tensors

    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        ahead = None
        for step in range(start, sys.maxsize):
            tensors = ahead.result() if ahead else fetch(step)
            ahead = pool.submit(fetch, step + 1) if device.type == "cuda" else None
            x, y, *pos = (tensor.to(device, non_blocking=ahead is not None).split(size) for tensor in tensors)
            yield [(x[i], y[i], pos[0][i] if pos else None) for i in range(len(x))]


class Learner:
    """The model with all that updates it."""

    def __init__(self, model: GPT, s: Settings, world: World, dtype: torch.dtype, compiled: bool) -> None:
        self.model, self.s, self.world, self.dtype = model, s, world, dtype
        self.device = model.embed.weight.device
        self.optimizers = optimizers_for(model, s)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)
        self.net: Any = SummedLoss(model)
        if compiled:
            self.net.compile(fullgraph=True, dynamic=False)
        if world.distributed:
            self.net = DistributedDataParallel(self.net, gradient_as_bucket_view=True)
        self.finite = torch.ones((), dtype=torch.bool, device=self.device)  # read only now and then: that stalls a GPU

    def update(self, step: int, parts: list[Batch], targets: int) -> Tensor:
        """One optimizer step. Returns this process's share of the mean loss over all `targets`."""
        s, world = self.s, self.world
        if s.dropout:  # seeded by the step, so that a resume needs no generator state
            torch.manual_seed(hash((s.seed, step, world.rank)))
        loss = torch.zeros((), device=self.device)
        for part in parts:
            with self.net.no_sync() if world.distributed and part is not parts[-1] else nullcontext():
                with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                    share = self.net(*part) / targets
                self.scaler.scale(share * world.size).backward()  # DDP averages, and the shares must add up
            loss += share.detach()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(
            self.model.parameters(), s.grad_clip or math.inf, foreach=self.device.type != "mps"
        )
        # In float16 the scaler meets infinite gradients by design, and skips those steps.
        self.finite &= (loss if self.scaler.is_enabled() else loss + norm).isfinite()
        set_rates(self.optimizers, schedule(step, s))
        for optimizer in self.optimizers:
            if not self.scaler.is_enabled() or norm.isfinite():  # clipping spreads one optimizer's overflow to all
                self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return loss

    def check(self, step: int, *values: float) -> None:
        """Stop all processes if anything has become NaN or infinite, before it can reach a checkpoint."""
        weights = nn.utils.get_total_norm(list(self.model.parameters()))
        if self.world.sum(not (self.finite and math.isfinite(weights.item() + sum(values))))[0]:
            kept = "Any checkpoint is from before that. Try a lower learning_rate."
            raise FloatingPointError(
                f"training diverged: the loss or a gradient was not finite by update {step}. {kept}"
            )

    def state(self) -> dict[str, Any]:
        return {"optimizers": [o.state_dict() for o in self.optimizers], "scaler": self.scaler.state_dict()}

    def restore(self, saved: checkpoint.Checkpoint) -> None:
        for optimizer, state in zip(self.optimizers, saved["optimizers"]):
            optimizer.load_state_dict(state)
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])


def train(given: dict[str, Any], stack: ExitStack) -> int:
    """Returns the exit status. `stack` closes what the run opens."""
    device = choose_device(given.get("device", "auto"))
    world = stack.enter_context(World(device))
    tell = say if world.main else lambda message: None
    out = Path(given["out_dir"])

    # Check everything before changing anything in the folder.
    shared = {key: value for key, value in given.items() if key not in ("data", "device", "out_dir")}
    if world.sum(world.from_main(lambda: shared) != shared)[0]:
        raise UserError("the nodes were given different settings. Give each the same config files and flags.")
    world.from_main(lambda: stack.enter_context(folder.locked(out)))
    saved, source = world.from_main(lambda: resume.look(given))
    if saved and saved["iter"] >= saved["settings"]["max_iters"]:
        tell(f"{out} is already finished, after {saved['iter']} updates. To train it again, add --overwrite=true.")
        tell(f"next: {command('eval', out)}")
        return 0
    experiment = plan(given, source, device)
    s, corpus, loader = experiment.settings, experiment.corpus, experiment.loader()
    if world.size > s.step_sequences:
        raise UserError(f"{world.size} processes cannot share {s.step_sequences} sequences. Raise batch_size.")
    if world.sum(world.from_main(lambda: corpus.fingerprint) != corpus.fingerprint)[0]:
        raise UserError(f"the nodes hold different text under {s.data}. Give each the same files.")

    torch.manual_seed(s.seed)
    model = checkpoint.unpack(saved)[0].train() if saved else GPT(experiment.config)
    if source and not saved:
        tell(f"from {s.init_from}: {take_weights(model, source)}")
    step, seconds = (saved["iter"], saved["train_seconds"]) if saved else (0, 0.0)
    end = min(s.stop_at or s.max_iters, s.max_iters)
    if step >= end:
        tell(f"{out} is paused after {step} updates. To go on, raise or drop --stop_at.")
        return 0
    step_tokens, token_flops = s.step_sequences * s.block_size, model.flops_per_token()
    dtype = choose_dtype(s.dtype, device)
    compiled, why_not = choose_compile(s.compile, device, s.max_iters * step_tokens * token_flops, s.max_iters)
    if s.flex and not (compiled and device.type == "cuda" and s.n_embd >= 16 * s.n_head and not s.dropout):
        raise UserError("flex=true needs device=cuda, compile=true, dropout=0 and n_embd / n_head of 16 or more.")
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32
        model.pad_vocab_to = 64
    learner = Learner(model.to(device), s, world, dtype, compiled)
    if saved:
        learner.restore(saved)
    validation = validation_windows(corpus.val, s.block_size, s.eval_tokens, loader.mask_id)

    record = world.from_main(lambda: resume.begin(experiment, saved, source))
    size = sum(p.numel() for p in model.parameters())
    tell(f"{out}: {s.posenc}, {size:,} parameters, {s.max_iters:,} updates of {step_tokens:,} tokens")
    mode = "compiled" if compiled else f"eager ({why_not})"
    tell(f"{world.size} x {device.type}, {str(dtype).removeprefix('torch.')}, {mode}")
    if saved:
        tell(f"resuming after update {step}")
    saved = source = None  # frees their weights
    tracker = stack.enter_context(Tracker())
    if world.main:
        tracker.start(s, out, record["wandb_id"], record["settings"] | {"parameters": size})

    def log(**metrics: float) -> None:
        if world.main:
            line = {"iter": step, **metrics, "train_seconds": round(seconds, 3)}
            folder.append_metrics(out, line)
            tracker.log(line)

    def save() -> None:
        state = checkpoint.pack(model, corpus.tokenizer, iter=step, train_seconds=seconds, **record, **learner.state())
        checkpoint.save(state, out / "ckpt.pt")

    peak, stop = peak_flops(device, dtype), False
    stream = batches(loader, step, world.share(s.step_sequences), s.batch_size, device)
    bar = tqdm(total=s.max_iters, initial=step, unit="step", dynamic_ncols=True, disable=None if world.main else True)
    with world.deferring_signals(), bar:
        clock, logged = time.perf_counter(), (step, seconds)
        while step < end and not stop:
            model.flex = s.flex  # flex_attention is fast only when compiled, and validation is not
            share = learner.update(step, next(stream), loader.targets_per_step)
            model.flex = False
            step += 1
            bar.update()
            stop = world.interrupted()
            logs, validates = (step % n == 0 or step == s.max_iters for n in (s.log_interval, s.eval_interval))
            saves = step % s.checkpoint_interval == 0 or step == end or stop
            if not (logs or validates or saves):
                continue

            synchronize(device)
            seconds += time.perf_counter() - clock  # the clock runs during updates only
            learner.check(step)
            if logs:
                [loss] = world.sum(share.item())
                speed = (step - logged[0]) * step_tokens / (seconds - logged[1])
                mfu = {"mfu": speed * token_flops / (peak * world.size)} if peak else {}
                log(train_loss=loss, lr=s.learning_rate * schedule(step - 1, s), tokens_per_sec=speed, **mfu)
                bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
                logged = step, seconds
            if validates:
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    result = validate(model, corpus.tokenizer, validation, world, s.batch_size * s.block_size)
                learner.check(step, *result.values())
                log(**result)
                scores = "{val_loss:.4f} nats/token, {val_bpb:.4f} bits/byte".format(**result)
                tell(f"update {step}: validation {scores}")
            if saves:
                world.from_main(save)
            clock = time.perf_counter()

    if step < s.max_iters:
        again = "the same command again" + " without --overwrite" * s.overwrite + " without --stop_at" * (not stop)
        tell(f"paused after update {step}, with a checkpoint in {out}. To go on, run {again}.")
        return 128 + (world.signal or signal.SIGTERM) if stop else 0
    if world.main:
        print(f"{out}: validation {scores}, after {seconds:.0f} s of training")
        if s.summary:
            print(summarize(model.eval(), experiment, tracker))
    return 0


if __name__ == "__main__":
    ADVICE = "Lower batch_size, and raise gradient_accumulation_steps to match; or lower block_size or n_embd."
    with short_errors(), out_of_memory(ADVICE), ExitStack() as STACK:
        STATUS = train(GIVEN, STACK)
    sys.exit(STATUS)
