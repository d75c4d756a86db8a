# A size for one GPU: 38M parameters outside the embeddings, on 330M tokens. Use it after an encoding's preset.
data = "fineweb-edu"
sampling = "epochs"
vocab_size = 8192
n_layer = 12
n_head = 8
n_embd = 512
block_size = 512
batch_size = 32
gradient_accumulation_steps = 4
max_iters = 5000
learning_rate = 0.01
head_lr_scale = 0.3
warmup_iters = 100
eval_interval = 500
checkpoint_interval = 500
eval_tokens = 1048576
