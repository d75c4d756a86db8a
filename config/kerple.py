# A trained penalty, logarithmic in distance.
posenc = "kerple"
