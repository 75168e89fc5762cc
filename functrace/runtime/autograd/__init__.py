"""Programs as nodes of torch.autograd's graph. `nodes.apply_with_grad_fn` is the way in."""
