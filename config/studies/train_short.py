# Use this after study_challenge. It continues that study's runs of bare RoPE. Every update has 2,048 tokens.
question = "Train short, then extend: what is best at four times the training length?"
_long = {"block_size": 512, "batch_size": 4}
_more = {"init_from": "out/study_challenge/rope", "max_iters": 200, "learning_rate": [0.002, 0.0075, 0.03]}
arms = {
    "no more training": {"posenc": "rope"},
    "more at 1x": {"posenc": "rope", **_more},
    "DroPE": {"posenc": "none", **_more},
    "YaRN at 4x": {"posenc": "rope:scaling=yarn:factor=4", **_long, **_more},
    "plain at 4x": {"posenc": "rope", **_long, **_more},
    "4x from the start": {"posenc": "rope", **_long, "max_iters": 1100},
}
probes = ["length"]
lengths = [128, 512]
extend = ["logn"]
