# After study_reach: a slowly growing penalty in the global layer, which takes away the price of a long context.
arms = {"kerple": {"posenc": "rope:window=32/ssmax+kerple"}}
probes = ["length", "recall", "hits"]
samples = 96
