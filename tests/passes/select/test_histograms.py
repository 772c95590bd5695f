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
