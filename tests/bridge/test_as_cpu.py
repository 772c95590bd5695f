"""Keel in the place of the stock CPU. Each process checks several things, since starting one is what takes time."""

import textwrap

import pytest

from support.processes import run

PRELUDE = """
import warnings
import jax, jax.extend.backend, jax.numpy as jnp, numpy as np, pytest, jax_keel

def is_keel(array):
    return "keel" in array.device.client.platform_version
"""


def fresh(source, **variables):
    return run(PRELUDE + textwrap.dedent(source), **variables)


def test_programs_see_what_they_see_on_stock():
    source = """
        device, x = jax.devices()[1], np.arange(6, dtype=np.float32).reshape(2, 3)
        print(jax.default_backend(), device.platform, device.device_kind, device, repr(device), jax.devices("cpu"))
        print(jax.config.jax_platforms, *jax.extend.backend.backends(), jnp.asarray(x, copy=False).sum())

        exported = jax.export.export(jax.jit(lambda x: jax.lax.erf(x) + jax.random.uniform(jax.random.key(0))))(x)
        print(exported.platforms, "keel" in exported.mlir_module(), f"{exported.call(x).sum():.4f}")

        w = jnp.asarray(x)
        print(jax.jit(lambda x: jax.pure_callback(lambda y: y + w, x, x) + np.from_dlpack(w))(w))
        with pytest.raises(RuntimeError, match="donated"):
            jax.jit(jnp.add, donate_argnums=0)(w, w).block_until_ready()

        memory = np.arange(64, dtype=np.float32)
        start = -memory.ctypes.data % 64 // 4
        memory -= start
        aligned, shifted = (memory[start + n : start + n + 6].reshape(2, 3) for n in (0, 1))
        for tensor, copy in (aligned, None), (aligned.T, False), (aligned, True), (shifted, None), (shifted.T, None):
            array = jnp.from_dlpack(tensor, copy=copy)
            print(array + 1, np.from_dlpack(array))
            is_shared = array.unsafe_buffer_pointer() == tensor.ctypes.data
            assert is_shared == (tensor.ctypes.data % 64 == 0 and not copy) or not is_keel(array)
            assert is_keel(array) == is_keel(jnp.ones(1))
        with pytest.raises(ValueError, match="requires a copy"):
            jnp.from_dlpack(shifted, copy=False)
        print(is_keel(jnp.ones(1)))
    """
    (*ours, on_keel), (*stock, on_stock) = (
        fresh(source, quiet=x == "1", JAX_KEEL_AS_CPU=x, JAX_NUM_CPU_DEVICES="2") for x in "10"
    )
    assert ours == stock and (on_keel, on_stock) == ("True", "False")


@pytest.mark.parametrize("platforms", ["cpu", "keel"])
def test_every_name_for_the_cpu_keeps_to_keel(platforms):
    source = """
        for _ in range(2):
            assert is_keel(jnp.ones(1)) and jax.devices() == jax.devices("cpu") == jax.devices("keel")
            jax_keel.enable()
            jax.config.update("jax_platform_name", "cpu")
            jax.extend.backend.clear_backends()
        print(jax.default_backend(), jax.config.jax_platforms)
    """
    assert fresh(source, JAX_KEEL_AS_CPU="1", JAX_PLATFORMS=platforms) == ["cpu", platforms]


def test_enable_works_until_there_is_an_array_and_never_leaves_a_program_on_stock():
    source = """
        old, x = jax.devices()[0], jnp.ones(2)
        with pytest.raises(jax_keel.KeelError, match="earlier"):
            jax_keel.enable(as_cpu=True)
        assert (x + 1).device == old
        del x
        jax_keel.enable(as_cpu=True)
        jax.config.update("jax_num_cpu_devices", 3)
        assert is_keel(x := jnp.ones(2) + 1) and len(jax.devices()) == 3
        jax_keel.enable(as_cpu=True)
        assert (x + 1).device == jax.devices()[0]
        with pytest.raises(jax_keel.KeelError, match="from before Keel took its place"):
            jax.device_put(np.ones(2), old) + 1
    """
    fresh(source)


def test_a_variable_that_means_nothing_stops_jax_and_says_why():
    source = """
        with pytest.raises(RuntimeError, match="JAX_KEEL_AS_CPU is 'maybe'"):
            jnp.ones(1)
    """
    fresh(source, JAX_KEEL_AS_CPU="maybe")


def test_keels_own_functions_work():
    source = """
        from jax.experimental.buffer_callback import buffer_callback
        jax_keel.enable(as_cpu=True)
        warnings.simplefilter("error")
        x = jnp.arange(4.0)
        with jax_keel.options(check_nans=True), pytest.raises(FloatingPointError, match="log"):
            jnp.log(x - 1)
        assert jax_keel.jit(jnp.square)(x)[3] == 9 and jax_keel.explain(jnp.cumsum, x).kernels
        sunk = jax_keel.sink(lambda s, x, _: (s + x, s + x), jnp.int32(0), np.arange(3), sink_size=1)
        assert np.concatenate(list(sunk)).tolist() == [0, 1, 3]
        with jax_keel.monitor((events := []).append):
            jnp.sin(x)
        assert events

        def double(_, result, y):
            np.asarray(result)[:] = 2 * np.asarray(y)

        with pytest.warns(jax_keel.FallbackWarning):
            y = jax.jit(lambda x: buffer_callback(double, x)(x + 1) + 1)(x)
        assert is_keel(y) and y.tolist() == [3, 5, 7, 9]

        def tanh_for_sine(proto):
            return proto.replace(b"\\x04sine", b"\\x04tanh")
        import jax.extend.xla as xla
        xla.register_hlo_module_transformation(tanh_for_sine, name="mine")
        function = lambda x: jax.pure_callback(np.negative, x, jnp.sin(x)) + jax.lax.erf(x - x)
        np.testing.assert_allclose(jax.jit(function)(x), -np.tanh(x), rtol=1e-6)
        assert xla.clear_hlo_module_transformation("mine") and not xla.clear_hlo_module_transformation("mine")
        np.testing.assert_allclose(jax.jit(lambda x: function(x))(x), -np.sin(x), rtol=1e-6)
    """
    fresh(source)
