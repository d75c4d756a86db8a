# Is an encoding better? The scores are the loss at 1x, the loss at 16x, and the gain on bigrams 2x to 4x back.
question = "The challenge: which encoding is best at the training length, and uses the context past it?"
# Every arm has canon, with which a model learns to copy early, so that its seeds agree. The last is config/far.py.
posenc = ["rope+canon", "alibi+canon", "rope:window=32+canon+ssmax/ssmax+harmonic+shift+canon"]
seed = [0, 1, 2]
data = "code"  # the training settings are those of config/challenge.py
val_share = 0.25
block_size = 128
n_layer = 2
n_embd = 160
mlp_width = 128
max_iters = 900
learning_rate = 0.03
eval_interval = 300
eval_tokens = 32768
half = True
probes = ["length", "hits", "order"]
lengths = [128, 256, 512, 1024, 2048]
extend = ["plain"]
samples = 160
