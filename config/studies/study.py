# The default study of ablate.py: the six core encodings over three seeds, at a size that two cores finish in minutes.
posenc = ["rope", "alibi", "t5", "sinusoidal", "learned", "none"]
seed = [0, 1, 2]
n_layer = 2
n_embd = 96
block_size = 64
eval_interval = 100
eval_tokens = 24576
# `hits` is left out, since these models are too small to learn to copy.
probes = ["length", "position", "chunked", "order", "pairs", "recall", "decode", "inspect"]
