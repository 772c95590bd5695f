"""Libraries that ask which platform they are on, with Keel standing in for the CPU."""

import importlib.util
import textwrap

import numpy as np
import pytest

from support.processes import run


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"{package} is not installed")


def numbers(source, as_cpu=True, **variables):
    check = f"\nimport jax\nassert ('keel' in jax.devices()[0].client.platform_version) == {as_cpu}"
    variables |= {"JAX_KEEL_AS_CPU": str(as_cpu), "JAX_KEEL_FALLBACK": "error"}
    return np.array(run(textwrap.dedent(source) + check, quiet=False, **variables), float)


@needs("keras")
def test_keras_fits_a_model_as_numpy_does(tmp_path):
    source = """
        import keras, numpy as np
        x, y = np.linspace(-1, 1, 32, dtype=np.float32).reshape(16, 2), np.linspace(0, 3, 16, dtype=np.float32)
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones", use_bias=False)])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(x, y, batch_size=8, epochs=3, shuffle=False, verbose=0)
        print(*model.predict(x, verbose=0).ravel())
    """
    x, y, weights = np.linspace(-1, 1, 32).reshape(16, 2), np.linspace(0, 3, 16), np.ones(2)
    for rows in [slice(8), slice(8, 16)] * 3:
        weights -= 0.1 * 2 * x[rows].T @ (x[rows] @ weights - y[rows]) / 8
    found = numbers(source, KERAS_BACKEND="jax", KERAS_HOME=str(tmp_path))
    np.testing.assert_allclose(found, x @ weights, atol=1e-5)


@needs("orbax")
def test_orbax_checkpoints_pass_from_stock_to_keel_and_back(tmp_path):
    start = f"""
        import jax.numpy as jnp, orbax.checkpoint as ocp
        folder = {str(tmp_path)!r}
        with ocp.StandardCheckpointer() as checkpointer:
    """
    # With no target to restore into, an array goes to the device that the checkpoint names.
    numbers(start + "        checkpointer.save(folder + '/stock', {'w': jnp.arange(3.0)})", as_cpu=False)
    numbers(
        start + "        checkpointer.save(folder + '/keel', {'w': checkpointer.restore(folder + '/stock')['w'] + 1})"
    )
    found = numbers(start + "        print(*checkpointer.restore(folder + '/keel')['w'])", as_cpu=False)
    np.testing.assert_array_equal(found, [1, 2, 3])


@needs("mujoco")
def test_mjx_swings_a_pendulum_as_mujoco_does():
    source = """
        import contextlib, sys, jax, mujoco
        with contextlib.redirect_stdout(sys.stderr):
            from mujoco import mjx
        body = "<body><joint axis='0 1 0'/><geom size='0.1' pos='1 0 0'/></body>"
        model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{body}</worldbody></mujoco>")
        step, ours, theirs = jax.jit(mjx.step), mjx.put_model(model), mujoco.MjData(model)
        data = mjx.make_data(ours)
        for _ in range(50):
            data = step(ours, data)
            mujoco.mj_step(model, theirs)
        print(data.qpos[0], theirs.qpos[0])
    """
    found, expected = numbers(source)
    assert expected > 0.01 and found == pytest.approx(expected, rel=1e-4)
