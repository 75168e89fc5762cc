"""Intercepting torch's functions and operators."""
