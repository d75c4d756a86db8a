# config/race.py with nanoGPT's own encoding, which leaves the gain from the optimizer and the trunk. See docs/speed.md.
data = "shakespeare"
tokenizer = "char"
posenc = "learned"
block_size = 64
batch_size = 12
head_lr_scale = 0.15
learning_rate = 0.03
max_iters = 440
eval_interval = 440
