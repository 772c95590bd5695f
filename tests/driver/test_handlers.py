"""Callbacks, FFI targets and fallback segments, on the device."""

import ctypes
import subprocess
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import jax_keel
from jax_keel.passes.canonical import partition
from support.compare import assert_agrees

pytestmark = pytest.mark.usefixtures("keel")
X = np.arange(6, dtype=np.float32).reshape(2, 3)
RAMP = 2 * X


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    path = tmp_path_factory.mktemp("ffi") / "handlers.so"
    source = Path(__file__).parents[1] / "bridge" / "ffi_handlers.cc"
    subprocess.run(["c++", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", source, "-o", path], check=True)
    library = ctypes.CDLL(path)
    ramp, prepare = jax.ffi.pycapsule(library.ramp), jax.ffi.pycapsule(library.prepare)
    jax.ffi.register_ffi_target("ramp_cpu", ramp, platform="cpu")
    jax.ffi.register_ffi_target("ramp_keel", ramp, platform="keel")
    jax.ffi.register_ffi_target("ramp_staged", {"prepare": prepare, "execute": ramp}, platform="cpu")


def ramp(target, x, **keywords):
    return jax.ffi.ffi_call(target, x, **keywords)(x, step=np.float32(2))


def test_a_pure_callback_may_keep_its_arguments_and_use_jax():
    kept = []

    def callback(x):
        kept.append(x)
        return np.asarray(jax.jit(jnp.negative)(jax.device_put(x, jax.devices("keel")[0])))

    result = jax.jit(lambda x: lax.fori_loop(0, 5, lambda _, y: jax.pure_callback(callback, y, y + 1), x))(X)
    np.testing.assert_array_equal(result, -X - 1)
    np.testing.assert_array_equal(kept[0], X + 1)


def test_ordered_callbacks_keep_their_order_across_calls_and_loops():
    seen = []

    @jax.jit
    def function(n):
        lax.fori_loop(0, n, lambda i, _: io_callback(lambda i: seen.append(int(i)), None, i, ordered=True), None)
        io_callback(lambda: seen.append("end"), None, ordered=True)

    function(2), function(1)
    jax.effects_barrier()
    assert seen == [0, 1, "end", 0, "end"]


def test_programs_that_differ_only_in_their_callbacks_are_not_confused():
    results = [jax.jit(lambda x, f=f: jax.pure_callback(f, x, x))(X) for f in (np.negative, np.square)]
    np.testing.assert_array_equal(results, [-X, X * X])


def test_debug_print_works_eagerly_and_in_a_loop(capsys):
    jax.debug.print("eager {}", jnp.int32(7))
    lax.scan(lambda _, x: (None, jax.debug.print("at {}", x)), None, jnp.arange(2))
    jax.effects_barrier()
    assert capsys.readouterr().out == "eager 7\nat 0\nat 1\n"


def test_a_callbacks_exception_reaches_the_caller():
    def callback(x):
        raise ValueError("out of cheese")

    with pytest.raises(jax.errors.JaxRuntimeError, match="out of cheese"):
        jax.pure_callback(callback, X, X).block_until_ready()


def test_checkify_and_debug_nans():
    error, _ = jax.jit(checkify.checkify(lambda x, i: x[i], checkify.index_checks))(X, 5)
    assert "out-of-bounds" in error.get()
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        jax.jit(lambda x: jnp.log(x - 1))(X)


@pytest.mark.parametrize("name", ["eigvalsh", "svdvals", "inv", "cholesky"])
def test_linear_algebra_is_called_by_the_runtime(name):
    a = np.random.default_rng(0).standard_normal((2, 40, 40))
    a = a @ a.mT + 40 * np.eye(40)
    expected = getattr(np.linalg, name)(a)
    assert_agrees(getattr(jnp.linalg, name)(a), expected, tolerance=1e-5)


@pytest.mark.usefixtures("targets")
@pytest.mark.parametrize("target", ["ramp_cpu", "ramp_keel"])
def test_users_handlers_get_attributes_layouts_and_aliases(target):
    def function(x):
        columns = ramp(target, x, input_layouts=[(1, 0)], output_layouts=(1, 0))
        return ramp(target, x, input_output_aliases={0: 0}), columns, x + 1

    np.testing.assert_array_equal(jax.jit(function)(X), [X + RAMP, X + RAMP.reshape(3, 2).T, X + 1])


@pytest.mark.usefixtures("targets")
def test_a_refused_fallback_names_the_op_its_line_and_the_way_out():
    with pytest.raises(jax_keel.KeelError, match=r'ramp_staged at test_handlers.py:\d+: .* fallback to "warn"'):
        ramp("ramp_staged", X)


@pytest.mark.usefixtures("targets")
def test_the_fallback_runs_in_loops_and_warns_once(monkeypatch):
    monkeypatch.setattr(partition, "_warned", set())
    with jax_keel.options(fallback="warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = jax.jit(lambda x: lax.fori_loop(0, 5, lambda _, y: ramp("ramp_staged", y) + 1, x))(X)
        ramp("ramp_staged", X)
    np.testing.assert_array_equal(result, X + 5 * (RAMP + 1))
    assert [warning.category for warning in caught] == [jax_keel.FallbackWarning]


@pytest.mark.usefixtures("targets")
def test_fallback_ops_make_the_fewest_segments():
    def function(x):
        first, second = ramp("ramp_staged", ramp("ramp_staged", x)), ramp("ramp_staged", x + 1)
        return ramp("ramp_staged", first * second)

    assert [x.segment for x in jax_keel.explain(function, X).fallbacks] == [0, 0, 0, 1]
    with jax_keel.options(fallback="allow"):
        np.testing.assert_array_equal(jax.jit(function)(X), (X + 2 * RAMP) * (X + 1 + RAMP) + RAMP)


def test_a_fallback_segment_takes_and_gives_packed_arrays(monkeypatch):
    monkeypatch.setattr(partition, "_obstacle", lambda op, *_: "a test says so" if op.name == "reverse" else None)
    x = np.arange(-7, 8).astype(jnp.int4)
    with jax_keel.options(fallback="allow"):
        assert jax_keel.explain(jnp.flip, x).fallbacks
        assert_agrees(jax.jit(jnp.flip)(x), x[::-1])


def test_a_target_that_nobody_has_is_an_error():
    with jax_keel.options(fallback="allow"), pytest.raises(jax_keel.KeelError, match="Neither Keel nor .* no_such"):
        ramp("no_such", X)
