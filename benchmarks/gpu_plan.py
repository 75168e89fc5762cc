"""What a Llama of 1B parameters would do on a GPU, found without one: python -m benchmarks.gpu_plan

Ours is `explain`'s plan. Eager's step runs on fake tensors, with CUDA's autocast and an H100's choice of attention,
and its count leaves out the workspace of torch's kernels.
"""

import argparse
import collections
import weakref
from unittest import mock

import optree
import torch
from torch._subclasses import FakeTensorMode
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode

import functrace as ft
from benchmarks import gpu_models
from tests.cuda.emulator.device import virtual_gpu


class Ledger(TorchDispatchMode):
    """Counts the operators that do work, and the most memory that their results hold at once."""

    def __init__(self):
        super().__init__()
        self.operators, self.peak, self._live, self._seen = collections.Counter(), 0, 0, weakref.WeakSet()

    def leave_out(self, tensors):
        self._seen.update(x.untyped_storage() for x in tensors)

    def _freed(self, nbytes):
        self._live -= nbytes

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        for x in optree.tree_leaves(results):
            if (
                isinstance(x, torch.Tensor)
                and x.is_cuda
                and (storage := x.untyped_storage()) not in self._seen
            ):
                self._seen.add(storage)
                self._live += storage.nbytes()
                weakref.finalize(storage, self._freed, storage.nbytes())
        self.peak = max(self.peak, self._live)
        self.operators[op] += op.namespace == "aten" and not op.is_view and "view" not in op.__name__
        return results


def eager_step(**sizes):
    """The ledger of forward and backward, without the parameters and the batch. It needs `virtual_gpu`."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        with torch.device("cuda"):
            model, batch = gpu_models.llama(**sizes)
        ledger = Ledger()
        ledger.leave_out([*model.parameters(), *model.buffers(), *batch.values()])
        # With fake tensors transformers cannot read the positions, and would make a mask that it otherwise spares.
        answers = {
            "find_packed_sequence_indices": mock.Mock(return_value=None),
            "_ignore_causal_mask_sdpa": mock.Mock(return_value=True),
        }
        with ledger, mock.patch.multiple("transformers.masking_utils", **answers):
            gpu_models.training_step(model, batch)
    return ledger


def planned_step(**sizes):
    """The report on the loss and its gradients."""
    with torch.device("meta"):
        model, batch = gpu_models.llama(**sizes)

    def loss(params, batch):
        with torch.autocast("cuda", torch.bfloat16):
            return functional_call(model, params, (), batch).loss

    return ft.explain(ft.value_and_grad(loss), dict(model.named_parameters()), batch, backend="cuda")


def planned_peak(report):
    """As if each gradient were there from the start, which is more than is ever held."""
    return report.peak_bytes + sum(type.nbytes for type in report.program.output_types)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--length", type=int, default=2048)
    sizes = vars(parser.parse_args())
    fewer = sizes | {"layers": sizes["layers"] - 1}
    ours, ours_less = planned_step(**sizes), planned_step(**fewer)
    with virtual_gpu():
        eager, eager_less = eager_step(**sizes), eager_step(**fewer)
    kernels = len(ours.kernels) - len(ours_less.kernels)
    calls = len(ours.torch_calls) - len(ours_less.torch_calls)
    operators = eager.operators.total() - eager_less.operators.total()
    print("| | functrace | Eager |\n|---|--:|--:|")
    print(
        f"| Peak beyond the parameters, GiB | {planned_peak(ours) / 2**30:.1f} | {eager.peak / 2**30:.1f} |"
    )
    print(f"| Generated kernels and torch calls for each layer | {kernels} and {calls} | {operators} |")


if __name__ == "__main__":
    main()
