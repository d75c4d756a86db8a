question = "Which learning rate suits each core encoding at the default size?"
learning_rate = [0.01, 0.02, 0.04]
seed = 100  # not one that the other studies report
max_iters = 120
eval_tokens = 8192
probes = ["length"]
lengths = [128]
extend = ["plain"]
