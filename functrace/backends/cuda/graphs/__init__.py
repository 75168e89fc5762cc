"""`jit(cuda_graph=True)`: a program as a part that runs on the host, and a part that is captured and replayed."""
