# Magnitudes from content, phases from position.
posenc = "pope"
