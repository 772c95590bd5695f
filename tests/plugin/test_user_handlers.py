"""Users' FFI handlers and callbacks find what they would on the stock CPU."""

import ctypes
import subprocess
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.core import abstract_token
from jax.experimental import io_callback

import jax_keel
from support.meshes import devices, mesh_of, run
from support.processes import run_script
from support.stock import assert_same_bits

ONE = jax.ShapeDtypeStruct((1,), np.int32)
NAMES = "count with_token write_late copy_bytes throwing throwing_later team meet_devices whereabouts options".split()


@pytest.fixture(scope="module", autouse=True)
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("ffi") / "handlers.so"
    options = "-std=c++17", "-w", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}"
    subprocess.run(["c++", *options, Path(__file__).with_name("user_handlers.cc"), "-o", path], check=True)
    library = ctypes.CDLL(str(path))
    for name in filter(lambda name: hasattr(library, name), NAMES):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return library


def queued(x):
    """A loop with no bound keeps a launch off the caller's thread."""
    return lax.while_loop(lambda x: x[0] > 1 << 20, lambda x: x // 2, x)


def write_late(x, path):
    return jax.ffi.ffi_call("write_late", ONE, has_side_effect=True)(x, path=str(path))


def on_each_device(body):
    return lambda x: jax.shard_map(body, in_specs=jax.P("i"), out_specs=jax.P("i"), check_vma=False)(x)


def test_effects_of_successive_calls_keep_their_order(keel, tmp_path):
    path, seen = tmp_path / "log", []
    slow = jax.jit(lambda x: write_late(queued(x), path))
    quick = jax.jit(lambda x: write_late(x, path))
    read = jax.jit(lambda: io_callback(lambda: seen.append(path.read_text().split()), None))
    late, now = jnp.int32([50]), jnp.int32([0])
    jax.block_until_ready([slow(now), quick(now), read()])
    slow(late), quick(now), slow(late), read()
    assert seen[1][2:] == ["50", "0", "50"]


def test_an_effect_waits_for_one_on_any_of_its_devices(tmp_path):
    path = tmp_path / "log"
    both = jax.jit(on_each_device(lambda x: write_late(queued(x), path)))
    second, now = jax.jit(lambda x: write_late(x, path)), jax.device_put(np.int32([0]), devices("keel")[1])
    second(now).block_until_ready()
    with jax.set_mesh(mesh_of(i=2)):
        both(jax.device_put(np.int32([50, 50]), jax.P("i")))
    second(now).block_until_ready()
    assert path.read_text().split() == ["0", "50", "50", "0"]


def test_queued_effects_finish_at_exit_and_nothing_else_is_awaited(library, tmp_path):
    script = f"""
        import ctypes
        jax.ffi.register_ffi_target("late", jax.ffi.pycapsule(ctypes.CDLL({library._name!r}).write_late))
        write = lambda x: jax.ffi.ffi_call("late", x, has_side_effect=True)(x, path={str(tmp_path / "log")!r})
        slow = jax.jit(lambda x: write(lax.while_loop(lambda x: x[0] < 0, jnp.abs, x)))
        sorting = jax.jit(lambda x: lax.while_loop(lambda x: x[0] >= 0, jnp.sort, x)).lower(np.ones(999)).compile()
        slow(np.int32([2200])), slow(np.int32([1])), sorting(np.ones(999))
    """
    run_script(script, tmp_path)
    assert (tmp_path / "log").read_text().split() == ["2200", "1"]


def test_tokens_are_scalars_and_every_call_in_their_chain_is_made(keel, library):
    def function(x):
        count = jax.ffi.ffi_call("count", abstract_token)
        token = jax.ffi.ffi_call("with_token", abstract_token, has_side_effect=True)(lax.create_token())
        token = count(x, count(x, token))
        return jax.ffi.ffi_call("count", x)(x, token)

    library.take_calls()
    jax.jit(function)(jnp.ones(3)).block_until_ready()
    assert library.take_calls() == 3


@pytest.mark.parametrize("dtype", [jnp.uint4, jnp.int4, jnp.int2, jnp.float4_e2m1fn])
def test_narrow_arrays_are_packed_as_on_stock(dtype):
    size = np.int64(24 * jax.dtypes.itemsize_bits(dtype) // 8)

    def function(x):
        narrow = x.astype(dtype)
        packed = jax.ffi.ffi_call("copy_bytes", jax.ShapeDtypeStruct((size,), np.uint8))(narrow, bytes=size)
        unpacked = jax.ffi.ffi_call("copy_bytes", narrow)(~packed, bytes=size)
        kept = jax.ffi.ffi_call("copy_bytes", narrow, input_output_aliases={0: 0})(narrow, bytes=np.int64(0))
        return packed, unpacked.astype(np.float32), kept.astype(np.float32)

    assert_same_bits(function, np.arange(24, dtype=np.int8).reshape(8, 3) % 2 - (np.arange(3) == 1))


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint2])
def test_narrow_arguments_and_results_pass_through_a_handler(dtype):
    x = (np.arange(24) % 3).astype(dtype)
    size = np.int64(x.size * jax.dtypes.itemsize_bits(dtype) // 8)
    assert_same_bits(lambda x: jax.ffi.ffi_call("copy_bytes", x)(x, bytes=size), x)


def test_a_slice_reaches_a_handler_aligned():
    def function(x):
        return jax.ffi.ffi_call("copy_bytes", x[3:])(x[3:], bytes=np.int64(4 * 997))

    assert_same_bits(function, np.arange(1000, dtype=np.int32))


@pytest.mark.parametrize("before", [lambda x: x, queued], ids=["inline", "queued"])
@pytest.mark.parametrize("target", ["throwing", "throwing_later"])
def test_what_a_handler_or_its_task_throws_is_an_error(keel, target, before):
    function = jax.jit(lambda x: jax.ffi.ffi_call(target, ONE)(before(x))).lower(ONE).compile()
    for number, words in ((-1, "negative input"), (-2, "no std::exception")):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"{target} at .*{words}"):
            function(np.int32([number])).block_until_ready()
        assert function(np.int32([7])) == 7


def test_what_a_handler_throws_on_another_device_is_an_error():
    with pytest.raises(jax.errors.JaxRuntimeError, match="negative input"):
        function = on_each_device(lambda x: lax.psum(jax.ffi.ffi_call("throwing", ONE)(x), "i"))
        jax.block_until_ready(run(mesh_of(i=4), function, (np.int32([0, 0, -1, 0]), jax.P("i"))))


@pytest.mark.parametrize("threads", ["1", "3"])
def test_a_handler_gets_all_threads_on_its_first_call(library, tmp_path, threads):
    script = f"""
        import ctypes
        jax.ffi.register_ffi_target("team", jax.ffi.pycapsule(ctypes.CDLL({library._name!r}).team))
        print(jax.ffi.ffi_call("team", jax.ShapeDtypeStruct((), np.int32))())
    """
    assert run_script(script, tmp_path, JAX_KEEL_THREADS=threads).stdout.strip() == threads


def test_handlers_of_four_devices_can_meet(library):
    library.take_calls()
    function = on_each_device(jax.ffi.ffi_call("meet_devices", ONE))
    np.testing.assert_array_equal(*run(mesh_of(i=4), function, (np.int32([4] * 4), jax.P("i"))), 1)


def test_callbacks_of_four_devices_can_meet_again_and_again():
    meeting = threading.Barrier(4, timeout=10)

    def step(_, x):
        return lax.psum(io_callback(lambda x: (meeting.wait(), x)[1], x, x), "i")

    function = on_each_device(lambda x: lax.fori_loop(0, 5, step, x))
    np.testing.assert_array_equal(*run(mesh_of(i=4), function, (np.int32([1] * 4), jax.P("i"))), 4**5)


@pytest.mark.parametrize(("platform", "wrap"), [("keel", jax.jit), ("cpu", jax_keel.jit)])
def test_a_handler_is_told_its_device_and_its_run(platform, wrap):
    ask = wrap(lambda x: jax.ffi.ffi_call("whereabouts", jax.ShapeDtypeStruct((1, 2), np.int32))(x))
    (found,) = run(mesh_of(platform, i=4), on_each_device(ask), (np.zeros(4, np.int32), jax.P("i")))
    ordinals, runs = np.asarray(found).T
    assert list(ordinals) == [0, 1, 2, 3] and len(set(runs)) == 1


def test_a_handler_can_read_custom_options(keel, library):
    if not hasattr(library, "options"):
        pytest.skip("this jaxlib has no custom options")
    assert jax.ffi.ffi_call("options", ONE)() == 0
