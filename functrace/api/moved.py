"""The names by which pickles of earlier releases know functions that have moved."""

import sys

from functrace.api import caches, debugging
from functrace.jitting import module

sys.modules.update(
    {
        "functrace.api.execution": caches,
        "functrace.api.modules": module,
        "functrace.api.observed": debugging,
        "functrace.api.printing": debugging,
    }
)
