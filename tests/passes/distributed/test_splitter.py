"""Keel's own splitting of ops: each rule gives stock's values, and moves no more than it must."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding, reshard
from jax.sharding import PartitionSpec as P

from jax_keel.passes.distributed.spmd import shardy
from support.meshes import assert_as_stock, mesh_of, run

X = np.random.default_rng(0).integers(-9, 9, (8, 12)).astype(np.float32)
ROWS = np.array([3, 3, 0, 7, 9, -1, 2, 3], np.int32)
SPECS = [P("a", "b"), P(("b", "a")), P(None, "a"), P()]


@pytest.fixture(autouse=True)
def without_shardy(monkeypatch):
    monkeypatch.setattr(shardy, "split", lambda *_: None)


def convolve(x, **keywords):
    return lambda w: lax.conv_general_dilated(x.reshape(8, 4, 3), w, (1,), "SAME", **keywords).sum(2) ** 2


def pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3), (1, 2), "SAME")


# Each also has ops that must not be cut along some dimension, though its extent stays the same.
PROGRAMS = {
    "shifts": lambda x: [
        lax.pad(x, 5.0, ((1, -1, 0), (0, 0, 0))),
        lax.rev(x, (1,)),
        lax.reduce_window(x, 0.0, lax.add, (3, 1), (1, 1), "SAME"),
        lax.reduce_window(x, 0.0, lax.add, (1, 1), (1, 1), ((0, 0), (1, -1))),
        jax.grad(lambda x: pool(x).sum())(x + np.arange(12) / 100),
        jnp.sort(x, 1),
        jnp.fft.fft(x / 100),
        jnp.concatenate([x, x[::2]]),
    ],
    "reductions": lambda x: [x.min(0), (x > 7).any(1), x.argmax(0), jnp.sign(x + 0.5).prod(1), lax.top_k(x, 2)[0]],
    "shapes": lambda x: [
        x.reshape(4, 2, 12),
        x.reshape(6, 16),
        x.reshape(2, 48).T,
        lax.bitcast_convert_type(x, np.uint8),
        x + lax.broadcasted_iota(np.float32, x.shape, 0) * lax.broadcasted_iota(np.float32, x.shape, 1),
        lax.dynamic_update_slice(x, lax.dynamic_slice(x, (x[0, 0].astype(int), 5), (2, 12)), (3, 4)),
    ],
    "products": lambda x: [
        x.T @ x,
        jnp.einsum("ij,ij->i", x, x),
        jax.grad(lambda w: convolve(x)(w).sum())(np.ones((2, 4, 2), np.float32)),
        jax.grad(lambda w: convolve(x, feature_group_count=2)(w).sum())(np.ones((2, 2, 2), np.float32)),
    ],
    "indexing": lambda x: [
        x[ROWS],
        jnp.take_along_axis(x, abs(x).astype(int), 1),
        x.at[abs(x[:, 0]).astype(int)].add(x),
        x.at[abs(x[:, 0]).astype(int)].max(x),
        jax.vmap(lambda row: row.at[abs(row).astype(int)].add(1))(x),
    ],
    "control": lambda x: [
        lax.cond(x.sum() > 0, lambda x: x.T @ x, lambda x: jnp.outer(x[0], x[1]), x),
        lax.scan(lambda total, row: (total + row, total), x[0], x),
        lax.optimization_barrier((x, x.T)),
    ],
}


@pytest.mark.parametrize("spec", SPECS[:3], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_ops_give_what_they_give_on_one_device(name, spec):
    found = run(mesh_of(a=2, b=2, reverse=True), PROGRAMS[name], (X, spec))
    for ours, expected in zip(found, jax.tree.leaves(jax.jit(PROGRAMS[name])(X)), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_a_sum_that_starts_from_more_than_zero_counts_its_start_once():
    (found,) = run(mesh_of(a=4), lambda x: lax.reduce(x, 5.0, lambda x, y: lax.add(x, y), (0,)), (X, P("a")))
    np.testing.assert_array_equal(found, X.sum(0) + 5)


def test_an_array_moves_from_any_sharding_to_any_other():
    moves = lambda x: [reshard(reshard(x, old) + 1, new) for old, new in itertools.permutations(SPECS, 2)]
    assert_as_stock(moves, (X, P()), a=2, b=2, explicit=True)


def test_each_device_holds_the_term_of_an_unreduced_sum_that_it_holds_on_stock():
    def function(x, y):
        both = jnp.dot(x, y, out_sharding=P(unreduced={"a", "b"}))
        return both + both, reshard(both, P(unreduced={"b"})), reshard(both, P("a"))

    def shards(platform):
        mesh = mesh_of(platform, a=2, b=2, explicit=True)
        results = run(mesh, function, (X, P(None, ("a", "b"))), (X.T, P(("a", "b"))))
        return [[np.asarray(shard.data).tolist() for shard in x.addressable_shards] for x in results]

    assert shards("keel") == shards("cpu")


def test_gspmds_annotations_are_followed_too():
    seen = []

    def function(x):
        total = jax.shard_map(lambda x: lax.psum(x, "a") * x, in_specs=P("a"), out_specs=P("a"))(x)
        jax.debug.callback(lambda y: seen.append(y.shape), total)
        return 2 * x, lax.with_sharding_constraint(total.T, P(None, ("b", "a")))

    with jax._src.config.use_shardy_partitioner(False):
        doubled, total = run(mesh := mesh_of(a=2, b=2), function, (X, P("a", "b")))
    assert seen == [X.shape]
    for found, expected, spec in (
        (doubled, 2 * X, P("a", "b")),
        (total, (np.tile(X[:4] + X[4:], (2, 1)) * X).T, P(None, ("b", "a"))),
    ):
        np.testing.assert_array_equal(found, expected)
        assert found.sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)


def test_a_data_parallel_gradient_gathers_nothing():
    loss = lambda w, x: jnp.tanh(pool(jax.nn.relu(x @ w))).mean()
    x = jax.device_put(X, NamedSharding(mesh_of(a=4), P("a")))
    text = jax.jit(jax.grad(loss)).lower(X.T, x).compile().as_text()
    assert text.count("all-reduce(") == 1 and "all-gather" not in text


@pytest.mark.parametrize("spec", [P("a", "b"), P(("b", "a"))])
def test_indices_reach_the_rows_of_a_table_where_those_lie(spec):
    table = np.concatenate([X, -X, X + 1, X * 0]).repeat(2, 1)
    rows, columns = np.array([31, 3, 3, 40, -1, 8, -50, 16], np.int32), np.arange(8, dtype=np.uint8) * 5

    def function(table, rows):
        found = [table[rows], table.at[rows].get(mode="fill"), table[rows, columns], table[rows[:, None], :3]]
        written = [table.at[rows].add(table[rows]), table.at[rows, columns].max(4), table.at[rows[2:]].set(7)]
        return [*found, *written, (table > 0)[rows], jnp.signbit(table[rows])]

    results = (run(mesh_of(side, a=2, b=2), function, (table, spec), (rows, P("a"))) for side in ("keel", "cpu"))
    *pairs, (signs, _) = zip(*results, strict=True)
    for found, expected in pairs:
        np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(signs, np.signbit(table[[31, 3, 3, 31, 31, 8, 0, 16]]))
