"""Sparse matrices, which a trace sees as the dense tensors that they hold."""
