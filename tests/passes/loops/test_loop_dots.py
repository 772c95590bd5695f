"""Products that a loop only accumulates become one dot after it, and a dot computes only the part that is read."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel.ir.verifier import Level, verify
from jax_keel.machine.target import host_target
from jax_keel.passes.loops.products import defer_loop_dots
from jax_keel.passes.simplify.narrowing import narrow
from support.graphs import find, graph_of
from support.stock import assert_close, assert_same_bits, on_keel


def integers(*shape):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(np.float32)


def dots_in_loops(function, *arguments):
    graph = defer_loop_dots(graph_of(function, *arguments), host_target())
    verify(graph, Level.NATIVE, "loop_dots")
    return sum(op.name == "dot_general" for body in graph.bodies()[1:] for op in body.ops)


def test_the_weight_gradients_of_a_recurrent_net_leave_its_loop():
    def loss(weights, xs):
        def cell(h, x):
            h = jnp.tanh(x @ weights[0] + h @ weights[1])
            return h, h

        return (lax.scan(cell, jnp.ones((8, 40)), xs)[1] ** 2).sum()

    arguments = (integers(30, 40) / 20, integers(40, 40) / 20), integers(9, 8, 30)
    assert dots_in_loops(jax.grad(loss), *arguments) == 3
    assert_close(jax.grad(loss), *arguments)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("left", [lambda x: x, jnp.abs], ids=["stacked", "computed"])
def test_rows_of_both_operands_stay_paired(left, reverse):
    def function(total, xs, ys):
        def step(carry, row):
            total, y = carry[0], carry[1] + row[1]
            return (total + (left(row[0]).T @ y).T, y), None

        return lax.scan(step, (total, ys[0]), (xs, ys), reverse=reverse)[0]

    arguments = integers(70, 60), integers(5, 4, 60), integers(5, 4, 70)
    assert dots_in_loops(function, *arguments) == 0
    assert_same_bits(function, *arguments)


def test_stacks_that_are_read_in_opposite_orders_stay_paired():
    def function(total, xs, ys):
        return lax.fori_loop(0, 6, lambda t, total: total + xs[t].T @ ys[5 - t], total)

    arguments = integers(60, 70), integers(6, 4, 60), integers(6, 4, 70)
    assert dots_in_loops(function, *arguments) == 0
    assert_same_bits(function, *arguments)


def test_a_sum_that_the_loop_reads_stays():
    def function(total, xs):
        return lax.scan(lambda total, x: (total + x.T @ x, total[0]), total, xs)

    assert dots_in_loops(function, integers(60, 60), integers(6, 4, 60)) == 1


def test_no_stack_is_made_that_dwarfs_the_loop():
    def function(total, x):
        return lax.fori_loop(0, 1000, lambda t, total: total + (x + t).T @ x, total)

    assert dots_in_loops(function, integers(60, 60), integers(4, 60)) == 1


def test_a_dot_computes_only_the_slice_that_is_read():
    def function(x, y):
        return lax.slice(jnp.einsum("mbk,bkn->bmn", x, y), (1, 2, 3), (3, 20, 30), (1, 2, 1))

    arguments = integers(20, 3, 17), integers(3, 17, 31)
    graph = narrow(graph_of(function, *arguments))
    verify(graph, Level.NATIVE, "narrow_dots")
    assert [op.result.shape for op in find(graph, "dot_general")] == [(2, 9, 27)]
    assert_same_bits(function, *arguments)


def test_a_dot_with_several_readers_stays_whole():
    graph = narrow(graph_of(lambda x: jnp.split(x @ x, 2), integers(20, 20)))
    assert [op.result.shape for op in find(graph, "dot_general")] == [(20, 20)]


@pytest.mark.parametrize("dtype, trips", [(np.uint8, 256), (np.uint8, 300), (np.uint16, 300)])
def test_a_counter_that_wraps_does_not_visit_each_row_once(dtype, trips):
    def total(x, y):
        def step(carry, _):
            i, total = carry
            left, right = (lax.dynamic_index_in_dim(z, i, keepdims=False) for z in (x, y))
            return (i + 1, total + left.T @ right), None

        return lax.scan(step, (dtype(0), jnp.zeros((64, 64))), length=trips)[0][1]

    (x, y), rows = integers(2, trips, 4, 64), np.arange(trips).astype(dtype)
    np.testing.assert_array_equal(on_keel(total, x, y), np.einsum("tbi,tbj->ij", x[rows], y[rows]))
