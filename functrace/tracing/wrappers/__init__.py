"""Tensors that hold their elements in other tensors, such as a DTensor. A trace has only those parts."""
