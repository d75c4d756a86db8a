# RoPE without the slowest quarter of its frequencies.
posenc = "rope:p=0.75"
