# Each key is blended with the one before. It combines with any other: rope+shift
posenc = "shift"
