import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.graphs import assert_same_bits, checked_graph, find, graph_of, names, run_on_stock

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 5
ROW = np.arange(8, dtype=np.float32)
SPECIALS = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 2.25, -4.0], np.float32)


def work(graph):
    """The ops that are more than constants and their broadcasts."""
    return {name: n for name, n in names(graph).items() if name not in ("constant", "broadcast_in_dim")}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 1 / 1 - 0,
        lambda x: -jnp.negative(x),
        lambda x: jnp.maximum(x, -jnp.inf),
        lambda x: jnp.where(jnp.arange(4) < 9, x, 0),
        lambda x: x.transpose(1, 2, 0)[:, None].transpose(3, 1, 0, 2)[:, 0],
        lambda x: x.reshape(6, 4).reshape(2, 3, 4),
        lambda x: jnp.flip(jnp.flip(x, 1), 1),
        lambda x: jnp.concatenate([x[:, :1], x[:, 1:]], 1),
        lambda x: jnp.concatenate([x + 1, x, x + 2])[2:4],
        lambda x: jnp.pad(x, 2)[2:-2, 2:-2, 2:-2],
        lambda x: x.view(np.int32).view(np.float32),
        lambda x: lax.complex(x, x + 1).real,
        lambda x: lax.cond(jnp.int32(3) > 2, lambda: x, lambda: x + 1),
        lambda x: lax.switch(5, [jnp.sin, lambda y: y], x),
        lambda x: lax.fori_loop(0, 9, lambda _, y: y, x),
    ],
)
def test_roundabout_identities_vanish(function):
    assert not checked_graph(function, X).ops


def test_adding_zero_stays_since_it_changes_negative_zero():
    assert work(graph_of(lambda x: x + 0.0, SPECIALS)) == {"add": 1}


def test_only_powers_of_two_become_reciprocals():
    assert work(graph_of(lambda x: (x / 8, x / 3), X)) == {"multiply": 1, "divide": 1}


@pytest.mark.parametrize("exponent", [0.0, 1.0, 2.0, 3.0, 4.0, -1.0, 0.5])
def test_small_powers_keep_their_special_values(exponent):
    graph = graph_of(lambda x: lax.pow(x, np.float32(exponent)), SPECIALS)
    assert "power" not in names(graph)
    with np.errstate(all="ignore"):
        expected = np.power(SPECIALS, np.full(7, exponent, np.float32))
    assert_same_bits(run_on_stock(graph, SPECIALS), expected)


def test_equal_ops_are_merged_but_not_across_a_checkpoint():
    assert names(graph_of(lambda x: jnp.sin(x) * jnp.sin(x), X))["sine"] == 1
    graph = graph_of(jax.value_and_grad(lambda x: jax.checkpoint(lambda y: jnp.sin(jnp.sin(y)))(x).sum()), X)
    assert names(graph)["sine"] == 3


def test_maps_run_before_broadcasts():
    (tanh,) = find(graph_of(lambda x: jnp.tanh(jnp.broadcast_to(x, (100, 8)) * 2), ROW), "tanh")
    assert tanh.result.shape == (8,)


@pytest.mark.parametrize(
    "function",
    [
        lambda: jnp.eye(3) * 0.1,
        lambda: (jnp.arange(5) * 7 // 2 % 3) << 30,
        lambda: lax.shift_right_logical(jnp.array([-8, 8]), 1) + (jnp.array([-8, 8]) >> 1),
        lambda: jnp.array([1.5, -2.5, 100]).astype(np.int8),
        lambda: jnp.arange(6).reshape(2, 3).T[::-1, 1:].astype(jnp.bfloat16) / 3,
    ],
)
def test_small_constants_fold(function):
    assert not work(checked_graph(function))


@pytest.mark.parametrize(
    "function",
    [
        lambda: lax.div(jnp.array([1, -(2**31)]), jnp.array([0, -1])),
        lambda: jnp.array([1, 2]) << jnp.array([40, 1]),
        lambda: jnp.array([1e20, -1e20]).astype(np.int32),
        lambda: jnp.float32(1e-30) * jnp.float32(1e-10),
        lambda: jnp.sin(jnp.arange(1000.0)),
    ],
)
def test_edge_cases_and_large_arrays_are_left_to_kernels(function):
    assert work(graph_of(function))


@pytest.mark.parametrize("index", [-9, -1, 0, 7, 8])
@pytest.mark.parametrize("method", ["set", "add", "max"])
def test_scatter_of_one_index_is_an_update_that_drops_what_is_outside(index, method):
    graph = checked_graph(lambda x, i: getattr(x.at[i], method)(30.0), ROW, np.int32(index))
    assert "scatter" not in names(graph)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32])
def test_gather_of_one_index_is_a_clamped_slice(dtype):
    graph = checked_graph(lambda x, i: jnp.take(x, i, axis=1, mode="clip"), X, np.array([100], dtype))
    assert "gather" not in names(graph)


@pytest.mark.parametrize("axes", [(0, 0, 0), (1, 0, 0), (2, 0, 1)])
def test_scatter_of_one_index_a_row_is_a_select(axes):
    x = np.arange(27, dtype=np.float32).reshape(3, 3, 3)
    function = jax.vmap(lambda row, i, u: row.at[i].add(u), axes)
    assert "scatter" not in names(checked_graph(function, x, np.array([1, 5, -1], np.int32), x[0]))


@pytest.mark.parametrize("chosen", [False, True])
def test_conditional_update_selects_only_the_window(chosen):
    def function(x, i, c):
        return jnp.where(c, lax.dynamic_update_slice(x, jnp.ones(2), (i,)), x)

    graph = checked_graph(function, ROW, np.int32(7), np.bool_(chosen))
    assert max(op.result.size for op in find(graph, "select")) == 2


@pytest.mark.parametrize(
    ("first", "test", "step", "trips"),
    [
        (0, lambda i: i < 10, 1, 10),
        (1, lambda i: i <= 19, 3, 7),
        (20, lambda i: i > 2, -2, 9),
        (-3, lambda i: 5 > i, 1, 8),
    ],
)
def test_counted_loops_know_their_trips(first, test, step, trips):
    def function(x):
        return lax.while_loop(lambda s: test(s[0]), lambda s: (s[0] + step, s[1] + s[0]), (first, x))

    assert find(checked_graph(function, ROW), "while")[0].trip_count == trips


def test_unsigned_counter_may_count_down():
    def function(x):
        return lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] + np.uint8(255), s[1] + 1), (np.uint8(128), x))

    assert find(graph_of(function, ROW), "while")[0].trip_count == 128


def test_counter_that_may_wrap_is_not_counted():
    def function(x):
        return lax.while_loop(lambda s: s[0] < 127, lambda s: (s[0] + 10, s[1] + (s[0] < 0)), (jnp.int8(1), x))

    assert find(checked_graph(function, ROW), "while")[0].trip_count is None


def test_counter_bounds_remove_index_guards():
    def function(x):
        return lax.fori_loop(1, 8, lambda i, y: y.at[i].add(y[i - 1]), x)

    assert "select" not in names(checked_graph(function, ROW))


def test_index_that_can_be_negative_keeps_its_guard():
    def function(x):
        return lax.fori_loop(0, 8, lambda i, y: y.at[i].add(y[i - 1]), x)

    assert names(checked_graph(function, ROW))["select"] == 1


def test_invariants_are_hoisted_but_large_broadcasts_are_not():
    def function(x, w):
        return lax.fori_loop(0, 9, lambda _, y: y + (jnp.abs(w)[:, None] - w[None]), x)

    w = np.arange(100, dtype=np.float32) - 9
    body = find(checked_graph(function, np.zeros((100, 100), np.float32), w), "while")[0].regions[1]
    assert "abs" not in names(body)
    assert names(body)["subtract"] == 1


def test_callback_is_not_hoisted_from_a_loop_that_may_not_run():
    def function(x, n):
        return lax.fori_loop(0, n, lambda _, y: y + jax.pure_callback(np.sin, x, x), x)

    assert "custom_call" in names(find(graph_of(function, ROW, 0), "while")[0].regions[1])


def test_dead_carries_go_through_nested_loops():
    def inner(state):
        return lax.while_loop(lambda s: s[0] % 8 < 7, lambda s: (s[0] + 1, jnp.sin(s[1])), state)

    def function(n, x):
        return lax.while_loop(lambda s: s[0] < 30, lambda s: inner((s[0] + 1, s[1])), (n, x))[0]

    graph = checked_graph(function, np.int32(0), ROW)
    assert "sine" not in names(graph)
    assert [len(op.operands) for op in find(graph, "while")] == [1, 1]


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_short_loops_are_unrolled(trips):
    def function(x):
        return lax.while_loop(lambda s: s[0] < trips, lambda s: (s[0] + 1, s[1].at[s[0]].mul(3)), (0, x))

    assert "while" not in names(checked_graph(function, ROW))


@pytest.mark.parametrize("index", [0, 1, 2])
def test_case_takes_and_gives_only_what_it_must(index):
    def function(i, x, y):
        return lax.switch(i, [lambda a, b, c, n=n: (a + n * c, b) for n in range(3)], x, y, jnp.ones(8))

    (case,) = find(checked_graph(function, np.int32(index), ROW, X), "case")
    assert (len(case.operands), len(case.results)) == (2, 1)


def test_effects_survive_in_loops_and_branches_without_results():
    def function(x):
        lax.cond(x[0] > 0, lambda: jax.debug.print("a"), lambda: None)
        lax.cond(True, lambda: jax.debug.print("b", ordered=True), lambda: None)
        lax.fori_loop(0, 1, lambda i, _: jax.debug.print("{}", i), None)
        lax.while_loop(lambda y: y[0] > 1, lambda y: (jax.debug.print("c"), y)[1], x)

    assert names(graph_of(function, ROW))["custom_call"] == 4


def test_long_chains_do_not_recurse():
    def function(i):
        for _ in range(1500):
            i = lax.max(lax.add(i, i), i)
        return i

    assert names(graph_of(function, np.int32(1)))["add"] == 1500


def test_random_numbers_of_any_shape_are_counted_by_one_iota():
    def draw(key):
        return jax.random.bits(key, (30, 1, 20, 3))

    key = np.array([0, 1], np.uint32)
    assert [op.result.shape for op in find(graph_of(draw, key), "iota")] == [(1800,)]
