"""The commands call this package. Its top-level files are shared, and each folder imports only those before it:

inference, training, probes, study, reports, speed.
"""
