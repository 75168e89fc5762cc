"""The version of torch, for the few rules that differ between versions. Eager is the specification in each."""

import torch

TORCH_VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
