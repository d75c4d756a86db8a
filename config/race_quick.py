# config/race_open.py in fewer and larger steps, which suit a CPU with bfloat16. See docs/speed.md.
data = "shakespeare"
tokenizer = "char"
posenc = "t5"
block_size = 64
batch_size = 24
head_lr_scale = 0.15
n_layer = 2
n_embd = 64
learning_rate = 0.07
max_iters = 140
