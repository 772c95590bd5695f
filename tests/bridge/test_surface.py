"""JAX's surface behaves on Keel as on the stock CPU."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jax_keel
from jax_keel import bridge
from support.processes import run

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_enable_moves_functions_that_were_already_jitted():
    source = """if True:
        import sys, jax, jax_keel
        f = jax.jit(lambda: jax.numpy.ones(2) + 1)
        print(f().device.platform, "llvmlite" in sys.modules or "jax_keel.driver.session" in sys.modules)
        jax_keel.enable()
        print(f().device.platform, jax.devices()[0].platform, f()[0])"""
    assert run(source) == ["cpu", "False", "keel", "keel", "2.0"]


def test_callbacks_and_the_cpu_exist_when_keel_is_the_only_platform_named():
    source = """if True:
        import jax
        jax.jit(lambda x: jax.debug.print("{}", x + 1))(1)
        print(jax.default_backend(), len(jax.devices("cpu")), jax.config.jax_platforms)"""
    assert run(source, JAX_PLATFORMS="keel") == ["2", "keel", "1", "keel"]


def test_an_untested_version_of_jax_gets_a_warning(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 99, 0))
    with pytest.warns(UserWarning, match="tested with jax 0.10.2 to"):
        bridge.warn_if_untested()


@pytest.mark.parametrize(("keywords", "error"), [({"fallback": "no"}, ValueError), ({"fall_back": "warn"}, TypeError)])
def test_bad_options_are_refused_at_once(keywords, error):
    with pytest.raises(error, match="fallback"):
        jax_keel.options(**keywords)


def test_every_public_name_can_be_imported():
    assert all(getattr(jax_keel, name).__doc__ for name in jax_keel.__all__)


def test_platform_dependent_takes_the_cpu_branch(keel):
    assert jax.jit(lambda: lax.platform_dependent(cpu=lambda: 1, default=lambda: 2))() == 1


def test_a_rule_registered_for_keel_wins(keel):
    primitive = Primitive("which")
    primitive.def_abstract_eval(lambda x: x)
    for platform, amount in (("cpu", 1), ("keel", 2)):
        mlir.register_lowering(primitive, mlir.lower_fun(lambda x, n=amount: x + n, False), platform=platform)
    assert jax.jit(primitive.bind)(0) == 2


@pytest.mark.parametrize("precision", ["highest", "F32_F32_F32", "BF16_BF16_F32", "F16_F16_F16", "BF16_BF16_F32_X3"])
def test_dot_algorithms(keel, precision):
    np.testing.assert_array_equal(jnp.dot(X, X.T, precision=precision), X @ X.T)


@pytest.mark.parametrize("platforms", [None, ["cpu"], ["keel", "tpu"], ["cpu", "keel"]])
def test_exported_polymorphic_functions_can_be_called_and_differentiated(keel, platforms):
    function = jax.jit(lambda x: (x * x).sum() / x.shape[0] + jax.random.uniform(jax.random.key(0)))
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("n, 3"), np.float32)
    exported = export.export(function, platforms=platforms or ["keel"])(shape)
    np.testing.assert_allclose(exported.call(X), function(X), rtol=1e-6)
    np.testing.assert_allclose(jax.grad(exported.call)(X), X, rtol=1e-6)
    assert exported.call(X).device == keel


def test_ahead_of_time_executables_describe_themselves_and_keep_their_options(keel):
    with jax_keel.options(check_nans=True):
        lowered = jax.jit(lambda x: jnp.log(x) @ x.T).lower(X)
    compiled = lowered.compile()
    assert "dot" in lowered.as_text()
    assert "dot" in compiled.as_text()
    for stage in (lowered, compiled):
        assert stage.cost_analysis()["flops"] >= 24
        assert stage.cost_analysis()["bytes accessed"] >= X.nbytes
    with pytest.raises(FloatingPointError):
        compiled(X)


@pytest.mark.parametrize("function", [lambda: jax.random.uniform(jax.random.key(0)), lambda: lax.erf(jnp.arange(3.0))])
def test_compiled_text_is_hlo_also_with_keys_and_calls_of_keels_own(keel, function):
    assert jax.jit(function).lower().compile().as_text().startswith("HloModule")


def test_compiler_options_are_checked_as_on_stock(keel):
    lowered = jax.jit(jnp.negative).lower(X)
    np.testing.assert_array_equal(lowered.compile({"xla_embed_ir_in_executable": True})(X), -X)
    with pytest.raises(jax_keel.KeelError, match="No such compile option: 'xla_go_faster'"):
        lowered.compile({"xla_go_faster": True})


def test_an_array_that_is_closed_over_can_be_exported_while_tracing(keel):
    weights = jnp.asarray(X)
    np.testing.assert_array_equal(jax.jit(lambda x: x + np.from_dlpack(weights))(X), 2 * X)


def test_arrays_cross_between_devices_and_pickle(keel):
    there = jax.device_put(jnp.asarray(X[::-1, ::2]) + 1, jax.devices("cpu")[0])
    back = pickle.loads(pickle.dumps(jax.device_put(there, keel)))
    np.testing.assert_array_equal(back, X[::-1, ::2] + 1)


def test_dlpack_shares_memory_that_outlives_the_array_and_its_donation(keel):
    array = jnp.arange(4096.0) + 1
    shared = np.from_dlpack(array)
    assert (shared.ctypes.data, array.__dlpack_device__()) == (array.unsafe_buffer_pointer(), (1, 0))
    np.testing.assert_array_equal(jax.jit(jnp.negative, donate_argnums=0)(array), -shared)
    del array
    np.testing.assert_array_equal(shared, np.arange(4096) + 1)
