"""What each process of a job runs for test_processes.py: `job_programs.py FOLDER NAMES...`, by `support.jobs`.

Every check compares with NumPy, and holds on the stock CPU too unless it uses something of Keel's.
"""

import hashlib
import os
import runpy
import signal
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_keel
from jax_keel.bridge import wire
from support import jobs

FOLDER, *NAMES = jobs.join()
RANK, DEVICES = jax.process_index(), jax.device_count()
MESH, ROWS = Mesh(jax.devices(), ("x",)), P("x")
rng = np.random.default_rng(0)


def whole_numbers(*shape, dtype=np.float32):
    return rng.integers(-4, 5, shape).astype(dtype)


def place(array, *spec, mesh=MESH):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P(*spec)), array.__getitem__)


def check(found, expected, tolerance=0):
    assert found.shape == np.shape(expected)
    for shard in found.addressable_shards:
        ours, theirs = (np.asarray(x).astype(np.complex128) for x in (shard.data, np.asarray(expected)[shard.index]))
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def per_device(function, spec=ROWS, mesh=MESH):
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))


total = per_device(lambda x: lax.psum(x, "x"))


def topology():
    assert [device.process_index for device in jax.devices()] == sorted(x.process_index for x in jax.devices())
    assert jax.local_devices() == [device for device in jax.devices() if device.process_index == RANK]
    assert jax.local_device_count() == int(os.environ.get("JAX_KEEL_DEVICES") or os.environ["JAX_NUM_CPU_DEVICES"])
    assert jax.default_backend() == "cpu" and {device.slice_index for device in jax.devices()} == {0}
    assert (jnp.arange(3) + RANK).device == jax.local_devices()[0]
    ranks = multihost_utils.process_allgather(np.int32(RANK))
    assert ranks.tolist() == list(range(jax.process_count()))
    assert multihost_utils.broadcast_one_to_all(np.float32(RANK + 7)) == 7
    multihost_utils.sync_global_devices("topology")
    own = np.full((jax.local_device_count(), 2), RANK, np.int32)
    array = jax.make_array_from_process_local_data(NamedSharding(MESH, P("x")), own, (DEVICES, 2))
    assert int(array.sum()) == 2 * sum(device.process_index for device in jax.devices())


def collectives():
    """The large array takes several rounds, and on three processes each adds up a share."""
    x, large = whole_numbers(DEVICES, DEVICES, 3), whole_numbers(DEVICES, 1_600_001)
    ring = [(n, (n + 1) % DEVICES) for n in range(DEVICES)]

    def program(arrays):
        x, large = arrays[0][0], arrays[1][0]
        mixed = lax.psum((large, x.astype(np.int32), x * 1j, x.astype(jnp.bfloat16), large[:5000]), "x")
        moved = [
            lax.pmax(x, "x"),
            lax.all_gather(x, "x"),
            lax.psum_scatter(x, "x"),
            lax.all_to_all(x, "x", 0, 0),
            lax.ppermute(x, "x", ring[1:]),
            lax.fori_loop(0, DEVICES + 1, lambda _, x: lax.ppermute(x, "x", ring), x),
            lax.axis_index("x"),
        ]
        return [y[None] for y in (*mixed, *moved)]

    shifted = np.roll(x, 1, 0)
    alike = [large.sum(0), x.sum(0), x.sum(0) * 1j, x.sum(0), large.sum(0)[:5000], x.max(0), x]
    expected = [*[np.stack([y] * DEVICES) for y in alike], x.sum(0), x.swapaxes(0, 1)]
    expected += [shifted * (np.arange(DEVICES) != 1)[:, None, None], shifted, np.arange(DEVICES)]
    for pair in zip(per_device(program)([place(x, "x"), place(large, "x")]), expected, strict=True):
        check(*pair)
    check(
        jax.pmap(lambda x: lax.psum(x, "i"), "i")(np.ones(jax.local_device_count())),
        [DEVICES] * jax.local_device_count(),
    )


def overlap():
    """The first bucket crosses while the process's only thread waits in a callback, which the second bucket needs."""

    def await_bucket(x):
        deadline = time.monotonic() + 60
        while sum(wire._shifts.values()) == before:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return x

    def program(x):
        early = x * 2
        return lax.psum(early, "x") + lax.psum(jax.pure_callback(await_bucket, x, x), "x")

    x, before = whole_numbers(DEVICES, 300_000), sum(wire._shifts.values())
    check(per_device(program)(place(x, "x")), [3 * x.sum(0)] * DEVICES)


def same_bits():
    for size in (100, 100_000):
        sums = total(place(rng.standard_normal((DEVICES, size), np.float32), "x"))
        (digest,) = {hashlib.sha256(np.asarray(shard.data)).digest() for shard in sums.addressable_shards}
        multihost_utils.assert_equal(np.frombuffer(digest, np.uint8))


def groups():
    """On two processes of two devices. The groups that cross loop unequally often, and the others stay within one."""
    mesh = Mesh(np.reshape(jax.devices(), (2, 2))[::-1], ("far", "near"))

    def program(x):
        x = lax.fori_loop(0, 1 + 2 * lax.axis_index("near"), lambda _, x: lax.psum(x, "far"), x)
        return x + lax.psum(x, "near")

    x = whole_numbers(2, 2)
    sums = np.stack([x.sum(0) * [1, 4]] * 2)
    spec = P("far", "near")
    check(per_device(program, spec, mesh)(place(x, *spec, mesh=mesh)), sums + sums.sum(1, keepdims=True))


def some_processes():
    """On three processes, of which the first has no part in it."""
    mesh, x = Mesh(jax.devices()[1:], ("x",)), whole_numbers(2, 3)
    array = jax.make_array_from_callback(x.shape, NamedSharding(mesh, P("x")), x.__getitem__, x.dtype)
    check(per_device(lambda x: lax.psum(x, "x"), mesh=mesh)(array), [x.sum(0)] * 2)


def training():
    """Data-parallel with several buckets, and tensor-parallel. Launches run ahead of Python."""
    weights = [rng.standard_normal((384, 384), np.float32) / 20 for _ in range(6)]
    x = rng.standard_normal((12 * DEVICES, 384), np.float32)

    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return (x * x).mean()

    step = jax.jit(lambda ws, x: [w - 5 * g for w, g in zip(ws, jax.grad(loss)(ws, x))], donate_argnums=0)
    expected = [w.astype(np.float64) for w in weights]
    for _ in range(3):
        values = [x]
        for w in expected:
            values.append(np.tanh(values[-1] @ w))
        gradient = 2 * values[-1] / x.size
        for w, before, after in reversed([*zip(expected, values, values[1:])]):
            inner = gradient * (1 - after**2)
            gradient = inner @ w.T
            w -= 5 * before.T @ inner
    for specs, batch in (([()] * 6, ["x"]), ([(None, "x"), ("x",)] * 3, [])):
        found, placed = [place(w, *spec) for w, spec in zip(weights, specs)], place(x, *batch)
        for _ in range(3):
            found = step(found, placed)
        for pair in zip(found, expected):
            check(*pair, tolerance=2e-6)


def halos():
    def step(_, u):
        above = lax.ppermute(u[-1:], "x", [(n, n + 1) for n in range(DEVICES - 1)])
        below = lax.ppermute(u[:1], "x", [(n + 1, n) for n in range(DEVICES - 1)])
        u = jnp.concatenate([above, u, below])
        return u[:-2] + u[2:] - u[1:-1]

    def whole_step(u, pad):
        u = pad(u, ((1, 1), (0, 0)))
        return u[:-2] + u[2:] - u[1:-1]

    u = expected = whole_numbers(4 * DEVICES, 5)
    for _ in range(5):
        expected = whole_step(expected, np.pad)
    check(per_device(lambda u: lax.fori_loop(0, 5, step, u))(place(u, "x")), expected)
    check(jax.jit(lambda u: lax.fori_loop(0, 5, lambda _, u: whole_step(u, jnp.pad), u))(place(u, "x")), expected)


def embedding():
    table, ids = whole_numbers(600, 8), rng.integers(0, 600, 6 * DEVICES).astype(np.int32)
    ids[:3] = 0, 599, 599

    def sparse(table, ids):
        return table.at[ids].add(-0.25 * jax.grad(lambda rows: (rows**2).sum())(table[ids]))

    def dense(table, ids):
        return table - 0.25 * jax.grad(lambda table: (table[ids] ** 2).sum())(table)

    expected = table.copy()
    np.add.at(expected, ids, -0.5 * table[ids])
    for step in (sparse, dense):
        arguments = place(table, "x"), place(ids, "x")
        compiled = jax.jit(step, donate_argnums=0).lower(*arguments).compile()
        assert not any("[600,8]" in line for line in compiled.as_text().splitlines() if " all-" in line)
        check(compiled(*arguments), expected)


def callbacks():
    x, seen = whole_numbers(DEVICES, 2), []

    def program(x):
        jax.debug.callback(seen.append, lax.psum(x, "x"))
        return lax.psum(jax.pure_callback(lambda x: np.asarray(jnp.asarray(x) * 2), x, x), "x")

    check(per_device(program)(place(x, "x")), [2 * x.sum(0)] * DEVICES)
    jax.effects_barrier()
    assert [y.tolist() for y in seen] == [[x.sum(0).tolist()]] * jax.local_device_count()


def failing_alike():
    """A job goes on after an error that all its processes have met."""
    x = place(np.arange(DEVICES, dtype=np.float32), "x")
    with pytest.raises(Exception, match="ZeroDivisionError"):
        per_device(lambda x: lax.psum(jax.pure_callback(lambda x: 1 / 0, x, x), "x"))(x).block_until_ready()
    with jax_keel.options(check_nans=True), pytest.raises(FloatingPointError):
        per_device(lambda x: x / x)(x)
    check(total(x), [sum(range(DEVICES))] * DEVICES)


def sink():
    """One leaf of each batch is whole in every process. The loader spreads the other, with collectives of its own."""
    batches = whole_numbers(7, 2 * DEVICES, 3)

    def step(state, batch, control):
        whole, spread = batch
        return (state[0] + whole.sum(0), state[1] + spread), (whole * spread).sum()

    loader = ((x, jax.device_put(x + 1, NamedSharding(MESH, P("x")))) for x in batches)
    loop = jax_keel.sink(step, (np.zeros(3, np.float32), place(batches[0] * 0, "x")), loader, sink_size=4)
    assert np.concatenate(list(loop)).tolist() == (batches * (batches + 1)).sum((1, 2)).tolist()
    check(loop.state[0], batches.sum((0, 1)))
    check(loop.state[1], (batches + 1).sum(0))


def example():
    train = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "data_parallel.py"))["train"]
    alone = train(300, jax.local_devices()[:1])
    # Predicting the mean would give 1.4.
    assert alone < 0.5 and train(300, jax.devices()) == pytest.approx(alone, rel=1e-3)


def through_jit():
    """On the stock CPU."""
    x, w = whole_numbers(2 * DEVICES, 3), whole_numbers(3)
    local = jax_keel.jit(lambda w, x: ((x @ w) ** 2).sum())
    loss = jax.shard_map(lambda *both: lax.psum(local(*both), "x"), mesh=MESH, in_specs=(P(), P("x")), out_specs=P())
    check(jax.jit(jax.grad(loss))(place(w), place(x, "x")), 2 * x.T @ x @ w)
    with pytest.raises(RuntimeError, match="Set JAX_KEEL_AS_CPU=1"):
        jax.devices("keel")


def _checkpoint():
    import orbax.checkpoint as ocp

    return ocp.StandardCheckpointer(), f"{FOLDER}/checkpoint", np.arange(24, dtype=np.float32).reshape(12, 2)


def save():
    checkpointer, path, table = _checkpoint()
    checkpointer.save(path, {"table": place(table, "x") * 2})
    checkpointer.wait_until_finished()


def restore():
    checkpointer, path, table = _checkpoint()
    check(checkpointer.restore(path, {"table": place(table * 0, "x")})["table"], table * 2)


def _others_go_on(last):
    x = total(place(np.ones(DEVICES, np.float32), "x")).block_until_ready()
    if RANK == jax.process_count() - 1:
        time.sleep(0.3)
        last()
    else:
        total(x).block_until_ready()


def dying():
    _others_go_on(lambda: os.kill(os.getpid(), signal.SIGKILL))


def raising():
    _others_go_on(lambda: 1 / 0)


def interrupted():
    """The first gets Ctrl-C while it waits for the second, which comes to the collective after that one too late."""
    x = total(place(np.ones(DEVICES, np.float32), "x")).block_until_ready()
    if RANK:
        while not os.path.exists(f"{FOLDER}/interrupted"):
            time.sleep(0.05)
        total(total(x)).block_until_ready()
    else:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            total(x).block_until_ready()
        finally:
            open(f"{FOLDER}/interrupted", "w").close()


def out_of_step():
    """Of three processes, the last skips a launch with the second, which fails before its collective."""
    if RANK == 0:
        return
    mesh = Mesh(jax.devices()[1:], ("x",))
    x = place(np.ones(2, np.float32), "x", mesh=mesh)
    program = per_device(lambda x: lax.psum(jax.pure_callback(lambda x: x * (1 // (2 - RANK)), x, x), "x"), mesh=mesh)
    if RANK == 2:
        with pytest.raises(Exception, match="ZeroDivisionError"):
            program(x).block_until_ready()
        program = per_device(lambda x: lax.psum(x, "x"), mesh=mesh)
    with pytest.raises(Exception, match="is in another collective than this one"):
        program(x).block_until_ready()


for name in NAMES:
    globals()[name]()
    print("passed", name, flush=True)
