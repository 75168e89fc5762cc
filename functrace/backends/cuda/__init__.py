"""Kernels for NVIDIA GPUs, compiled by NVRTC and launched through CuPy, which is imported only when needed."""
