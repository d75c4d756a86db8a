# A forget gate per head.
posenc = "fox"
