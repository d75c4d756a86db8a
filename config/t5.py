# A trained bias per bucket of distance.
posenc = "t5"
