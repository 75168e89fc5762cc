"""Draws from keys. A sampler emits equations for one distribution, and `calls.py` applies it to tensors."""
