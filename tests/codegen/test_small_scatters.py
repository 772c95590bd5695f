"""A small program's scatter, in loops that read their extents."""

import numpy as np
import pytest
from jax import lax

from jax_keel.codegen.shared import small_scatters
from jax_keel.ir import ops
from jax_keel.machine.target import host_target
from support.compare import assert_agrees
from support.graphs import graph_of
from support.kernels import run_kernel
from support.stock import on_stock

Numbers = lax.ScatterDimensionNumbers
# The shapes of the array, the indices and the updates, and the dimension numbers.
SHARED = {
    "elements": ((9,), (20, 1), (20,), Numbers((), (0,), (0,))),
    "pairs": ((5, 7), (3, 6, 2), (3, 6), Numbers((), (0, 1), (1, 0))),
    "short rows": ((6, 3), (11, 1), (11, 3), Numbers((1,), (0,), (0,))),
    "rows of vectors": ((6, 2, 16), (11, 1), (11, 2, 16), Numbers((1, 2), (0,), (0,))),
    "columns": ((16, 5), (4, 1), (4, 16), Numbers((1,), (1,), (1,))),
    "overlapping windows": ((7, 21), (9, 2), (9, 2, 16), Numbers((1, 2), (), (0, 1))),
    "axes of extent one": ((7, 4), (5, 1, 1), (5, 1, 1, 4), Numbers((2, 3), (), (0,))),
}
NEAR_MISSES = {
    "windows first": ((3, 6), (11, 1), (3, 11), Numbers((0,), (1,), (1,))),
    "a batch": ((3, 6), (3, 4, 1), (3, 4), Numbers((), (1,), (1,), (0,), (0,))),
    "many updates": ((9,), (2049, 1), (2049,), Numbers((), (0,), (0,))),
}


def prepare(scatter, dtype, shape, index_shape, update_shape, numbers):
    random = np.random.default_rng(0)
    x, updates = (random.integers(-9, 9, each).astype(dtype) for each in (shape, update_shape))
    arrays = x, random.integers(-1, 8, index_shape, dtype=np.int32), updates

    def function(x, indices, updates):
        return scatter(x, indices, updates + updates, numbers, mode="drop")

    graph = graph_of(function, *arrays)
    fusion = ops.Fusion(graph.parameters, [graph.results[0].type], [graph], roots=(len(graph.ops) - 1,))
    return small_scatters.schedule(fusion, host_target()), function, arrays


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize(("scatter", "dtype"), [(lax.scatter_add, np.float32), (lax.scatter, np.int8)])
def test_it_gives_stocks_results_and_stays_inside_its_buffers(name, scatter, dtype):
    kernel, function, arrays = prepare(scatter, dtype, *SHARED[name])
    assert_agrees(run_kernel(kernel, arrays, [(dtype, arrays[0].shape)])[0], on_stock(function, *arrays))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_scatters_are_left_to_their_family(name):
    assert prepare(lax.scatter_add, np.float32, *NEAR_MISSES[name])[0] is None
