question = "Why does having no encoding cost so much in a small model?"
posenc = ["rope", "none"]
arms = {
    "base": {},
    "4 layers": {"n_layer": 4},
    "8 layers": {"n_layer": 8},
    "qk_gain": {"qk_gain": True},
    "no QK-norm": {"qk_norm": False},
    "AdamW": {"optimizer": "adamw"},
    "all three": {"n_layer": 8, "qk_norm": False, "optimizer": "adamw"},  # the nearest to a usual transformer
    "convolutions": {"posenc": ["rope+canon", "canon"]},
}
n_layer = 2  # this is the model of config/studies/study_budget.py, at its middle budget
n_embd = 96
block_size = 64
max_iters = 1200
eval_interval = 600
eval_tokens = 16384
probes = ["length"]
lengths = [64]
extend = ["plain"]
samples = 128
