"""The entries of torch's ModuleInfo database, made to look like OpInfo's."""

import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch


def _forward(inputs: Any, state: dict[str, torch.Tensor], call: Any) -> Any:
    return call(state, *inputs)


class ModuleEntry:
    """A sample's tensors are the module's inputs, and then its parameters and buffers."""

    op = staticmethod(_forward)
    supports_autograd = True

    def __init__(self, info: Any, training: bool) -> None:
        self._info, self._training = info, training
        self.name = self.full_name = f"module.{info.module_cls.__name__}{'' if training else '.eval'}"

    def supported_dtypes(self, _: str) -> set[torch.dtype]:
        return {torch.float32, torch.bfloat16, torch.float16}

    supported_backward_dtypes = supported_dtypes

    def sample_inputs_func(
        self, _: Any, device: str, dtype: torch.dtype, requires_grad: bool
    ) -> Iterator[Any]:
        for case in self._info.module_inputs_func(self._info, device, dtype, requires_grad, self._training):
            made, given = case.constructor_input, case.forward_input
            module = self._info.module_cls(*made.args, **made.kwargs).to(device, dtype).train(self._training)
            state = dict(module.named_parameters()) | dict(module.named_buffers())
            call = functools.partial(torch.func.functional_call, module)
            yield SimpleNamespace(
                input=(given.args, given.kwargs),
                args=(state, call),
                kwargs={},
                output_process_fn_grad=lambda x: x,
            )


@functools.cache
def module_entries() -> dict[str, ModuleEntry]:
    from torch.testing._internal.common_modules import module_db

    # A lazy module becomes one of the others at its first call.
    found = [
        ModuleEntry(info, training)
        for info in module_db
        for training in (True, False)
        if not info.is_lazy and (training or info.train_and_eval_differ)
    ]
    return {entry.name: entry for entry in found}
