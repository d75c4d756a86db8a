# No encoding, with attention that sharpens as it sees more keys.
posenc = "ssmax"
