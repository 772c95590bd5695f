import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support.compare import assert_agrees
from support.graphs import graph_of, names
from support.stock import on_keel


def noise(dtype, *shape):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape)
    return (x + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def check_all_kinds(shape, axes, real):
    """The spectrum that goes back to reals has imaginary parts that must be ignored."""

    def kinds(fft, z, x, half):
        lengths = [shape[axis] for axis in axes]
        return fft.fftn(z, axes=axes), fft.ifftn(z, axes=axes), fft.rfftn(x, axes=axes), fft.irfftn(half, lengths, axes)

    complex_, halved = np.result_type(real, np.complex64), list(shape)
    halved[axes[-1]] = shape[axes[-1]] // 2 + 1
    arrays = noise(complex_, *shape), noise(real, *shape), noise(complex_, *halved)
    with jax.enable_x64():
        found = on_keel(lambda *xs: kinds(jnp.fft, *xs), *arrays)
    wider = [x.astype(np.result_type(x, np.float64 if real is np.float32 else np.longdouble)) for x in arrays]
    for y, exact in zip(found, kinds(np.fft, *wider), strict=True):
        assert_agrees(y, exact, tolerance=10 * np.finfo(real).eps)
        assert np.linalg.norm(y - exact) <= 4 * np.finfo(real).eps * np.linalg.norm(exact)


ROWS = {
    "one element": (3, 1),
    "two": (70, 2),
    "coprime radices": (9, 60),
    "odd radices": (3, 7 * 11 * 13),
    "powers of two": (17, 1024),
    "powers of odd primes": (5, 27 * 25 * 7),
    "more of them": (3, 81 * 49),
    "a matrix": (5, 2 * 109),
    "a matrix with twiddles": (5, 11 * 11),
    "Rader": (7, 127),
    "Bluestein": (5, 2 * 227),
    "a convolution among other radices": (3, 15 * 113),
    "a lone line": (2048,),
    "a lone odd line": (1155,),
    "a lone prime": (10_007,),
    "twice a prime": (2 * 1031,),
    "long lines": (9, 20_000),
    "products of twiddles": (3 << 16,),
    "the same of odd length": (3**11,),
}


@pytest.mark.parametrize("real", [np.float32, np.float64])
@pytest.mark.parametrize("shape", ROWS.values(), ids=ROWS)
def test_any_length(shape, real):
    check_all_kinds(shape, (-1,), real)


@pytest.mark.parametrize(
    ("shape", "axes", "real"),
    [
        ((2, 5, 12, 9), (1, 2, 3), np.float32),
        ((3, 7, 45), (1, 2), np.float64),
        ((40, 64, 34), (0, 1, 2), np.float64),
        ((1, 127, 3, 1), (1, 2, 3), np.float32),
        ((70_000, 2), (0, 1), np.float32),
        ((3, 8193), (0, 1), np.float64),
        ((113 * 113, 3), (0, 1), np.float32),
        ((12, 5, 7), (0,), np.float32),
        ((12, 5, 7), (0, 2), np.float64),
        ((4, 6, 5), (2, 1), np.float32),
    ],
)
def test_any_axes(shape, axes, real):
    check_all_kinds(shape, axes, real)


@pytest.mark.parametrize(("shape", "axes"), [((9, 16), (1,)), ((9, 15), (1,)), ((9, 5, 7), (1, 2))])
def test_a_nan_stays_in_its_own_transform(shape, axes):
    x = noise(np.float32, *shape)
    x[4, 3] = np.nan
    found = on_keel(lambda x: jnp.fft.irfftn(jnp.fft.rfftn(x, axes=axes), shape[1:], axes), x)
    assert list(np.isnan(found).any(axes)) == [row == 4 for row in range(9)]


def test_a_transform_is_one_call_without_tables_or_transposes():
    def ops_of(shape, axis):
        return names(graph_of(lambda x: jnp.fft.fft(x, axis=axis), noise(np.complex64, *shape)))

    assert ops_of((10_007,), 0) == ops_of((64, 8), 0) == {"custom_call": 1}
    assert ops_of((64, 3), 0)["transpose"] == ops_of((9000, 8), 0)["transpose"] == 2


def test_tables_that_were_dropped_are_made_again():
    """More lengths than the cache has entries."""
    arrays = [noise(np.complex64, length) for length in range(2, 300)]
    run = jax.jit(lambda xs: [jnp.fft.fft(x) for x in xs])
    arguments = jax.device_put(arrays, jax.devices("keel")[0])
    first = jax.device_get(run(arguments))
    assert_agrees(jax.device_get(run(arguments)), first)
    assert_agrees(first, [np.fft.fft(x.astype(complex)) for x in arrays], tolerance=10 * np.finfo(np.float32).eps)
