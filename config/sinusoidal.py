# Fixed sines and cosines, added to the tokens. Also: sinusoidal:layout=half
posenc = "sinusoidal"
