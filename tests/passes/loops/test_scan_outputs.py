import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel.passes.loops.outputs import blank_scan_outputs
from support.graphs import find, graph_of

X = np.ones((100, 3), np.float32)


def is_filled(function):
    return not find(blank_scan_outputs(graph_of(function, X)), "fusion")


def loop(first, last, step):
    return lambda x: lax.fori_loop(first, last, lambda i, out: step(x, i, out), jnp.zeros_like(x))


@pytest.mark.parametrize("reverse", [False, True])
def test_outputs_that_are_wholly_overwritten_are_not_filled(reverse):
    assert not is_filled(lambda x: lax.scan(lambda c, row: (c + row, c), x[0], x, reverse=reverse)[1])


@pytest.mark.parametrize(
    "function",
    [
        loop(0, 99, lambda x, i, out: out.at[i].set(x[i])),
        loop(1, 101, lambda x, i, out: lax.dynamic_update_index_in_dim(out, x[i], i, 0)),
        loop(0, 100, lambda x, i, out: out.at[i, 0].set(x[i, 0])),
        loop(0, 100, lambda x, i, out: out.at[i].add(x[i])),
        loop(0, 100, lambda x, i, out: out.at[i // 2].set(x[i])),
    ],
    ids=["short", "shifted", "one-column", "read", "repeated"],
)
def test_an_array_that_keeps_or_reads_a_zero_is_filled(function):
    assert is_filled(function)
