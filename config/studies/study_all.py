question = "How do thirteen encodings compare, and does the layout matter?"
posenc = [
    *("rope", "rope:layout=half", "xpos", "pope"),
    *("sinusoidal", "sinusoidal:layout=half", "learned", "none"),
    *("alibi", "t5", "kerple", "fire", "shaw", "cope", "fox"),
]
n_layer = 2  # the model is as small as that of config/studies/study.py
n_embd = 96
block_size = 64
eval_interval = 100
eval_tokens = 24576
probes = ["length", "order"]
extend = ["plain"]
samples = 16
