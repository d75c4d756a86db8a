# Use this after study_challenge. It draws the README's figure.
arms = {
    "rotation by position (RoPE)": {"posenc": "rope"},
    "a penalty for distance (ALiBi)": {"posenc": "alibi"},
    "no encoding": {"posenc": "none"},
    "one local layer and one global layer": {"posenc": "rope:window=32+canon+ssmax/ssmax+harmonic+shift+canon"},
}
