import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_keel
from support.graphs import find, graph_of, names
from support.stock import assert_same_bits

X = np.random.default_rng(0).integers(-3, 4, (100, 100)).astype(np.float32)


def repeated(step):
    return lambda a, x: lax.fori_loop(0, 6, lambda i, x: step(a, x, i), x)


def loops_round(name, function, *arguments):
    assert_same_bits(function, *arguments)
    return {kernel.loops for kernel in jax_keel.explain(function, *arguments).kernels if name in kernel.ops}


def test_a_kernel_that_makes_the_same_on_every_trip_runs_once():
    function = repeated(lambda a, x, i: jnp.sign(jnp.abs(a[:, None] - a) @ x))
    assert loops_round("abs", function, X[0], X) == {()}


@pytest.mark.parametrize(
    "step",
    [
        lambda a, x, i: jnp.abs(a[:, None] - a).at[i].set(x[0]),
        lambda a, x, i: jnp.sign(jnp.abs(a[:, None] - x[0]) @ x),
    ],
    ids=["overwritten", "changing"],
)
def test_other_kernels_stay_in_the_loop(step):
    assert () not in loops_round("abs", repeated(step), X[0], X)


@pytest.mark.parametrize(("dtype", "is_hoisted"), [("float32", True), ("bfloat16", False)])
def test_a_conversion_is_hoisted_unless_it_widens_narrow_floats(dtype, is_hoisted):
    function = repeated(lambda a, x, i: x * a.astype(x.dtype))
    with jax.enable_x64():
        (loop,) = find(graph_of(function, X.astype(jnp.dtype(dtype)), X.astype(float)), "while")
    assert ("convert" not in names(loop.body)) == is_hoisted


def test_a_kernel_that_may_never_end_stays_in_a_loop_that_may_never_run():
    def function(limit, step, x):
        def body(y):
            return y + lax.while_loop(lambda v: v < 10.0, lambda v: v + step, 0.0)

        return lax.while_loop(lambda y: y[0] < limit, body, x)

    assert loops_round("while", function, 1.0, 1.0, np.zeros(5000, np.float32)) == {(None,)}
