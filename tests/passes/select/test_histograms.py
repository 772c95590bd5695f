import numpy as np
import pytest

from jax_keel.machine.target import host_target
from jax_keel.passes.select import select
from support.graphs import find, graph_of
from support.stock import assert_same_bits

rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("method", "shape", "count", "dtype"),
    [("add", (7,), 300_003, np.int32), ("add", (90, 16), 20_000, np.float32), ("max", (5, 3), 90_001, np.float32)],
)
def test_many_updates_of_a_small_array_go_in_blocks(method, shape, count, dtype):
    def function(x, at, updates):
        return getattr(x.at[at], method)(updates)

    x, updates = (rng.integers(-900, 9, (rows, *shape[1:])).astype(dtype) for rows in (shape[0], count))
    at = rng.integers(1, shape[0] + 2, count, dtype=np.int32)
    assert find(select(graph_of(function, x, at, updates), host_target()), "scatter")[0].input_batching_dims == (0,)
    assert_same_bits(function, x, at, updates)


@pytest.mark.parametrize(
    ("shape", "count", "blocks"),
    [((9,), 1 << 21, 64), ((9,), 1 << 18, 8), ((1 << 14,), 1 << 18, 2), ((20_000,), 1 << 18, 1), ((9, 4), 1 << 19, 8)],
)
def test_single_elements_get_as_many_blocks_as_the_sizes_allow(shape, count, blocks):
    arguments = np.zeros(shape, np.int32), np.zeros(count, np.int32), np.zeros((count, *shape[1:]), np.int32)
    (scatter,) = find(select(graph_of(lambda x, at, y: x.at[at].add(y), *arguments), host_target()), "scatter")
    assert (scatter.result.shape[0] if scatter.input_batching_dims else 1) == blocks
