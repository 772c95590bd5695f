"""Every op, by family. A class is the one definition of an op, and a function in lower case makes a free-standing one.

Names and attributes are StableHLO's, with its structs opened into their fields. An attribute never repeats a result's
extents, so an op can be cut along an axis by changing its types alone.
"""
# ruff: noqa: F403

from jax_keel.ir.graph import Control as Control
from jax_keel.ir.graph import Parameter as Parameter
from jax_keel.ir.ops.calls import *
from jax_keel.ir.ops.collectives import *
from jax_keel.ir.ops.control import *
from jax_keel.ir.ops.folds import *
from jax_keel.ir.ops.foreign import *
from jax_keel.ir.ops.indexing import *
from jax_keel.ir.ops.kernels import *
from jax_keel.ir.ops.linear_algebra import *
from jax_keel.ir.ops.maps import *
from jax_keel.ir.ops.products import *
from jax_keel.ir.ops.sources import *
from jax_keel.ir.ops.views import *
