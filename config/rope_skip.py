# RoPE, with no encoding on every fourth layer.
posenc = "rope:skip_every=4"
