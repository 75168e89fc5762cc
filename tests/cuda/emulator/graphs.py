"""`torch.cuda.CUDAGraph` for the virtual GPU.

A capture records operators and launches, with the memory that they use and the numbers that they take by value. It
runs them to learn their results' shapes, and at its end takes all of that back, so that nothing has been executed.
As in torch, a generator's offset counts from 0 during a capture, and a replay adds the offset that it then has.
"""

import contextlib
import ctypes
import itertools
import warnings
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cuda.emulator.device import waits

NOT_PERMITTED = "CUDA error: operation not permitted when stream is capturing"
_ids = itertools.count(1)
_captures = {}  # by the stream that is being captured
_pools = {}  # the graphs in each, in the order of their capture
_allocating = set()  # the pools that a capture has begun to allocate from, and not ended
_true_offsets = {}  # of the generators that are counting for a capture


def _current():
    return _captures.get(torch.cuda.current_stream().cuda_stream)


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _fill(storages, byte):
    for storage in storages:
        ctypes.memset(storage.data_ptr(), byte, storage.nbytes())


def _spoil(storages):
    _fill(storages, 0x7F)


def _fixed(tensor):
    """What a graph keeps of an argument: its address, or the value of a number on the host."""
    if tensor.is_cpu and not tensor.dim():
        return tensor.clone()
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def launch(execute, stream, memory):
    """A kernel, and a (tensor, is written) for each of its pointers. One on another stream is not captured."""
    if graph := _captures.get(stream):
        graph.before_writing(tensor for tensor, is_written in memory if is_written)
        graph.memory += [tensor.untyped_storage() for tensor, _ in memory]
        graph.nodes.append(lambda offsets: execute())
    execute()


class _Recorder(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or it would be imported

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        graph, kwargs = _current(), kwargs or {}
        on_gpu = any(x.is_cuda for x in _tensors((args, kwargs))) or "cuda" in str(kwargs.get("device"))
        if graph is None or not on_gpu or op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        return graph.record(op, args, kwargs)


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self.nodes, self.memory, self.allocated = [], [], []
        self._increments, self._saved = {}, {}
        self._is_invalid = self._is_captured = False
        self.replays = 0

    def register_generator_state(self, generator):
        self._increments[generator] = 0

    def capture_begin(self, pool=None, capture_error_mode="global", check_input_liveness=False):
        self._stream, self._pool = torch.cuda.current_stream(), pool or (next(_ids), 0)
        if self._is_captured:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if not self._stream.cuda_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if _captures or self._pool in _allocating:
            raise RuntimeError("Only one capture may be underway at a time.")
        if self._pool in _pools and not any(graph() for graph in _pools[self._pool]):
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED")  # the pool went with its last graph
        _pools.setdefault(self._pool, []).append(weakref.ref(self))
        _allocating.add(self._pool)
        self.register_generator_state(torch.cuda.default_generators[self._stream.device_index])
        for generator in self._increments:
            _true_offsets.setdefault(generator, generator.get_offset())
            generator.set_offset(0)
        _captures[self._stream.cuda_stream] = self
        self._recorder = _Recorder().__enter__()

    def capture_end(self):
        if _current() is not self:
            raise RuntimeError("Capture must end on the same stream it began on.")
        self._recorder.__exit__(None, None, None)
        del _captures[self._stream.cuda_stream]
        for address, contents in self._saved.items():
            ctypes.memmove(address, contents, len(contents))
        _spoil(self.allocated)
        if (
            self._is_invalid
        ):  # torch then leaves the allocator and the generators as they were during the capture
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        _allocating.remove(self._pool)
        for generator in self._increments:
            self._increments[generator] = generator.get_offset()
            generator.set_offset(_true_offsets.pop(generator))
        if not self.nodes:
            warnings.warn("The CUDA Graph is empty.", stacklevel=2)
        self._is_captured = True

    def refuse(self):
        self._is_invalid = True
        raise RuntimeError(NOT_PERMITTED)

    def before_writing(self, tensors):
        for storage in (x.untyped_storage() for x in tensors):
            if storage.nbytes() and storage.data_ptr() not in self._saved:
                self._saved[storage.data_ptr()] = ctypes.string_at(storage.data_ptr(), storage.nbytes())
                self.memory.append(storage)

    def _generator(self, op, args, kwargs):
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return None
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)]
        if not given:
            return torch.cuda.default_generators[self._stream.device_index]
        for generator in self._increments:
            if generator._cdata == given[0]._cdata:
                return generator
        raise RuntimeError(
            "RNG op during graph capture but generator is not registered with the capturing graph."
        )

    def record(self, op, args, kwargs):
        operands = _tensors((args, kwargs))
        is_copy = op.overloadpacket in (torch.ops.aten.copy_, torch.ops.aten._to_copy)
        is_blocking = not (kwargs.get("non_blocking") or (args and args[-1] is True))
        if is_blocking and any(x.is_cpu and (is_copy or x.dim()) for x in operands):
            self.refuse()  # a copy from the host, which waits
        named = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
        written = [x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
        self.before_writing(_tensors([named.get(name) for name in written]))
        generator, waited = self._generator(op, args, kwargs), waits()
        offset = generator and generator.get_offset()
        result = op(*args, **kwargs)
        if waits() != waited:
            self.refuse()
        known = {x.untyped_storage().data_ptr() for x in operands}
        is_new = [x.untyped_storage().data_ptr() not in known for x in _tensors(result)]
        outputs = [_fixed(x) for x in itertools.compress(_tensors(result), is_new)]
        allocated = [x.untyped_storage() for x in outputs if x.is_cuda]
        self.allocated += allocated
        if "empty" in op.__name__:  # it may be for indices that only a replay copies in
            _fill(allocated, 0)
        args, kwargs = tree_map_only(torch.Tensor, _fixed, (args, kwargs))

        def replay(offsets):
            if generator:
                generator.set_offset(offsets[generator] + offset)
            results = itertools.compress(_tensors(op(*args, **kwargs)), is_new)
            for output, value in zip(outputs, results, strict=True):
                if output.is_cuda:
                    target, source = output.untyped_storage(), value.untyped_storage()
                    ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes())

        fills = (
            torch.are_deterministic_algorithms_enabled()
            and torch.utils.deterministic.fill_uninitialized_memory
        )
        if fills or "empty" not in op.__name__:
            self.nodes.append(replay)
        return result

    def replay(self):
        if not self._is_captured:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if _current():
            raise RuntimeError("Cannot prepare for replay during capturing stage.")
        self.replays += 1
        sharers = [graph() for graph in _pools[self._pool]]
        for later in filter(None, sharers[sharers.index(self) + 1 :]):
            _spoil(later.allocated)  # they may have been given the memory of this one's temporaries
        offsets = {generator: generator.get_offset() for generator in self._increments}
        device = torch.cuda.device(self._stream.device_index)
        with device, _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
            for node in self.nodes:
                node(offsets)
        for generator, increment in self._increments.items():
            generator.set_offset(offsets[generator] + increment)

    def pool(self):
        return self._pool

    def reset(self):
        self.__init__()


def _synchronize():
    for graph in _captures.values():
        graph.refuse()


def _end_allocating(device, pool):
    if pool not in _allocating:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    _allocating.remove(pool)


@contextlib.contextmanager
def installed():
    """Inside `virtual_gpu`."""
    bindings = {
        "_cuda_synchronize": _synchronize,
        "_cuda_endAllocateToPool": _end_allocating,
        "_host_emptyCache": lambda: None,
    }
    module = {
        "CUDAGraph": CUDAGraph,
        "graph_pool_handle": lambda: (0, next(_ids)),
        "is_current_stream_capturing": lambda: _current() is not None,
    }
    with (
        mock.patch.multiple(torch._C, create=True, **bindings),
        mock.patch.multiple(torch.cuda, **module),
        mock.patch.object(torch.cuda.graph, "default_capture_stream", None),
    ):
        try:
            yield
        finally:
            for state in (_captures, _pools, _allocating, _true_offsets):
                state.clear()
