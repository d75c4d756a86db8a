# Any shape to nanoGPT's validation loss of 1.89. See docs/speed.md.
data = "shakespeare"
tokenizer = "char"
posenc = "t5"  # T5's bias is the quickest encoding to learn
block_size = 64
batch_size = 12
head_lr_scale = 0.15
n_layer = 2
n_embd = 64
learning_rate = 0.04
max_iters = 330
eval_interval = 330
