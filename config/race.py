# nanoGPT's CPU model (4 layers, width 128) to its validation loss of 1.89. See docs/speed.md.
data = "shakespeare"
tokenizer = "char"
posenc = "t5"  # T5's bias is the quickest encoding to learn
block_size = 64
batch_size = 12
head_lr_scale = 0.15
learning_rate = 0.03
max_iters = 160
