# Layers take turns: RoPE in a window finds near tokens, and a layer with no encoding matches content at any distance.
posenc = "rope:window=32/ssmax"
