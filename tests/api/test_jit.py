import gc
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jax_keel
from support import meshes

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
W = np.linspace(0, 1, 9, dtype=np.float32).reshape(3, 3)
CALL = "@keel_run_program"


@pytest.fixture(autouse=True)
def on_the_stock_device():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def layer(w, x):
    return jnp.tanh(x @ w).sum()


def text(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text()


def assert_close(actual, expected):
    jax.tree.map(lambda a, e: np.testing.assert_allclose(a, e, rtol=1e-5, atol=1e-5), actual, expected)


TRANSFORMATIONS = {
    "alone": (1, lambda f: f),
    "inside jit": (1, lambda f: jax.jit(lambda w, x: 2 * f(w + 1, x))),
    "inside itself": (1, lambda f: jax_keel.jit(lambda w, x: 2 * f(w + 1, x))),
    "grad": (2, jax.value_and_grad),
    "jvp": (1, lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x))),
    "hessian": (2, jax.hessian),
    "vmap": (1, lambda f: jax.vmap(f, (None, 0))),
    "scan": (1, lambda f: lambda w, x: jax.lax.scan(lambda c, row: (c + f(w, row), c), 0.0, x)),
    "grad of scan": (2, lambda f: jax.grad(lambda w, x: jax.lax.scan(lambda c, r: (c + f(w, r), c), 0.0, x)[0])),
    "grad of checkpoint": (2, lambda f: jax.grad(jax.checkpoint(f))),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations_run_on_keel(name):
    calls, transform = TRANSFORMATIONS[name]
    function = transform(jax_keel.jit(layer))
    lowered = text(function, W, X)
    assert 1 <= lowered.count(CALL) <= calls and "dot_general " not in re.sub(r'stablehlo = "[^"]*"', "", lowered)
    assert_close(function(W, X), jax.jit(transform(layer))(W, X))


def test_on_the_keel_device_it_is_plain_jit():
    x = jax.device_put(X, jax.devices("keel")[0])
    function = jax_keel.jit(layer)
    assert CALL not in function.lower(W, x).as_text() and function(W, x).device.platform == "keel"
    assert_close(function(W, x), function(W, X))


def test_an_export_holds_plain_stablehlo():
    exported = jax.export.export(jax_keel.jit(layer))(W, X)
    assert CALL not in exported.mlir_module()
    assert_close(exported.call(W, X), layer(W, X))


def test_the_forward_call_saves_only_what_the_backward_call_reads():
    _, backward = jax.vjp(jax_keel.jit(lambda x: jnp.exp(x + 1) + x), X)
    assert [x.shape for x in jax.tree.leaves(backward)] == [X.shape]


def test_closures_pytrees_and_static_arguments():
    def outer(scale):
        def function(tree, power, *, negate=False):
            return {"y": (-1) ** negate * tree["x"] ** power @ W * scale, "same": tree["x"], "one": 1.0}

        return jax_keel.jit(function, static_argnums=1, static_argnames="negate")({"x": X}, 2, negate=True)

    assert_close(jax.jit(outer)(3.0), {"y": -(X**2) @ W * 3, "same": X, "one": 1})


def test_a_donated_argument_is_the_results_memory():
    function = jax_keel.jit(lambda a, b, c: (c * 2, a + b, b.at[0].set(5)), donate_argnums=(0, 1))
    a, b = jnp.ones(1000) + 0, jnp.ones(1000) + 1
    addresses = [x.unsafe_buffer_pointer() for x in (a, b)]
    assert function.lower(a, b, X).compile().memory_analysis().temp_size_in_bytes < a.nbytes
    _, total, updated = function(a, b, X)
    assert a.is_deleted() and [x.unsafe_buffer_pointer() for x in (total, updated)] == addresses
    assert (total[0], updated[0], updated[1]) == (3, 5, 2)


def test_an_argument_that_the_caller_still_needs_is_not_overwritten():
    double = jax_keel.jit(lambda x: x * 2, donate_argnums=0)
    assert_close(jax.jit(lambda x: double(x + 1) + (x + 1))(X), 3 * X + 3)


@pytest.mark.parametrize("dtype", [bool, jnp.int4, jnp.bfloat16, jnp.float4_e2m1fn, jnp.complex64])
def test_element_types_cross_the_call(dtype):
    x = np.array([-2, 0, 1, 3, 1]).astype(dtype)
    flipped, empty = jax_keel.jit(lambda x: (x[::-1], x[:0]))(x)
    assert np.asarray(flipped).tolist() == x[::-1].tolist() and empty.shape == (0,)


def test_random_keys_cross_the_call():
    key = jax.random.key(3)
    assert (jax_keel.jit(jax.random.split)(key) == jax.random.split(key)).all()


def test_effects_stay_with_xla_and_keep_their_order():
    seen = []

    def function(x):
        def body(carry, row):
            jax.debug.callback(lambda value: seen.append(float(value)), carry, ordered=True)
            return carry + jnp.abs(row).sum(), None

        return jax.pure_callback(np.negative, jax.ShapeDtypeStruct((), np.float32), jax.lax.scan(body, 0.0, 2 * x)[0])

    sums = np.abs(2 * X).sum(1).cumsum()
    assert_close(jax_keel.jit(function)(X), -sums[-1])
    jax.effects_barrier()
    assert_close(seen, [0, *sums[:-1]])
    assert text(jax_keel.jit(function), X).count(CALL) == 2 and "stablehlo.abs" not in text(jax_keel.jit(function), X)


def test_concurrent_calls_do_not_share_scratch():
    function = jax_keel.jit(lambda x: jnp.cumsum(x @ x, 0) @ x)
    inputs = [jnp.full((48, 48), n, jnp.float32) for n in range(8)]
    expected = [np.asarray(function(x)) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(pool.map(lambda x: np.asarray(function(x)), inputs * 20), expected * 20, strict=True):
            np.testing.assert_array_equal(actual, wanted)


def test_a_program_is_freed_with_its_function():
    from jax_keel.api import jit

    before = set(jit._calls)
    function = jax_keel.jit(lambda x: x * 17)
    function(X)
    gc.collect()
    (digest,) = set(jit._calls) - before
    del function
    jax.clear_caches()
    gc.collect()
    assert digest not in jit._calls


def sharded_loss(jit, mesh):
    local = jit(lambda w, x: jnp.sin(jax.lax.psum(layer(w, x) * (1 + jax.lax.axis_index("i")), "i")))
    return jax.shard_map(local, mesh=mesh, in_specs=(PartitionSpec(), PartitionSpec("i")), out_specs=PartitionSpec())


def check_shard_map(mesh=None):
    mesh = mesh or Mesh(np.array(jax.devices("cpu")), ("i",))
    x = jax.make_array_from_callback(X.shape, jax.NamedSharding(mesh, PartitionSpec("i")), X.__getitem__)
    expected = jax.jit(jax.value_and_grad(sharded_loss(jax.jit, mesh)))(W, x)
    round_it = jax.jit(jax.value_and_grad(sharded_loss(jax_keel.jit, mesh)))
    inside_it = jax_keel.jit(jax.value_and_grad(sharded_loss(jax.jit, mesh)))
    for function in (round_it, inside_it):
        lowered = function.lower(W, x).as_text()
        assert mesh.size == 2 and CALL in lowered and "all_reduce" in lowered and "stablehlo.tanh" not in lowered
        assert_close(function(W, x), expected)
    assert_close(jax_keel.jit(layer)(W, x), layer(W, X))


def start(script, **variables):
    path = os.pathsep.join([os.path.dirname(os.path.dirname(__file__)), *sys.path])
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path} | variables
    command = [sys.executable, "-c", f"from api.test_jit import *\n{script}"]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=100)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes), "\n".join(outputs)
    return outputs


def test_collectives_split_the_call_in_shard_map():
    check_shard_map(meshes.mesh_of("cpu", i=2))


def test_shard_map_works_under_jax_distributed():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = f"coordinator_bind_address={address!r}, cluster_detection_method='deactivate'"
    scripts = [f"jax.distributed.initialize({address!r}, 2, {rank}, {settings}); check_shard_map()" for rank in (0, 1)]
    finish(*[start(script, JAX_NUM_CPU_DEVICES="1") for script in scripts])


def test_a_stored_program_that_holds_a_call_works_in_a_new_process(tmp_path):
    script = f"""
import pickle, pathlib
from jax.experimental import serialize_executable
from jax_keel import jit
path, hits = pathlib.Path({str(tmp_path / "executable")!r}), []
jax.monitoring.register_event_listener(lambda event: hits.append(event.endswith("cache_hits")))
if path.exists():
    assert_close(serialize_executable.deserialize_and_load(*pickle.loads(path.read_bytes()))(X), np.sin(X))
else:
    path.write_bytes(pickle.dumps(serialize_executable.serialize(jit(jnp.sin).lower(X).compile())))
assert_close(jax.jit(lambda x: jit(layer)(W, x) + 1)(X), np.tanh(X @ W).sum() + 1)
print("hits", sum(hits))
"""
    variables = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for hits in (0, 1):
        (output,) = finish(start(script, JAX_KEEL_CACHE_DIR=str(tmp_path / str(hits)), **variables))
        assert f"hits {hits}" in output
