"""The same comparison for CUDA tensors, with and without autocast, on a machine that needs no GPU."""
