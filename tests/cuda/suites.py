"""Suites for the tests of `benchmarks.gpu_check`, whose workers import them."""

import contextlib
import os
import time


@contextlib.contextmanager
def unruly():
    spoiled = []

    def spoil():
        spoiled.append(True)
        raise RuntimeError("an illegal memory access")

    yield {
        "spoils": spoil,
        "after that": lambda: 1 / (not spoiled),
        "crashes": lambda: os._exit(7),
        "hangs": lambda: time.sleep(3600),
        "time: gpt": lambda: {"ours": 0.001, "eager": 0.004, "compiled": 0.002},
    }


@contextlib.contextmanager
def on_emulator():
    """Here autograd has a thread for the device, as it has on a GPU."""
    from benchmarks.gpu_check import suite  # the other suite's workers start much sooner without torch
    from tests.cuda.emulator import emulated

    with emulated({}, backward_threads=True), suite.open_suite() as checks:
        yield checks
