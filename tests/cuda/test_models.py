"""Whole training steps on the emulated GPU. NVRTC compiles all their kernels when the tests end."""

import pytest

from tests.cuda import on_gpu_models


@pytest.mark.parametrize("name", on_gpu_models.CHECKS)
def test_a_step_matches_eager(name, gpu):
    on_gpu_models.CHECKS[name](gpu.device)
    assert gpu.launched
