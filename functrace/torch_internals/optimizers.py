"""What lies behind torch's optimizers."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from typing import Any

import torch

OPTIMIZER_KERNELS = types.SimpleNamespace(
    adam=torch._fused_adam_,
    adamw=torch._fused_adamw_,
    adagrad=torch._fused_adagrad_,
    sgd=torch._fused_sgd_,
    unscale=torch._amp_foreach_non_finite_check_and_unscale_,
)
# A leaf's two tables of hooks, each None until it has had one.
leaf_hooks: Callable[[torch.Tensor], tuple[Any, Any]] = operator.attrgetter(
    "_backward_hooks", "_post_accumulate_grad_hooks"
)
