import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.graphs import checked_graph, find, names, unified_graph

X = np.arange(24, dtype=np.float32).reshape(4, 6) - 5


@pytest.mark.parametrize(
    ("function", "combiner"),
    [
        (jnp.sum, "add"),
        (jnp.prod, "multiply"),
        (jnp.max, "maximum"),
        (jnp.argmax, "argmax"),
        (lambda x: jnp.argmin(x.astype(int), 1), "argmin"),
        (lambda x: (x > 0).max(), "or"),
        (lambda x: lax.reduce(x, 0.0, lambda a, b: a + 2 * b, (0,)), None),
    ],
)
def test_reductions_name_their_combiner(function, combiner):
    assert find(unified_graph(function, X), "reduce")[0].combiner == combiner


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("function", "combiner"), [(lax.cumsum, "add"), (lax.cummax, "maximum"), (lax.cumlogsumexp, None)]
)
def test_cumulative_ops_are_recognised(function, combiner, reverse):
    (op,) = find(unified_graph(lambda x: function(x, 1, reverse), X), "cumulative")
    assert (op.dimension, op.reverse, op.combiner) == (1, reverse, combiner)


def test_pooling_is_a_reduction_over_windows():
    graph = unified_graph(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 3), (1, 2), "SAME"), X)
    assert [op.name for op in graph.ops if op.name != "constant"] == ["pad", "windows", "reduce"]
    assert find(graph, "windows")[0].result.shape == (4, 3, 3)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float16])
def test_bitcasts_between_widths_keep_the_bytes(dtype):
    narrow = X.view(dtype).reshape(4, 6, -1)
    assert "shift_right_logical" in names(checked_graph(lambda x: lax.bitcast_convert_type(x, dtype), X))
    assert "shift_left" in names(checked_graph(lambda x: lax.bitcast_convert_type(x, np.float32), narrow))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, empty: jnp.tanh(empty),
        lambda x, empty: empty.sum(0),
        lambda x, empty: empty.T @ empty,
        lambda x, empty: lax.pad(empty, 3.0, [(1, 1, 0), (0, 0, 0)]),
        lambda x, empty: lax.concatenate([empty, x], 0),
        lambda x, empty: lax.dynamic_update_slice(x, empty, (1, 0)),
    ],
)
def test_no_op_reads_an_empty_array(function):
    assert all(x.size for op in checked_graph(function, X, X[:0]).ops for x in op.operands)


def test_scalar_operands_are_broadcast():
    graph = checked_graph(lambda x, c: lax.select(c, lax.clamp(0.0, x, 3.0), x), X, np.True_)
    assert all(x.shape == X.shape for name in ("select", "clamp") for x in find(graph, name)[0].operands)


def test_dot_gets_operands_of_one_type():
    def function(x, y):
        return lax.dot(x, y, preferred_element_type=np.float32)

    (dot,) = find(checked_graph(function, X.astype(np.int8), X.T.astype(np.int8)), "dot_general")
    assert {x.dtype.name for x in dot.operands} == {"float32"}


def test_random_bits_are_one_op():
    counts = names(unified_graph(lambda key: jax.random.bits(key, (5,)), jax.random.PRNGKey(0)))
    assert counts["threefry2x32"] == 1
    assert "while" not in counts


def test_column_major_operands_become_transposes():
    x = np.random.default_rng(0).random((40, 50), np.float32)
    graph = checked_graph(lambda x: lax.linalg.qr(x, pivoting=True)[1], x)
    (call,) = find(graph, "custom_call")
    assert call.operands[0].shape == (40, 50)
    assert call.operand_layouts is None


def gcd(a, b):
    return lax.while_loop(lambda s: s[1] != 0, lambda s: (s[1], s[0] % s[1]), (a, b))[0]


def test_a_branch_in_a_combiner_becomes_a_select(keel):
    def function(x):
        return lax.reduce(x, -np.inf, lambda a, b: lax.cond(a > b, lambda: a, lambda: b), (1,))

    assert not find(unified_graph(function, X), "case")
    np.testing.assert_array_equal(jax.jit(function)(X), X.max(1))


def test_a_combiner_may_hold_a_loop(keel):
    x = np.array([[12, 18, 7], [8, 27, 14]], np.int32)
    for axis in (0, 1):
        np.testing.assert_array_equal(lax.reduce(x, 0, gcd, (axis,)), np.gcd.reduce(x, axis))
    pooled = lax.reduce_window(x, 0, gcd, (1, 2), (1, 1), "VALID")
    np.testing.assert_array_equal(pooled, np.gcd(x[:, 1:], x[:, :-1]))
    applied = jnp.asarray(x).at[:, np.array([0, 5, 1])].apply(lambda a: gcd(a, 6))
    np.testing.assert_array_equal(applied, [[6, 6, 7], [2, 3, 14]])
