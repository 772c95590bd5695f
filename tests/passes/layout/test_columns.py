import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel.ir.verifier import CANONICAL, verify
from jax_keel.passes.layout import columns
from support.graphs import find, graph_of, names
from support.stock import assert_close, assert_same_bits


def array(*shape):
    """Small whole numbers, so that every order of a sum is exact."""
    return np.random.default_rng(0).integers(-2, 3, shape).astype(np.float32)


def mixed(column):
    return jnp.roll(column, 1, 0) - column


def blank(x):
    return jnp.zeros_like(x).at[:, :2].set(x[:, :2])


def loop(step=lambda x, k: mixed(x[:, k]), trips=7):
    return lambda x: lax.fori_loop(0, trips, lambda k, x: x.at[:, k + 1].set(jnp.clip(step(x, k), -2, 2)), x)


def within(function):
    """Neither an argument nor a result is the array."""
    return lambda x: jax.tree.map(lambda y: (y[1:], y.sum(0)), function(blank(x)))


def filling(*arguments):
    return within(loop(*arguments))


def arnoldi(x, k):
    return x @ jnp.sign(mixed(x[:, k]) @ x)


def transposed(function, *arguments):
    graph = columns.carry_columns_first(graph_of(function, *arguments))
    verify(graph, CANONICAL, "columns")
    return graph


def carried(function, *arguments):
    return [x.shape for x in find(transposed(function, *arguments), "while")[0].results if x.rank > 1]


def with_previous_column(x):
    def step(k, state):
        x, previous = state
        return lax.dynamic_update_slice(x, mixed(previous), (0, k)), lax.dynamic_slice(x, (0, k + 1), (200, 1))

    return lax.fori_loop(0, 7, step, (x, x[:, :1]))


def two_arrays(x):
    def step(k, state):
        x, y = state
        return x.at[:, k].set(y[:, k + 1]), y.at[:, k].set(mixed(x[:, k + 1]) + jnp.sign(x @ (x.T @ y)[k]))

    return lax.fori_loop(0, 7, step, (x, jnp.ones_like(x)))


TRANSPOSED = {
    "a stencil": (filling(), (200, 8), [(8, 200)]),
    "products": (filling(arnoldi), (200, 8), [(8, 200)]),
    "short rows behind the axis": (filling(), (200, 8, 3), [(8, 200, 3)]),
    "a product in a branch": (
        filling(lambda x, k: lax.cond(k % 2 == 0, arnoldi, lambda x, k: x[:, k], x, k)),
        (200, 8),
        [(8, 200)],
    ),
    "products in an inner loop": (
        filling(lambda x, k: lax.fori_loop(0, k, lambda _, v: jnp.sign(x @ (v @ x)), x[:, k])),
        (200, 8),
        [(8, 200)],
    ),
    "a column that is carried too": (within(with_previous_column), (200, 8), [(8, 200), (200, 1)]),
    "two arrays": (within(two_arrays), (200, 8), [(8, 200), (8, 200)]),
}


@pytest.mark.parametrize("name", TRANSPOSED)
def test_an_array_that_is_filled_by_columns_is_carried_transposed(name):
    function, shape, wanted = TRANSPOSED[name]
    assert carried(function, array(*shape)) == wanted
    assert_same_bits(function, array(*shape))


def test_a_loop_starts_from_a_part_of_the_array_that_another_has_filled():
    function = within(lambda x: loop(arnoldi)(jnp.pad(loop()(x)[:, 6:], ((0, 0), (0, 6)))))
    loops = find(transposed(function, array(200, 8)), "while")
    assert [x.shape for each in loops for x in each.results if x.rank > 1] == [(8, 200), (8, 200)]
    assert_same_bits(function, array(200, 8))


def swapped(x):
    return lax.fori_loop(0, 7, lambda k, c: (c[0].at[:, k].set(mixed(c[1][:, k])), c[0]), (x, jnp.ones_like(x)))


def made_anew(x):
    return lax.fori_loop(0, 7, lambda k, y: x.at[:, k].set(mixed(y[:, 7 - k])), jnp.ones_like(x))


def by_pairs(x):
    step = lambda k, x: lax.dynamic_update_slice(x, mixed(lax.dynamic_slice(x, (0, k), (200, 2))), (0, k + 1))
    return lax.fori_loop(0, 6, step, x)


def with_free_axes_crossed(x):
    def step(k, x):
        product = jnp.einsum("ijk,j->ik", x, x[..., k].sum(0))
        return x.at[..., k].set(mixed(x[..., k]) * jnp.sign(product.sum(1)))

    return lax.fori_loop(0, 7, step, x)


KEPT = {
    "short columns": (filling(), (100, 8)),
    "long rows behind the axis": (filling(), (200, 8, 16)),
    "rows that never mix": (filling(lambda x, k: -x[:, k]), (200, 8)),
    "an argument": (lambda x: loop()(x).sum(0), (200, 8)),
    "a result": (lambda x: loop()(blank(x)), (200, 8)),
    "a map reads it afterwards": (lambda x: -loop()(blank(x)), (200, 8)),
    "another loop goes on with it": (within(lambda x: loop(arnoldi)(loop()(x))), (200, 8)),
    "a row is read": (filling(lambda x, k: mixed(x[:, k]) + x[k].sum()), (200, 8)),
    "a map of the whole": (filling(lambda x, k: mixed(abs(x).max(1))), (200, 8)),
    "an inner loop changes it": (filling(lambda x, k: loop(trips=k)(x)[:, k]), (200, 8)),
    "it becomes another carry": (within(swapped), (200, 8)),
    "each trip makes it anew": (within(made_anew), (200, 8)),
    "two columns at once": (within(by_pairs), (200, 8)),
    "a product whose axes would change places": (within(with_free_axes_crossed), (20, 20, 8)),
}


@pytest.mark.parametrize("name", KEPT)
def test_other_arrays_stay_as_they_are(name):
    function, shape = KEPT[name]
    assert set(carried(function, array(*shape))) == {shape}


def test_a_fresh_array_that_only_a_product_reads_is_never_transposed():
    def function(v, weights):
        return loop(arnoldi)(jnp.zeros((200, 8)).at[:, 0].set(v)) @ weights

    assert names(transposed(function, array(200), array(8)))["transpose"] == 0
    assert_same_bits(function, array(200), array(8))


def test_gmres_keeps_its_basis_transposed():
    def solve(b):
        return jax.scipy.sparse.linalg.gmres(lambda u: 4 * u - jnp.roll(u, 1, 0) - jnp.roll(u, 1, 1), b, restart=10)[0]

    shapes = [x.shape for loop in find(transposed(solve, array(16, 12)), "while") for x in loop.results]
    assert (11, 16, 12) in shapes and (16, 12, 11) not in shapes
    assert_close(solve, array(16, 12))
