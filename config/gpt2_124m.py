# The shape of GPT-2 124M (with this trunk's untied head, 162M), on 660M tokens. Use it after an encoding's preset.
data = "fineweb-edu"
sampling = "epochs"
tokenizer = "gpt2"
n_layer = 12
n_head = 12
n_embd = 768
block_size = 1024
batch_size = 8
gradient_accumulation_steps = 32
max_iters = 2500
learning_rate = 0.01
head_lr_scale = 0.3
warmup_iters = 100
eval_interval = 250
checkpoint_interval = 250
eval_tokens = 2097152
