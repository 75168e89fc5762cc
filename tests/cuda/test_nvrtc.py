import subprocess
import sys

from tests.cuda.compiling import needs_nvrtc

FIRST_USE = """
from concurrent.futures import ThreadPoolExecutor
from functrace.backends.cuda import nvrtc

sources = [f'extern "C" __global__ void k{n}(float *x) {{ *x = 1; }}' for n in range(2)]
with ThreadPoolExecutor(2) as pool:
    assert all(x.cubin for x in pool.map(nvrtc.compile_source, sources, [90, 90]))
"""


@needs_nvrtc
def test_two_threads_can_be_the_first_to_compile():
    result = subprocess.run([sys.executable, "-c", FIRST_USE], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
