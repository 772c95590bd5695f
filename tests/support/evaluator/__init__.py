"""What a graph computes, in plain NumPy, at any level from the one that is read to the one that is scheduled.

A compiler has some freedom: the order of a sum, whether a product is rounded before it is added, the last bits of
`exp`. So each element comes with a bound on how far a right result can lie from it. See `Bounded`.

The evaluator shares no code with the compiler. Each module enters its ops in one table, by name.
"""

import numpy as np

from support.evaluator import contractions, control, folds, handlers, maps, views  # noqa: F401
from support.evaluator.bounded import Bounded
from support.evaluator.table import run


def evaluate(graph, arguments):
    """A `Bounded` for each of the graph's results."""
    with np.errstate(all="ignore"):
        return run(graph, [Bounded(argument) for argument in arguments])
