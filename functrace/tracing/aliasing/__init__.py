"""Views and writes: tensors that share memory, in a program that has none."""
