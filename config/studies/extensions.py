# Use this after study_challenge. The factors are fixed, so that a method's loss and its hits are those of one model.
question = "Which extension method serves RoPE best at four times its training length?"
arms = {"rope": {"posenc": "rope"}}
probes = ["length", "hits"]
lengths = [128, 512]
extend = [
    *("window", "logn", "linear:factor=4", "llama3:factor=4", "ntk:factor=4", "ntk:factor=8"),
    *("yarn:factor=4", "yarn:factor=8", "selfextend", "rerope", "rerope+logn"),
]
