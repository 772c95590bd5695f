"""The table from an op's name to its meaning, and the loop that runs a graph by it."""

import numpy as np

from support.evaluator.bounded import Bounded, moved

# Each is `function(op, *operands)`, and gives a `Bounded` or a list of them.
MEANINGS = {}
# The ops whose meaning takes arrays of any shapes that broadcast.
ELEMENTWISE = set()


def meaning(*names, elementwise=False):
    def enter(function):
        MEANINGS.update(dict.fromkeys(names, function))
        ELEMENTWISE.update(names if elementwise else ())
        return function

    return enter


def run(graph, arguments, *, checks_types=True):
    values = dict(zip(graph.parameters, arguments, strict=True))
    for op in graph.ops:
        found = MEANINGS[op.name](op, *[values[operand] for operand in op.operands])
        for result, x in zip(op.results, [found] if isinstance(found, Bounded) else found, strict=True):
            if checks_types and (x.shape != result.shape or x.dtype != result.dtype.numpy):
                raise TypeError(f"{op!r} gives {x.dtype}{list(x.shape)}, but is declared to give {result}.")
            values[result] = x
    return [values[result] for result in graph.results]


def apply(region, arguments):
    """A region on scalars, applied to each element of arrays that broadcast."""
    shape = np.broadcast_shapes(*[x.shape for x in arguments])
    if all(op.name in ELEMENTWISE and not op.results[0].shape for op in region.ops):
        return [x.broadcast_to(shape) for x in run(region, arguments, checks_types=False)]
    arguments = [x.broadcast_to(shape) for x in arguments]
    rows = [run(region, [x[at] for x in arguments]) for at in np.ndindex(shape)]
    if not rows:
        return [Bounded(np.zeros(shape, result.dtype.numpy)) for result in region.results]
    return [moved(lambda *scalars: np.reshape(scalars, shape), *column) for column in zip(*rows)]
