# The synthetic recall task, on which a small model does use far context. Use it after an encoding's preset.
data = "recall"
tokenizer = "char"
n_layer = 2
n_embd = 64
block_size = 64
batch_size = 32
max_iters = 1000
eval_tokens = 16384
