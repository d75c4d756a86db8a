# Use this after study_challenge. It draws four arms of the leaderboard, under plain names.
arms = {
    "rotation by position (RoPE)": {"posenc": "rope+canon"},
    "a penalty for distance (ALiBi)": {"posenc": "alibi+canon"},
    "no encoding": {"posenc": "canon"},
    "one local layer and one global layer": {"posenc": "rope:window=32+canon+ssmax/ssmax+harmonic+shift+canon"},
}
probes = ["length"]
