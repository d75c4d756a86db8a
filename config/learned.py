# A trained row per position, as in GPT-2.
posenc = "learned"
