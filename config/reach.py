# A small model that learns to copy real text, and so can use far context. Use it after an encoding's preset.
data = "code"
scaffold = 0.4
n_layer = 2
n_embd = 160  # copying gains more from wide heads than from a wide MLP
mlp_width = 128
max_iters = 900
learning_rate = 0.03
eval_interval = 100
eval_tokens = 16384
