# Rotary encoding. Also: rope:base=500000:layout=half
posenc = "rope"
