# RoPE on a quarter of each head's channels, as in GPT-NeoX.
posenc = "rope:partial=0.25"
