# Use this after study_challenge. Every arm has canon, so that all learn to copy early.
question = "The challenge's leaderboard"
arms = {
    "far": {"posenc": "rope:window=32+canon+ssmax/ssmax+harmonic+shift+canon"},
    "far without harmonic": {"posenc": "rope:window=32+canon+ssmax/ssmax+shift+canon"},
    "far without shift": {"posenc": "rope:window=32+canon+ssmax/ssmax+harmonic+canon"},
    "far without ssmax": {"posenc": "rope:window=32+canon/harmonic+shift+canon"},
    "far without window": {"posenc": "rope+canon+ssmax/ssmax+harmonic+shift+canon"},
    "none": {"posenc": "canon"},
}
_encodings = (
    "rope rope:base=100 lerope xpos pope txl rope+sink sinusoidal alibi t5 kerple fire shaw inkling "
    "fox cope stickbreaking path"
)
arms |= {name: {"posenc": f"{name}+canon"} for name in _encodings.split()}
probes = ["length", "hits"]
lengths = [128, 512, 2048]
