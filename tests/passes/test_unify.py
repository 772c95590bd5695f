import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from graphs import checked_graph, find, names, unified_graph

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
    graph = checked_graph(lambda x: lax.linalg.lu(x)[0], np.random.default_rng(0).random((40, 50), np.float32))
    (call,) = find(graph, "custom_call")
    assert call.operands[0].shape == (40, 50)
    assert "operand_layouts" not in call.attributes
