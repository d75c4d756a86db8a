# Positions counted by gates on the attention logits.
posenc = "cope"
