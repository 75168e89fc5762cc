"""The primitives, one family to a file, each with all of its rules.

Rules refer to each other across families, so they import this package as `p` and look names up late.
"""

from functrace.primitives.activations import *
from functrace.primitives.arithmetic import *
from functrace.primitives.attention import *
from functrace.primitives.bits import *
from functrace.primitives.collectives import *
from functrace.primitives.conversion import *
from functrace.primitives.convolution import *
from functrace.primitives.cross import *
from functrace.primitives.cumulative import *
from functrace.primitives.decompositions import *
from functrace.primitives.determinants import *
from functrace.primitives.dropout import *
from functrace.primitives.fourier import *
from functrace.primitives.grouped_products import *
from functrace.primitives.grouping import *
from functrace.primitives.indexing import *
from functrace.primitives.logic import *
from functrace.primitives.lookups import *
from functrace.primitives.losses import *
from functrace.primitives.markers import *
from functrace.primitives.matmul import *
from functrace.primitives.matrices import *
from functrace.primitives.normalization import *
from functrace.primitives.pooling import *
from functrace.primitives.printing import *
from functrace.primitives.random import *
from functrace.primitives.reduction import *
from functrace.primitives.reproducible import *
from functrace.primitives.slicing import *
from functrace.primitives.solves import *
from functrace.primitives.sorting import *
from functrace.primitives.threefry import *
from functrace.primitives.transcendental import *
from functrace.primitives.views import *
