import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from support.meshes import assert_as_stock, devices, mesh_of, run

X = np.random.default_rng(0).integers(-4, 5, (16, 8, 4)).astype(np.float32)
ALL = P(("a", "b"))


def ring(axes):
    size = lax.axis_size(axes)
    return [(i, (i + 1) % size) for i in range(size)]


COLLECTIVES = {
    "psum": lax.psum,
    "pmax": lax.pmax,
    "pmin": lax.pmin,
    "all_gather": lambda x, axes: lax.all_gather(x, axes, axis=1),
    "all_gather_tiled": lambda x, axes: lax.all_gather(x, axes, axis=2, tiled=True),
    "reduce_scatter": lambda x, axes: lax.psum_scatter(x, axes, scatter_dimension=1, tiled=True),
    "all_to_all": lambda x, axes: lax.all_to_all(x, axes, 2, 1, tiled=True),
    "ring": lambda x, axes: lax.ppermute(x, axes, ring(axes)),
    "one_pair": lambda x, axes: lax.ppermute(x, axes, [(1, 0)]),
    "index": lambda x, axes: x + lax.axis_index(axes).astype(x.dtype),
    "empty": lambda x, axes: jnp.concatenate([x, lax.psum(x[:, :0], axes)], axis=1),
}


def mapped(body, spec=ALL):
    return lambda x: jax.shard_map(body, in_specs=spec, out_specs=spec, check_vma=False)(x)


def every_collective(axes, dtype=np.float32, names=COLLECTIVES):
    return mapped(lambda x: [COLLECTIVES[name](x.astype(dtype), axes) for name in names])


@pytest.mark.parametrize(("a", "b", "axes"), [(2, 1, "a"), (1, 4, "b"), (2, 2, "a"), (2, 2, "b"), (2, 2, ("a", "b"))])
def test_each_collective_agrees_with_stock(a, b, axes):
    assert_as_stock(every_collective(axes), (X, ALL), a=a, b=b)


def test_devices_need_not_be_in_order():
    assert_as_stock(every_collective("a"), (X, ALL), a=2, b=2, reverse=True)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "bfloat16", "float16", "complex64"])
def test_any_type_is_summed_and_moved(dtype):
    names = ["psum", "reduce_scatter", "all_to_all", "ring"] + ([] if dtype == "complex64" else ["pmax"])
    assert_as_stock(every_collective("b", dtype, names), (abs(X), ALL), a=1, b=4)


def test_groups_may_be_listed_by_index():
    groups = [[3, 0], [1, 2]]
    body = lambda x: (lax.all_gather(x, "b", axis_index_groups=groups), lax.psum(x, "b", axis_index_groups=groups))
    assert_as_stock(mapped(body), (X, ALL), a=1, b=4)


def test_broadcast_sends_the_source_to_its_group():
    from jax_keel.ir import dtypes, ops
    from jax_keel.passes.distributed.collectives import lower_collectives

    send = lambda x: ops.CollectiveBroadcast([x], [x.type], replica_groups=((2, 0, 1),)).result
    (call,) = lower_collectives(ops.build([(dtypes.F32, (3,))], send), 4).ops
    senders = iter(call.senders)
    sent = {device: None if (at := next(senders)) < 0 else group[at] for group in call.groups for device in group}
    assert sent == {0: 2, 1: 2, 2: 2, 3: None}


def test_large_arrays_are_split_over_threads_and_added_in_device_order():
    x = np.random.default_rng(1).standard_normal((4, 4 * 70_001), np.float32)
    body = lambda x: (lax.psum(x, "a"), lax.psum_scatter(x, "a", scatter_dimension=1, tiled=True))
    total, scattered = run(mesh_of(a=4), mapped(body, P("a")), (x, P("a")))
    expected = x[0] + x[1] + x[2] + x[3]
    np.testing.assert_array_equal(total, [expected] * 4)
    np.testing.assert_array_equal(np.ravel(scattered), expected)


def test_halo_exchange_runs_inside_loops():
    def relax(x):
        above = lax.ppermute(x[-1:], "a", ring("a"))
        below = lax.ppermute(x[:1], "a", [(j, i) for i, j in ring("a")])
        padded = jnp.concatenate([above, x, below])
        return (padded[:-2] + padded[2:] + 2 * x) / 4

    def body(x):
        x = lax.fori_loop(0, 7, lambda _, x: relax(x), x)
        return lax.while_loop(lambda x: lax.psum(abs(x).sum(), "a") > 20, lambda x: relax(x) / 2, x)

    for size in (2, 4):
        assert_as_stock(mapped(body, P("a")), (X, P("a")), a=size)


def test_pmap_agrees_with_numpy():
    normalise = jax.pmap(lambda x: x - lax.pmean(x, "i"), "i", devices=devices("keel"))
    np.testing.assert_allclose(normalise(X[:4]), X[:4] - X[:4].mean(0))


def test_a_collective_that_one_device_skips_is_an_error_not_a_hang():
    body = lambda x: lax.cond(lax.axis_index("a") == 2, lambda: x, lambda: lax.psum(x, "a"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="collective that the others never reach"):
        jax.block_until_ready(run(mesh_of(a=4), mapped(body, P("a")), (X, P("a"))))


def test_an_error_on_one_device_ends_all_and_the_next_launch_works():
    def check(index, flag):
        if index == 3 and flag:
            raise ValueError("device three objects")
        return np.float32(1)

    @jax.jit
    def function(x, flag):
        def body(x):
            one = jax.pure_callback(check, jax.ShapeDtypeStruct((), np.float32), lax.axis_index("a"), flag)
            return lax.psum(x * one, "a")

        return jax.shard_map(body, mesh=mesh, in_specs=P("a"), out_specs=P(), check_vma=False)(x)

    mesh = mesh_of(a=4)
    x = jax.device_put(X, NamedSharding(mesh, P("a")))
    with pytest.raises(jax.errors.JaxRuntimeError, match="device three objects"):
        function(x, True).block_until_ready()
    np.testing.assert_array_equal(function(x, False), X.reshape(4, 4, 8, 4).sum(0))


@pytest.mark.parametrize("reduce", [lax.psum, lax.pmax])
def test_groups_may_differ_in_size(reduce):
    function = jax.pmap(lambda x: reduce(x, "i", axis_index_groups=[[3, 0, 1], [2]]), "i", devices=devices("keel"))
    expected, fold = X[:4].copy(), np.sum if reduce is lax.psum else np.max
    expected[[0, 1, 3]] = fold(X[[0, 1, 3]], axis=0)
    np.testing.assert_array_equal(function(X[:4]), expected)


@pytest.mark.parametrize("size", [1, 4])
def test_asynchronous_collectives_give_what_the_plain_ones_do(size):
    def body(x):
        keywords = {"psum": {}, "all_gather": {}, "psum_scatter": {"tiled": True}, "ppermute": {"perm": ring("a")}}
        starts = [getattr(jax._src.lax.parallel, f"{name}_start")(x, "a", **more) for name, more in keywords.items()]
        plain = [getattr(lax, name)(x, "a", **more) for name, more in keywords.items()]
        return x + sum(abs(start.done() - y).sum() for start, y in zip(starts, plain))

    function = jax.jit(jax.shard_map(body, mesh=mesh_of(a=size), in_specs=P("a"), out_specs=P("a")))
    compiled = function.lower(X).compile()
    np.testing.assert_array_equal(compiled(X), X)
    assert "collective-permute(" in compiled.as_text()
