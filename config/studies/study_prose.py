# A small model learns to copy from a short start on code, and then keeps doing so on prose.
question = "Does a model use far context on prose, once it has learnt to copy?"
_leader = "rope:window=32+canon+ssmax/ssmax+harmonic+shift+canon"
arms = {
    "far, prose alone": {"posenc": _leader, "first_data": ""},
    "far": {"posenc": _leader},
    "rope": {"posenc": "rope+canon"},
    "alibi": {"posenc": "alibi+canon"},
}
first_data = "code"
first_iters = 100
seed = [0, 1, 2]
n_layer = 2  # the model and the budget are those of config/challenge.py
n_embd = 160
mlp_width = 128
max_iters = 900
learning_rate = 0.03
eval_interval = 300
eval_tokens = 65536
probes = ["length", "hits"]
lengths = [128, 256, 512, 1024, 2048]
extend = ["plain"]
samples = 200
