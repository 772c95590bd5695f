"""Runs a function on Keel, with no fallback, and on stock XLA:CPU."""

import jax
import numpy as np

import jax_keel


def _run(platform, function, arguments):
    device = jax.devices(platform)[0]
    with jax.default_device(device):
        results = jax.jit(function)(*jax.device_put(arguments, device))
    assert all(result.devices() == {device} for result in jax.tree.leaves(results))
    return jax.tree.map(np.asarray, results)


def on_keel(function, *arguments):
    with jax_keel.options(fallback="error"):
        return _run("keel", function, arguments)


def on_stock(function, *arguments):
    return _run("cpu", function, arguments)


def _pairs(function, arguments):
    found, expected = (jax.tree.leaves(run(function, *arguments)) for run in (on_keel, on_stock))
    assert [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in expected]
    return zip(found, expected, strict=True)


def assert_same_bits(function, *arguments):
    for found, expected in _pairs(function, arguments):
        np.testing.assert_array_equal(*(np.ravel(x).view(np.uint8) for x in (found, expected)))


def assert_close(function, *arguments, tolerance=1e-5):
    """The tolerance is relative to the largest finite element of each result."""
    for found, expected in _pairs(function, arguments):
        found, expected = found.astype(np.complex128), expected.astype(np.complex128)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)
