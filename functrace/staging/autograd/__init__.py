"""Calls into torch.autograd from inside a traced function."""
