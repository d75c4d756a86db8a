question = "Which encodings use far context in real text, and how much does word order matter to them?"
arms = {name: {"posenc": name} for name in ("rope", "alibi", "t5", "sinusoidal", "none")}
arms["local_global"] = {"posenc": "rope:window=32/ssmax"}
data = "code"  # the training settings are those of config/reach.py
scaffold = 0.4
n_layer = 2
n_embd = 160
mlp_width = 128
max_iters = 900
learning_rate = 0.03
eval_interval = 100
eval_tokens = 16384
probes = ["length", "recall", "hits", "order"]
lengths = [128, 160, 256, 512, 1024, 2048]
extend = ["plain"]
samples = 80
