"""Probes of one trained model, one to a file. `run.py` lists them."""
