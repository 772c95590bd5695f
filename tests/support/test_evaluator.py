"""The bounds are wide enough for any right compiler, and no wider than they need be."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.compare import assert_agrees
from support.evaluator import evaluate
from support.generator.check import require_within
from support.graphs import raw_graph, unified_graph
from support.stock import on_stock

F32 = np.float32
X, Y = np.random.default_rng(0).standard_normal((2, 6, 20), F32)


def evaluated(function, *arguments, graph=raw_graph):
    return evaluate(graph(function, *arguments), arguments)


@pytest.mark.parametrize("graph", [raw_graph, unified_graph])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: jax.nn.softmax(x @ y.T),
        lambda x, y: jax.grad(lambda x: jnp.tanh(x * y + x).sum())(x),
        lambda x, y: lax.conv(x[None, None], y[:2, :3][None, None], (1, 2), "SAME"),
        lambda x, y: jnp.sort(x, 1).cumsum(0).at[jnp.array([1, 1, 9])].add(y[:3]),
        lambda x, y: jnp.fft.irfft(jnp.fft.rfft(x) * y[:, :11]),
        lambda x, y: jnp.linalg.solve(x[:3, :3] + 9 * jnp.eye(3), y[:3]),
        lambda x, y: jnp.linalg.qr(x)[1],
        lambda x, y: lax.scan(lambda c, row: (c * 0.5 + row, c), x[0], y)[1],
        lambda x, y: jax.random.uniform(jax.random.key(3), x.shape) - y,
    ],
)
def test_stock_lies_within_bounds_that_are_tight(function, graph):
    (expected,) = evaluated(function, X, Y, graph=graph)
    require_within("stock", [on_stock(function, X, Y)], [expected])
    assert np.median(expected.errors) <= 2e-3 * np.median(abs(expected.value))


def test_whole_numbers_and_special_values_are_exact():
    x = F32([[1, 2, -3], [np.inf, 1, 1], [np.inf, -np.inf, 0], [0, -0.0, 0]])
    sums, negated = evaluated(lambda x: ((x * 2).sum(1), -x), x)
    assert sums.error is None and negated.error is None
    assert_agrees([sums.value, negated.value], [F32([0, np.inf, np.nan, 0]), -x])


def test_a_product_may_be_rounded_or_not():
    x = F32(1 + 2**-12)
    (found,) = evaluated(lambda x, y: x * x - y, x, x * x)
    assert found.value == 0 and 2**-24 <= found.error < 2**-22


def test_a_sum_that_cancels_has_the_error_of_its_terms():
    (found,) = evaluated(lambda x: x.sum(1), F32([[1e8, 0.1, -1e8], [0.1, 0.2, 0.3]]))
    assert found.error[0] > 0.1 and found.error[1] < 1e-6


def test_only_what_depends_on_a_near_tie_is_unsettled():
    x, y = F32([0.1, 0.1]), F32([F32(0.1) * F32(0.1), 1])
    (found,) = evaluated(lambda x, y: (x * x - y < 0).astype(int) + 1, x, y)
    assert found.error.tolist() == [np.inf, 0] and found.value[1] == 2


@pytest.mark.parametrize(("first", "is_exact"), [(1.0, True), (0.9, False)])
def test_products_that_a_loop_sums_are_exact_only_if_every_order_is(first, is_exact):
    def function(rows):
        return lax.scan(lambda total, x: (total + x.T @ x, None), np.full((3, 3), first, "f"), rows)[0]

    rows = np.arange(36, dtype=np.float32).reshape(6, 2, 3)
    (found,) = evaluate(raw_graph(function, rows), [rows])
    assert (found.error is None) == is_exact and found.errors.max() < 0.1
