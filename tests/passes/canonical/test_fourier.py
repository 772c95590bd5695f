import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support.compare import assert_agrees
from support.stock import on_keel

rng = np.random.default_rng(0)


def check(name, x, **options):
    with jax.enable_x64():
        found = on_keel(lambda x: getattr(jnp.fft, name)(x, **options), x)
    expected = getattr(np.fft, name)(x.astype(np.result_type(x, np.float64)), **options)
    assert_agrees(found, expected, tolerance=10 * np.finfo(x.dtype).eps)


def noise(dtype, *shape):
    x = rng.standard_normal(shape)
    return (x + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else x).astype(dtype)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize(
    "shape", [(1,), (2,), (9, 60), (3, 7 * 11 * 13), (5, 61), (2, 67), (1024,), (9, 6000), (10_007,), (17, 128)]
)
def test_any_length(shape, dtype):
    check("fft", noise(dtype, *shape))
    check("ifft", noise(dtype, *shape))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [1, 2, 4, 15, 30, 64, 2 * 67, 1000])
def test_real_transforms_ignore_imaginary_parts_that_must_be_zero(length, dtype):
    check("rfft", noise(dtype, 3, length))
    check("irfft", noise(np.result_type(dtype, np.complex64), 3, length // 2 + 1), n=length)


@pytest.mark.parametrize("shape", [(2, 5, 12, 9), (1, 4100, 2, 2), (1, 71, 3, 16)])
def test_three_axes(shape):
    check("fftn", noise(np.complex64, *shape), axes=(1, 2, 3))
    check("rfftn", noise(np.float32, *shape), axes=(1, 2, 3))
    check("irfftn", noise(np.complex64, *shape), axes=(1, 2, 3))


def test_a_nan_stays_in_its_row():
    x = noise(np.float32, 9, 16)
    x[4, 3] = np.nan
    assert list(np.isnan(on_keel(jnp.fft.rfft, x)).any(1)) == [row == 4 for row in range(9)]
