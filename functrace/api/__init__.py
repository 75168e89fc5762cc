"""The public transforms: pytrees in and out, caches, and the bridge to torch.autograd."""
