# RoPE in which every distance above 64 counts as 64. For a trained model, use --extend=rerope.
posenc = "rope:rerope=64"
