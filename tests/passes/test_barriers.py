"""`optimization_barrier` orders, and nothing is merged, fused or contracted across it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.lax import optimization_barrier as barrier

from jax_keel.driver import session
from jax_keel.plan.memory import lay_out
from support.graphs import find, graph_of, names
from support.interpreter import fused
from support.stock import assert_same_bits, on_keel

X = np.random.default_rng(0).random(1000, np.float32)


def difference_of_squares(a, b):
    return barrier(a * a) - barrier(b * b)


@pytest.mark.parametrize("size", [3, 1000])
def test_a_product_is_rounded_before_it(size):
    np.testing.assert_array_equal(on_keel(difference_of_squares, X[:size], X[:size]), 0)


@pytest.mark.parametrize("batch", [None, 16])
def test_a_loop_in_registers_rounds_there_too(batch):
    def loop(a, b):
        return lax.fori_loop(0, 50, lambda i, total: total + abs(difference_of_squares(a + i, b + i)), a * 0)

    function, x = (loop, X[:3]) if batch is None else (jax.vmap(loop), X[: 30 * batch].reshape(batch, 30))
    assert "while" not in names(fused(function, x, x, tiny=True))
    np.testing.assert_array_equal(on_keel(function, x, x), 0)


def test_it_ends_a_kernel():
    assert names(fused(lambda x: jnp.cos(barrier(jnp.sin(x))), X))["fusion"] == 2


def test_an_operand_whose_result_is_unused_is_not_computed():
    graph = graph_of(lambda x: barrier((jnp.sin(x), jnp.cos(x)))[1], X)
    assert "sine" not in names(graph) and len(find(graph, "optimization_barrier")[0].operands) == 1


def test_what_reads_one_result_waits_for_all_operands():
    log = []

    def note(name, size, x):
        record = lambda _: (log.append(name), np.zeros(size, np.float32))[1]
        return jax.pure_callback(record, jax.ShapeDtypeStruct((size,), np.float32), x)

    def function(x, y):
        large, y = barrier((note("first", 100_000, x), jnp.sin(y)))
        return large + note("second", 1, y.reshape(100, -1))

    on_keel(function, np.float32(1), np.ones(100_000, np.float32))
    assert log == ["first", "second"]


def planned(function, *arguments):
    graphs = []
    session.observers.append(lambda stage, graph, _: graphs.append(graph))
    try:
        on_keel(function, *arguments)
    finally:
        session.observers.pop()
    return lay_out(graphs[-1], {}, threads=4)


def test_streams_do_not_run_its_two_sides_at_once():
    def function(x, y, separate):
        x, y = separate((lax.fori_loop(0, 10_000, lambda _, x: jnp.sin(x[::-1]), x), y))
        return x, lax.fori_loop(0, 10_000, lambda _, y: jnp.cos(y[::-1]), y)

    arguments = X[:500], X[:500]
    assert {step.stream for step in planned(lambda x, y: function(x, y, tuple), *arguments).steps} != {0}
    assert {step.stream for step in planned(lambda x, y: function(x, y, barrier), *arguments).steps} == {0}


def test_it_copies_nothing():
    assert not any(step.is_copy for step in planned(lambda x: sum(barrier((x, x * 3))) + x, X).steps)


def test_an_array_is_updated_on_one_side_and_read_on_the_other():
    def function(x):
        old, same = barrier((x * 2, x * 2))
        return old.at[3:7].set(1.0), same[::-1], barrier(x), barrier(jnp.ones(4))

    assert_same_bits(function, X)


def test_one_inside_a_comparator_or_a_combiner_is_harmless():
    assert_same_bits(lambda x: lax.reduce(x, np.float32(0), lambda a, b: jnp.maximum(*barrier((a, b))), (0,)), X)
