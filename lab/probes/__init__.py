"""Probes of one trained model. `run.py` lists them."""
