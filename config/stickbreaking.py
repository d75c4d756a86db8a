# Nearer keys take their share of attention first.
posenc = "stickbreaking"
