"""Train a transformer on real text. The same command again resumes an unfinished run.

python train.py config/rope.py
python train.py config/alibi.py config/gpu.py --data=my.txt --seed=1
torchrun --nproc_per_node=8 train.py config/rope.py config/gpt2_124m.py
"""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from lab.cli import Parser, short_errors
from lab.device import out_of_memory, using_device
from lab.plugins import plugged_in
from lab.settings import Settings, read_settings
from lab.training.batches import batches
from lab.training.experiment import plan
from lab.training.loss import Loss
from lab.training.optimizer import Optimizer, schedule
from lab.training.processes import World
from lab.training.progress import Progress
from lab.training.run import Run
from lab.training.scaffold import Scaffold
from lab.training.signals import deferred_signals
from lab.training.summary import summarize
from lab.training.validation import Validation

MEMORY_ADVICE = "Lower batch_size, and raise gradient_accumulation_steps to match; or lower block_size or n_embd."


def train(*configs: str | Path, settings: Settings | None = None, **flags: Any) -> Path:
    """train("rope", max_iters=50) is `python train.py rope --max_iters=50`. Returns the run folder.

    A study passes `settings`, already checked, in place of configs and flags.
    """
    if settings and (configs or flags):
        raise TypeError("settings takes the place of configs and flags")
    settings = settings or read_settings(configs, flags)
    with plugged_in(settings.plugin), out_of_memory(MEMORY_ADVICE), ExitStack() as stack:
        # Set up. Everything is checked before anything in the folder changes.
        device = stack.enter_context(using_device(settings.device))
        world = stack.enter_context(World(device))
        run = stack.enter_context(Run(settings, world))  # locks the folder, and finds any checkpoint
        if run.has_nothing_to_do():
            return run.folder
        experiment = plan(run.settings, run.source, device)
        settings = experiment.settings  # with what a stored run or init_from has settled
        dtype = run.choose_dtype(device)

        torch.manual_seed(settings.seed)
        model = run.starting_model(experiment).to(device)
        scaffold = Scaffold(model, settings)  # hooks into the first layer, if settings.scaffold asks for it
        compute_loss = Loss(model, settings, world, dtype)
        optimizer = Optimizer(model, settings, dtype)
        validation = Validation(model, experiment, world, dtype)
        run.begin(experiment, optimizer)

        loader = experiment.loader()
        stream = batches(loader, run.step, world.share(settings.step_sequences), settings.batch_size, device)
        progress = stack.enter_context(Progress(run, model, compute_loss))
        with deferred_signals() as signals, progress.bar:
            for passes in stream:
                # One update. Its sequences are shared among the processes, and each takes its share in passes.
                if settings.dropout:  # seeded by the step, so that a resume needs no generator state
                    torch.manual_seed(hash((settings.seed, run.step, world.rank)))
                scaffold.fade(run.step)
                step_loss = torch.zeros((), device=device)
                for batch in passes:
                    with compute_loss.syncing_gradients(batch is passes[-1]):
                        batch_loss = compute_loss(batch) / loader.targets_per_step
                        optimizer.backward(batch_loss * world.size)  # DDP averages, and the shares must add up
                    step_loss += batch_loss.detach()
                learning_rate_share = schedule(run.step, settings)
                optimizer.watch(step_loss)  # for a NaN
                optimizer.step(learning_rate_share)
                run.step += 1
                progress.bar.update()

                is_final = run.step == settings.max_iters
                should_stop = world.any(signals.received) or is_final or run.step == settings.stop_at
                should_log = is_final or run.step % settings.log_interval == 0
                should_validate = is_final or run.step % settings.eval_interval == 0
                should_save = should_stop or run.is_snapshot_due or run.step % settings.checkpoint_interval == 0
                if not (should_log or should_validate or should_save):
                    continue  # looking at any value would stall a GPU

                with progress.clock_stopped():
                    run.refuse_divergence(optimizer.is_finite())
                    if should_log:
                        progress.log_training(world.sum(step_loss.item()), settings.learning_rate * learning_rate_share)
                    if should_validate:
                        scores = validation.score()
                        run.refuse_divergence(scores.is_finite)
                        progress.log_validation(scores)
                    if should_save:
                        run.save(model, optimizer)
                if should_stop:
                    break

        if run.step < settings.max_iters:
            run.pause(signals.received)
        elif world.is_main:
            print(f"{run.folder}: validation {scores}, after {run.seconds:.0f} s of training")
            if settings.summary:
                print(summarize(model.eval(), experiment, progress.tracker))
    return run.folder


def main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        parser = Parser("train", __doc__, Settings)
        parser.add_configs()
        flags = parser.read(argv)
        train(*flags.pop("configs"), **flags)


if __name__ == "__main__":
    main()
