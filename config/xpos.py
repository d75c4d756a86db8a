# RoPE that decays with distance.
posenc = "xpos"
