"""The arithmetic that a model needs, and the most that the processor can do."""

import ctypes
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

_VECTOR_BYTES = {"AVX512": 64, "AVX2": 32}


def peak_flops():
    """Of float32 multiply-adds in registers, on torch's number of threads and with vectors as wide as torch's."""
    width = _VECTOR_BYTES.get(torch.backends.cpu.get_cpu_capability(), 16)
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", f"-DBYTES={width}"
        source = Path(__file__).with_name("peak.c")
        subprocess.run(["cc", *flags, source, "-o", f"{folder}/peak.so"], check=True)
        spin = ctypes.CDLL(f"{folder}/peak.so").spin
    spin.restype = ctypes.c_double

    def operations(_):
        return spin(ctypes.c_long(20_000_000), ctypes.byref(ctypes.c_float(0.5)))

    def rate():
        start = time.perf_counter()
        return sum(pool.map(operations, range(threads))) / (time.perf_counter() - start)

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        return max(rate() for _ in range(10))


def _attention(query, key, value, dropout=0.0, is_causal=False, *_, **__):
    scores = query.numel() // query[-1] * key[-2]
    return 2 * scores * (query[-1] + value[-1]) // (2 if is_causal else 1)


def _grouped_product(rows, weights, *_, **__):
    return 2 * rows.numel() * weights[-1]


def step_flops(model, batch):
    """Three times the products and convolutions of the forward pass, since each has two gradients."""
    aten = torch.ops.aten
    formulas = {
        aten._scaled_dot_product_flash_attention_for_cpu: _attention,
        aten._grouped_mm: _grouped_product,
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        model(**batch)
    return 3 * counter.get_total_flops()
