"""The ways in which a sample is called: its dtypes, its layout, where its scalars are, and autocast."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from conformance.cuda.exceptions import LEFT_OUT, reason_in
from conformance.cuda.modules import module_entries
from conformance.samples import Sample, entries, samples_of

HALVES = (torch.bfloat16, torch.float16)
# How many samples are searched for one that can be laid out with its channels last.
_POOL = 32


def cuda_entries() -> dict[str, Any]:
    return {name: x for name, x in (entries() | module_entries()).items() if not reason_in(LEFT_OUT, name)}


class Case(NamedTuple):
    """It serves as the entry of the checks in `conformance.checks`."""

    entry: Any
    sample: Sample
    autocast: torch.dtype | None
    device: str = "cuda"

    @property
    def name(self) -> str:
        return self.entry.name

    def op(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self.device, self.autocast, enabled=bool(self.autocast)):
            return self.entry.op(*args, **kwargs)

    def __call__(self, leaves: list[Any]) -> Any:
        return self.sample.call(self.op, leaves)

    @property
    def is_supported(self) -> bool:
        """Whether OpInfo says that CUDA has a kernel for each dtype."""
        floats = {
            self.autocast,
            *(x.dtype for x in self.sample.leaves if torch.is_tensor(x) and x.is_floating_point()),
        }
        return floats - {None} <= set(self.entry.supported_dtypes("cuda"))

    @property
    def coarsest(self) -> torch.dtype | None:
        """The half type that the call may round to on the way."""
        dtypes = {self.autocast, *(x.dtype for x in self.sample.leaves if torch.is_tensor(x))}
        return next((dtype for dtype in HALVES if dtype in dtypes), None)


def _changed(sample: Sample, label: str, positions: list[int], change: Callable[[Any], Any]) -> list[Sample]:
    leaves = sample.replaced(positions, [change(sample.leaves[i]) for i in positions], sample.leaves)
    return [sample._replace(label=f"{sample.label}, {label}", leaves=leaves)] if positions else []


def _tensors(sample: Sample, test: Callable[[torch.Tensor], bool]) -> list[int]:
    return [position for position, x in enumerate(sample.leaves) if torch.is_tensor(x) and test(x)]


def _mixed(sample: Sample, half: torch.dtype) -> list[Sample]:
    """As in a model: an activation in a half type, and weights in float32."""
    floats = _tensors(sample, torch.is_floating_point)
    return _changed(sample, f"first in {_name(half)}", floats[: len(floats) > 1], lambda x: x.to(half))


def _channels_last(sample: Sample) -> list[Sample]:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    images = _tensors(sample, lambda x: x.ndim in formats and x.shape[1] > 1)
    return _changed(sample, "channels last", images, lambda x: x.contiguous(memory_format=formats[x.ndim]))


def _host_scalar(entry: Any, sample: Sample) -> list[Sample]:
    """Either operand of a binary ufunc can be a 0-dim tensor on the CPU."""
    positions = _tensors(sample, lambda x: x.numel() > 0)
    if type(entry).__name__ != "BinaryUfuncInfo" or len(positions) != 2:
        return []
    on_host = lambda x: x.flatten()[0].cpu()
    return [x for i in positions for x in _changed(sample, f"operand {i} on the CPU", [i], on_host)]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _calls(
    entry: Any, dtype: torch.dtype, count: int, seed: int
) -> Iterator[tuple[Sample, torch.dtype | None]]:
    """Each sample of `dtype` as it is to be called, and autocast's dtype."""
    *pool, rearranged = samples_of(entry, dtype, max(count, _POOL), seed, device="cuda") or [None]
    for number, sample in enumerate(pool[:count]):
        yield sample, None
        if dtype in (torch.float32, torch.bfloat16):
            yield from ((x, None) for x in _host_scalar(entry, sample))
        if dtype in HALVES:
            yield sample, dtype
        if dtype == torch.float32:
            half, other = HALVES[(seed + number) % 2], HALVES[(seed + number + 1) % 2]
            yield sample, half
            yield from ((x, autocast) for x in _mixed(sample, other) for autocast in (None, other))
    if dtype == torch.float32 and pool:
        images = [x for sample in pool for x in _channels_last(sample)]
        yield from ((x, None) for x in [rearranged, *images[:count]])


def cases_of(entry: Any, count: int, seed: int) -> Iterator[Case]:
    """It needs a GPU, real or virtual."""
    for dtype in (torch.float32, *HALVES, torch.int64, torch.bool):
        for sample, autocast in (
            _calls(entry, dtype, count, seed) if dtype in entry.supported_dtypes("cuda") else ()
        ):
            label = sample.label + (f", autocast to {_name(autocast)}" if autocast else "")
            if all(x.layout == torch.strided for x in sample.leaves if torch.is_tensor(x)):
                yield Case(entry, sample._replace(label=label), autocast)


def cpu_cases_of(entry: Any, count: int, seed: int) -> Iterator[Case]:
    """The CPU's autocast has other rules, and there the kernels are the real ones."""
    if torch.float32 in entry.supported_dtypes("cpu"):
        for sample in samples_of(entry, torch.float32, count, seed)[:count]:
            if all(x.layout == torch.strided for x in sample.leaves if torch.is_tensor(x)):
                yield Case(entry, sample._replace(label=f"{sample.label}, on the CPU"), torch.bfloat16, "cpu")
