"""What the scripts are made of. Of the five families, each imports only earlier ones:

inference, probes, training, study, speed.
"""
