# No encoding: order comes from the causal mask alone.
posenc = "none"
