question = "How do the six core encodings use word order, and what happens past the training length?"
learning_rate = 0.04  # the best for each of the six in config/studies/study_rates.py
eval_tokens = 32768
probes = ["length", "order", "decode"]
lengths = [8, 16, 32, 64, 128, 160, 192, 256, 512, 1024, 2048]
extend = ["plain", "window", "linear", "ntk", "yarn", "llama3", "logn", "rerope"]
samples = 16
