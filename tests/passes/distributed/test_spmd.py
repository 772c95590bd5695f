"""Programs whose shardings are left to the compiler give stock's values and shardings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, reshard
from jax.sharding import PartitionSpec as P

from jax_keel.passes.distributed import spmd
from jax_keel.passes.distributed.spmd import shardy
from support.meshes import assert_as_stock, devices, mesh_of, run

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((8, 12), np.float32), RNG.standard_normal((12, 8), np.float32)
ROWS = RNG.integers(-2, 10, 8, np.int32)
ARGUMENTS = ((X, P("a", "b")), (W, None), (ROWS, P("a")))


def loss(w, x):
    return -jax.nn.log_softmax(jnp.tanh(x @ w))[:, 0].mean()


def partly_manual(x, w, rows):
    body = lambda x: lax.psum(x @ x.T, "a") + lax.axis_index("a")
    return 2 * jax.shard_map(body, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})(x)


PROGRAMS = {
    "gradient": lambda x, w, rows: jax.grad(loss)(w, x),
    "reductions": lambda x, w, rows: (x.sum(), x.max(0), x.argmax(1), lax.top_k(x, 3)),
    "halos": lambda x, w, rows: (
        jnp.roll(x, 3, 0),
        x[::-1],
        lax.reduce_window(x, 0.0, lax.add, (3, 3), (1, 1), "SAME"),
    ),
    "regrouping": lambda x, w, rows: (x.reshape(6, 16), x.reshape(12, 8), x.reshape(-1)),
    "uneven": lambda x, w, rows: ((x[:7, :5] - 9).max(), x[:7, :5] @ w[:5, :3]),
    "indexing": lambda x, w, rows: (x[rows], x.at[rows].add(w.T)),
    "loops": lambda x, w, rows: lax.while_loop(lambda x: abs(x).sum() > 3, lambda x: x / 2, x),
    "lapack": lambda x, w, rows: [jnp.linalg.svd(y, compute_uv=False) for y in (x, x.reshape(8, 2, 6))],
    "random": lambda x, w, rows: x + jax.random.uniform(jax.random.key(0, impl="rbg"), x.shape),
    "constraint": lambda x, w, rows: (lax.with_sharding_constraint(2 * x, P("b", "a")), x),
    "partly_manual": partly_manual,
    "complex_constants": lambda x, w, rows: ((x * (1 + 2j)).sum(0), x + np.arange(12) * 1j),
    "nonzero": lambda x, w, rows: jnp.nonzero(x > 1, size=3),
}


@pytest.fixture(params=["shardy", "keel"])
def splitter(request, monkeypatch):
    """Has that one split the ops, and no other."""
    if request.param == "keel":
        monkeypatch.setattr(shardy, "split", lambda *_: None)
    elif jax.__version_info__ < (0, 12):
        pytest.skip("Shardy splits nothing before jax 0.12")
    else:
        monkeypatch.setattr(spmd, "split_ops", lambda *_: pytest.fail("Shardy did not split the program"))
    jax.clear_caches()


@pytest.mark.parametrize("name", PROGRAMS)
def test_automatic_axes_agree_with_stock(name, splitter):
    assert_as_stock(PROGRAMS[name], *ARGUMENTS, a=2, b=2)


@pytest.mark.parametrize("size", [2, 4])
def test_tensor_parallel_layers_agree_with_stock_on_explicit_axes(size):
    def step(x, up, down):
        forward = lambda up, down: jnp.dot(jax.nn.relu(x @ up), down, out_sharding=P()).sum()
        return jax.value_and_grad(forward, (0, 1))(up, down)

    assert_as_stock(step, (X, P()), (W, P(None, "a")), (X, P("a")), a=size, explicit=True)


def test_a_sum_may_stay_unreduced_until_it_is_needed():
    def function(x, w):
        terms = jnp.dot(x, w, out_sharding=P(unreduced={"a"}))
        return reshard(terms + terms, P())

    (found,) = run(mesh_of(a=4, explicit=True), function, (X, P(None, "a")), (W, P("a")))
    np.testing.assert_allclose(found, 2 * X @ W, atol=1e-5)


@pytest.mark.parametrize("is_manual", [False, True])
def test_a_callback_runs_once_on_the_whole_array(is_manual):
    seen = []

    def function(x):
        if is_manual:
            x = jax.shard_map(lambda x: x + 0, in_specs=P("a"), out_specs=P("a"))(x)
        return x + jax.pure_callback(lambda y: seen.append(y.shape) or np.flip(y), jax.typeof(X), 2 * x)

    (found,) = run(mesh_of(a=4), function, (X, P("a")))
    np.testing.assert_array_equal(found, X + np.flip(2 * X))
    assert seen == [X.shape]


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_partitioned_callback_runs_once_on_each_shard(in_loop):
    seen = []

    def function(x):
        jax.debug.callback(lambda y, total: seen.append((y.tolist(), total.shape)), 2 * x, x.sum(), partitioned=True)
        return x

    run(
        mesh_of(a=2), (lambda x: lax.fori_loop(0, 1, lambda _, x: function(x), x)) if in_loop else function, (X, P("a"))
    )
    assert sorted(seen) == sorted((half.tolist(), ()) for half in np.split(2 * X, 2))


def test_a_callback_runs_in_an_eager_shard_map():
    flip = lambda x: jax.pure_callback(lambda y: jnp.flip(y, 0), jax.ShapeDtypeStruct(x.shape, x.dtype), x)
    with jax.set_mesh(mesh_of(a=2)):
        found = jax.shard_map(flip, in_specs=P("a"), out_specs=P("a"))(jax.device_put(X, P("a")))
    np.testing.assert_array_equal(found, X.reshape(2, 4, 12)[:, ::-1].reshape(8, 12))


def test_an_inspection_is_told_the_sharding_that_stock_tells():
    def specs(platform):
        seen = []
        look = lambda x: jax.debug.inspect_array_sharding(x, callback=lambda sharding: seen.append(sharding.spec)) or x
        run(mesh_of(platform, a=2, b=2), lambda x: look(look(look(x).T + 1).sum(1)), (X, P("a", "b")))
        return sorted(map(str, seen))

    assert specs("keel") == specs("cpu") and len(set(specs("keel"))) == 3


def test_a_function_with_its_own_partitioner_runs_the_code_that_it_gives():
    def partition(mesh, operands, results):
        assert operands[0].sharding.spec == P("a", "b")
        rows, whole = NamedSharding(mesh, P("a")), NamedSharding(mesh, P())
        return mesh, lambda x: (jnp.cumsum(x, 1), lax.psum(x.sum(), "a")), (rows, whole), (rows,)

    sums = custom_partitioning(lambda x: (x, x[0, 0]))
    sums.def_partition(partition=partition, sharding_rule="i j -> i j, ")
    found = run(mesh_of(a=2, b=2, reverse=True), lambda x: jax.tree.map(jnp.negative, sums(x)), (X, P("a", "b")))
    np.testing.assert_allclose(found[0], -X.cumsum(1), atol=1e-5)
    np.testing.assert_allclose(found[1], -X.sum(), atol=1e-5)


def test_an_executable_shows_its_collectives():
    x = jax.device_put(X, NamedSharding(mesh_of(a=2), P("a")))
    assert "all-reduce" in jax.jit(jnp.sum).lower(x).compile().as_text()


def test_each_shard_is_donated_in_place():
    sharding = NamedSharding(mesh_of(a=4), P("a"))
    x = jax.device_put(X, sharding)
    addresses = lambda x: [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]
    before = addresses(x)
    y = jax.jit(lambda x: x + 1, donate_argnums=0, out_shardings=sharding)(x)
    assert x.is_deleted() and addresses(y) == before
    np.testing.assert_array_equal(y, X + 1)


def test_a_serialised_executable_keeps_its_devices_and_shardings():
    mesh = mesh_of(a=2, reverse=True)
    x = jax.device_put(X, NamedSharding(mesh, P("a")))
    stored = serialize_executable.serialize(jax.jit(lambda x: x - x.mean(0)).lower(x).compile())
    client, order = devices("keel")[0].client, list(mesh.devices)
    found = serialize_executable.deserialize_and_load(*stored, backend=client, execution_devices=order)(x)
    assert found.sharding.is_equivalent_to(x.sharding, 2)
    np.testing.assert_allclose(found, X - X.mean(0), atol=1e-6)


def test_a_program_runs_on_the_device_of_its_arguments():
    last = devices("keel")[3]
    y = jnp.negative(jax.device_put(jax.device_put(X, devices("keel")[1]), last))
    assert y.devices() == {last} and last.memory_stats()["bytes_in_use"] >= X.nbytes
    np.testing.assert_array_equal(y, -X)
