"""Complex maps against NumPy in a higher precision."""

import numpy as np
import pytest

from support.maps import all_pairs, run_map

HIGHER = {np.complex64: np.complex128, np.complex128: np.clongdouble}
UNARY = {
    "exponential": np.exp,
    "exponential_minus_one": np.expm1,
    "log": np.log,
    "log_plus_one": lambda z: np.where(abs(z) < 0.5, 2 * np.arctanh(z / (2 + z)), np.log(1 + z)),
    "sqrt": np.sqrt,
    "rsqrt": lambda z: 1 / np.sqrt(z),
    "sine": np.sin,
    "cosine": np.cos,
    "tan": np.tan,
    "tanh": np.tanh,
    "sign": lambda z: z / abs(z),
}


def samples(dtype, reach, seed=0):
    rng = np.random.default_rng(seed)
    parts = 2 ** rng.uniform(-reach, reach, (2, 3000)) * rng.choice([-1, 1], (2, 3000))
    circle = np.exp(1j * rng.uniform(-4, 4, 300))
    return np.concatenate([parts[0] + 1j * parts[1], circle, circle - 1, [2, -3, 2j, -3j]]).astype(dtype)


def assert_close(actual, exact, ulps):
    info = np.finfo(actual.dtype)
    in_range = (abs(exact) < info.max) & (abs(exact) > info.tiny / info.eps)
    errors = abs(actual[in_range] - exact[in_range]) / abs(exact[in_range]) / info.eps
    assert errors.max() <= ulps


@pytest.mark.parametrize("dtype", HIGHER)
@pytest.mark.parametrize("name", UNARY)
def test_unary_functions_are_accurate(name, dtype):
    z = np.concatenate([samples(dtype, 3), samples(dtype, 12), samples(dtype, np.finfo(dtype).maxexp - 3)])
    with np.errstate(all="ignore"):
        assert_close(run_map(name, z), UNARY[name](z.astype(HIGHER[dtype])), 6)


@pytest.mark.parametrize("dtype", HIGHER)
def test_modulus_and_quotient_do_not_overflow_on_the_way(dtype):
    z, w = (samples(dtype, np.finfo(dtype).maxexp - 3, seed) for seed in (0, 1))
    assert_close(run_map("abs", z, dtype=z.real.dtype), abs(z.astype(HIGHER[dtype])), 2)
    assert_close(run_map("divide", z, w), z.astype(HIGHER[dtype]) / w, 3)


@pytest.mark.parametrize("dtype", HIGHER)
def test_powers_are_accurate(dtype):
    z, w = samples(dtype, 2), samples(dtype, 1, 1)
    assert_close(run_map("power", z, w), z.astype(HIGHER[dtype]) ** w, 16)
    np.testing.assert_array_equal(run_map("power", np.zeros(2, dtype), np.array([0, 2], dtype)), [1, 0])


@pytest.mark.parametrize("name", ["sqrt", "log"])
def test_zeros_and_infinities_choose_the_side_of_a_branch_cut(name):
    z = np.empty(36, np.complex64)
    z.real, z.imag = all_pairs([-np.inf, -4, -0.0, 0.0, 4, np.inf])
    with np.errstate(all="ignore"):
        actual, expected = run_map(name, z).view(np.float32), UNARY[name](z).view(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))


def test_powers_of_zero_and_infinity_are_stocks():
    z, w = np.array([[np.inf, np.inf, -np.inf, 0], [2, -1, 0.5, -1]], np.complex64)
    np.testing.assert_array_equal(run_map("power", z, w).real, [np.inf, 0, np.nan, np.nan])


def test_division_recovers_infinities_and_zeros():
    z, w = np.array([[1 + 1j, 1 + 1j, 6], [0, complex(np.inf, np.inf), 2]], np.complex64)
    np.testing.assert_array_equal(run_map("divide", z, w), [complex(np.inf, np.inf), 0, 3])
