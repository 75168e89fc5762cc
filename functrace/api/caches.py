"""`clear_caches`."""

from functrace import backends
from functrace.jitting.cache import clear_all_caches
from functrace.runtime.executables import compiled, derived
from functrace.runtime.kernel_choice import site_of
from functrace.staging.stage import FRONTEND


def clear_caches() -> None:
    """Forget every trace and compiled program, and free pooled memory. Kernels stay cached on disk."""
    clear_all_caches()
    derived.cache_clear()
    FRONTEND.clear_caches()
    compiled.cache_clear()
    site_of.cache_clear()
    backends.release_memory()
