# Transformer-XL's relative attention: content and position terms, by distance.
posenc = "txl"
