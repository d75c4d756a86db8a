# A bias from a small MLP of the normalised distance.
posenc = "fire"
