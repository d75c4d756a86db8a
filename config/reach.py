# A small model that learns to copy real text, and so can use far context. Use it after an encoding's preset.
data = "code"
scaffold = 0.4
n_layer = 2
mlp_width = 256
max_iters = 900
eval_interval = 100
eval_tokens = 16384
