# Order comes from the causal mask alone.
posenc = "none"
