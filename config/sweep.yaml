# A wandb sweep. From the repo's root: wandb sweep config/sweep.yaml, then wandb agent SWEEP_ID on each machine.
program: train.py
method: grid
metric:
  name: val_loss
  goal: minimize
parameters:
  posenc:
    values: [rope, alibi, t5, sinusoidal, learned, none]
  learning_rate:
    values: [0.01, 0.02, 0.04]
  seed:
    values: [0, 1, 2]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - ${args}
