"""Kernels as C with explicit SIMD, compiled by the system compiler and run on torch's threads."""
