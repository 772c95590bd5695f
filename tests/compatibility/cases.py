"""The two large sets of cases that are compared with stock XLA:CPU. A check raises if Keel disagrees."""

import functools
import random
import warnings
import zlib

import jax
import jax.numpy as jnp
import numpy as np

import jax_keel
from random_programs import random_program
from stock import on_keel, on_stock

# Relative to each expected value plus their median: room for another order of summation, not for a wrong kernel.
TOLERANCES = {"bfloat16": 2e-2, "float16": 2e-3, "float32": 2e-5, "float64": 1e-11}


class StockFails(Exception):
    """The case says nothing about Keel."""


@functools.cache
def harnesses():
    # Some take their inputs from NumPy's global generator as they are defined.
    np.random.seed(0)
    with jax.enable_x64():
        from jax._src.internal_test_util import test_harnesses

    return {harness.fullname: harness for harness in test_harnesses.all_harnesses if harness.filter("cpu")}


def _plain(results):
    """Typed keys become their bits."""
    return [
        jax.random.key_data(x) if jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key) else x
        for x in jax.tree.leaves(results)
    ]


def assert_agrees(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if not jnp.issubdtype(expected.dtype, np.inexact):
        np.testing.assert_array_equal(found, expected)
        return
    tolerance = TOLERANCES.get(jnp.finfo(expected.dtype).dtype.name, 0.0)
    wide = np.complex128 if jnp.issubdtype(expected.dtype, np.complexfloating) else np.float64
    found, expected = found.astype(wide), expected.astype(wide)
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * np.median(sizes) if sizes.size else 0)


def check_harness(name, reference=lambda compute: compute()):
    """`reference` may remember what stock gives."""
    harness = harnesses()[name]

    def function(*arguments):
        return _plain(harness.dyn_fun(*arguments))

    with jax.enable_x64(), warnings.catch_warnings(action="ignore"), jax.default_device(jax.devices("cpu")[0]):
        try:
            arguments = harness.dyn_args_maker(np.random.RandomState(zlib.crc32(name.encode())))
            expected = reference(lambda: on_stock(function, *arguments))
        except Exception as error:
            raise StockFails(name) from error
        for found, wanted in zip(on_keel(function, *arguments), expected, strict=True):
            assert_agrees(found, wanted)


def check_program(program, reference=lambda compute: compute()):
    """Op by op, nothing is fused outside the bodies of control flow."""
    function, arguments, device = program.function(), program.arguments(), jax.devices("keel")[0]
    with jax.enable_x64(False), warnings.catch_warnings(action="ignore"):
        expected = reference(lambda: on_stock(function, *arguments))
        with jax_keel.options(fallback="error"), jax.default_device(device):
            inputs = [jnp.array(x) for x in arguments]
            unfused = [np.array(x) for x in function(*inputs)]
            fused = jax.jit(function, donate_argnums=program.donated)(*inputs)
        if not all(map(np.array_equal, unfused, expected)):
            # Stock's fusion has bugs of its own: seed 647 updates an array in place from an overlapping slice of it.
            with jax.default_device(jax.devices("cpu")[0]):
                expected = [np.array(x) for x in function(*map(jnp.array, arguments))]
    for way, results in (("op by op", unfused), ("fused", fused)):
        for position, (found, wanted) in enumerate(zip(results, expected, strict=True)):
            np.testing.assert_array_equal(np.asarray(found), wanted, f"{way}, result {position}", strict=True)
    for position, (x, before) in enumerate(zip(inputs, arguments, strict=True)):
        if position not in program.donated:
            np.testing.assert_array_equal(np.asarray(x), before, f"argument {position} has changed")


def check_seed(seed, reference=lambda compute: compute()):
    program = random_program(random.Random(int(seed)))
    try:
        check_program(program, reference)
    except Exception as error:
        error.add_note(repr(program))
        raise
