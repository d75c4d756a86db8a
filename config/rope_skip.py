# RoPE with no encoding on every second layer. Yang et al. 2025 skip every fourth, which needs four layers or more.
posenc = "rope:skip_every=2"
