"""What must work on Windows, checked by taking away what it lacks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs GCC and glibc")
def test_the_torch_fallback_and_the_cuda_backend_need_nothing_of_posix(tmp_path):
    tmp_path.chmod(0o777)  # as Windows reports every folder
    done = subprocess.run(
        [sys.executable, "-m", "tests.backends.without_posix"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"FUNCTRACE_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
