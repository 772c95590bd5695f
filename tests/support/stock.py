"""Runs a function on Keel, with no fallback, and on stock XLA:CPU."""

import jax
import numpy as np

import jax_keel
from support.compare import assert_agrees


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


def assert_same_bits(function, *arguments):
    assert_agrees(on_keel(function, *arguments), on_stock(function, *arguments))


def assert_close(function, *arguments, tolerance=1e-5):
    assert_agrees(on_keel(function, *arguments), on_stock(function, *arguments), tolerance=tolerance)
