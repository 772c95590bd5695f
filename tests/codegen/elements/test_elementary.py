"""Elementary functions against NumPy in a higher precision."""

import ctypes
import math

import numpy as np
import pytest
import scipy.special

from support.maps import HOST, WIDE, WITHOUT_FMA, all_pairs, assert_identical, run_map, ulp_errors

HIGHER = {np.float32: np.float64, np.float64: np.longdouble}
UNARY = {
    "exponential": np.exp,
    "exponential_minus_one": np.expm1,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "log_plus_one": np.log1p,
    "tanh": np.tanh,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: np.array([math.erf(value) for value in x.astype(float).tolist()], x.dtype),
    "cbrt": np.cbrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sine": np.sin,
    "cosine": np.cos,
    "tan": np.tan,
}
BINARY = {"atan2": np.arctan2, "power": np.power, "remainder": np.fmod}
SETTINGS = {"vector": (8, HOST), "scalar": (1, HOST), "wide": (16, WIDE), "without-fma": (4, WITHOUT_FMA)}


def specials(dtype):
    info = np.finfo(dtype)
    sizes = np.array([0, 0.5, 1, 2, 3, 2.5, 1e10, info.tiny, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def samples(dtype, count=6000, seed=0):
    """Every binade, the usual range, the edges of overflow, and the neighbours of multiples of pi / 2."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    edges = np.log([float(info.max), float(info.tiny)]).astype(dtype)
    sizes = [
        2 ** rng.uniform(info.minexp, info.maxexp, count),
        2 ** rng.uniform(-12, 12, count),
        rng.uniform(0, 6, count),
        *(abs(edge) + rng.uniform(-1, 1, count // 4) for edge in edges),
        *(abs(edge) + np.arange(-3, 4) * np.spacing(edge) for edge in edges),
        np.round(2 ** rng.uniform(0, 48, count)) * (np.pi / 2),
    ]
    values = np.concatenate(sizes).astype(dtype)
    return np.concatenate([values, -values, specials(dtype)])


def assert_accurate(name, reference, arrays, setting, **attributes):
    lanes, target = SETTINGS[setting]
    with np.errstate(all="ignore"):
        exact = reference(*(x.astype(HIGHER[x.dtype.type]) for x in arrays))
    actual = run_map(name, *arrays, lanes=lanes, target=target, **attributes)
    errors = ulp_errors(actual, exact)
    worst = errors.argmax()
    assert errors[worst] <= 4, f"{name}{[x[worst] for x in arrays]} is {actual[worst]}, not {exact[worst]}"


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("dtype", HIGHER)
@pytest.mark.parametrize("name", UNARY)
def test_unary_functions_are_within_four_ulp(name, dtype, setting):
    assert_accurate(name, UNARY[name], [samples(dtype)], setting)


@pytest.mark.parametrize("dtype", HIGHER)
def test_base_two_is_exact_for_powers_of_two(dtype):
    exponents = np.arange(np.finfo(dtype).minexp, np.finfo(dtype).maxexp).astype(dtype)
    powers = np.ldexp(dtype(1), exponents.astype(int))
    assert_identical(run_map("exp2", exponents), powers)
    assert_identical(run_map("log2", powers), exponents)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("dtype", HIGHER)
@pytest.mark.parametrize("name", BINARY)
def test_binary_functions_are_within_four_ulp(name, dtype, setting):
    rng, x = np.random.default_rng(1), samples(dtype, 2000)
    with np.errstate(all="ignore"):
        # Exponents that bring the power anywhere into range.
        fitting = (rng.uniform(-1, 1, x.size) * np.finfo(dtype).maxexp / np.log2(np.abs(x))).astype(dtype)
    left, right = all_pairs(specials(dtype))
    arrays = np.concatenate([x, x, x, left]), np.concatenate([rng.permutation(x), fitting, np.round(fitting), right])
    assert_accurate(name, BINARY[name], arrays, setting)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("dtype", HIGHER)
def test_erf_inv_is_within_four_ulp(dtype, setting):
    rng = np.random.default_rng(0)
    near_one = 1 - 2 ** rng.uniform(np.finfo(dtype).machep - 1, -5, 3000)
    x = np.concatenate([rng.uniform(-1, 1, 6000), near_one, -near_one, samples(dtype, 500)]).astype(dtype)
    assert_accurate("erf_inv", lambda x: np.copysign(scipy.special.erfinv(x.astype(float)), x), [x], setting)


@pytest.mark.parametrize("setting", ["vector", "scalar"])
@pytest.mark.parametrize("name", ["lgamma", "digamma"])
def test_gamma_functions_are_within_six_ulp_even_at_their_roots(name, setting):
    reference = {"lgamma": scipy.special.gammaln, "digamma": scipy.special.digamma}[name]
    near_roots = np.add.outer([1, 1.4616321, 2], np.linspace(-1e-4, 1e-4, 99)).ravel().astype(np.float32)
    x = np.concatenate([samples(np.float32), near_roots])
    x = x[x != -np.inf]
    lanes, target = SETTINGS[setting]
    assert ulp_errors(run_map(name, x, lanes=lanes, target=target), reference(x.astype(float))).max() <= 6
    x = abs(samples(np.float64, 1000))
    np.testing.assert_allclose(run_map(name, x, lanes=lanes), reference(x), rtol=1e-14, atol=1e-15)


def test_digamma_of_negative_numbers_obeys_its_recurrence():
    x = np.concatenate([np.random.default_rng(0).uniform(-20, 0, 999), 1e-9 - np.arange(1, 9)])
    steps = (1 / (x[:, None].astype(np.longdouble) + np.arange(21))).sum(1)
    np.testing.assert_allclose(run_map("digamma", x), scipy.special.digamma(x + 21) - steps, rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize("dtype", HIGHER)
@pytest.mark.parametrize("name", ["sine", "cosine", "tanh"])
def test_variants_for_one_lane_are_within_four_ulp(name, dtype):
    assert_accurate(name, UNARY[name], [samples(dtype)], "scalar", only_here=True)


@pytest.mark.parametrize("name", ["sine", "lgamma", "erf_inv", "remainder"])
def test_a_wide_vector_takes_its_rare_arguments_in_pieces(name):
    arrays = [samples(np.float32, 500, seed) for seed in range(1 + (name in BINARY))]
    assert_identical(run_map(name, *arrays, lanes=64), run_map(name, *arrays, lanes=8))


@pytest.mark.parametrize("name", [*UNARY, *BINARY, "erf_inv"])
def test_bits_do_not_depend_on_the_number_of_lanes(name):
    arrays = [samples(np.float32, 500, seed) for seed in range(1 + (name in BINARY))]
    assert_identical(run_map(name, *arrays, lanes=1), run_map(name, *arrays, lanes=8))


@pytest.mark.parametrize("dtype", HIGHER)
def test_results_that_can_be_exact_are(dtype):
    n = np.arange(1, 200, dtype=dtype)
    assert_identical(run_map("cbrt", n**3), n)
    assert_identical(run_map("power", n, np.full_like(n, 3)), n * n * n)
    assert_identical(run_map("power", np.full_like(n, 2), n - 100), np.ldexp(dtype(1), (n - 100).astype(int)))
    assert_identical(run_map("remainder", n * 7, np.full_like(n, 7)), n * 0)
    for name, at in (("exponential", 0), ("cosine", 0), ("sine", np.pi / 2), ("tanh", 30), ("erf", 7)):
        assert run_map(name, np.array([at], dtype)) == 1, name


@pytest.mark.parametrize("dtype", HIGHER)
@pytest.mark.parametrize("name", ["sine", "cosine", "tan", "lgamma", "digamma", "erf_inv", "remainder"])
def test_a_rare_argument_does_not_change_its_neighbours(name, dtype):
    x = np.concatenate([np.linspace(-50, 50, 401), np.linspace(-1, 1, 99), np.geomspace(1e3, 1e30, 300)]).astype(dtype)
    rare = np.concatenate([specials(dtype), dtype([-2.457, 1e7])])
    others = [np.full(8 * x.size, 0.7, dtype)] * (name == "remainder")
    mixed = np.resize(rare, (x.size, 8))
    mixed[:, 0] = x
    assert_identical(run_map(name, mixed.ravel(), *others)[::8], run_map(name, x.repeat(8), *others)[::8])


@pytest.mark.parametrize("name", ["sine", "cosine", "tan"])
def test_large_float32_angles_are_within_four_ulp_even_beside_a_quarter_turn(name):
    turns = np.arange(1, 3_000_000) * (np.pi / 2)
    nearest = turns[abs(turns.astype(np.float32) - turns) < 1e-4]
    x = np.concatenate([nearest, np.random.default_rng(0).uniform(2**21, 2**23, 200_000)]).astype(np.float32)
    assert_accurate(name, UNARY[name], [x], "vector")


def test_lgamma_of_negative_numbers_keeps_its_accuracy_near_roots_and_poles():
    rng = np.random.default_rng(0)
    roots = np.add.outer([-2.4570247, -2.7476826, -3.1435809, -3.9552943], np.linspace(-1e-5, 1e-5, 41))
    poles = np.add.outer(-np.arange(0.0, 12), [-1e-3, 1e-3, -1e-6, 1e-6, -1e-12])
    x = np.concatenate([rng.uniform(-30, 0, 3000), -np.geomspace(1e-30, 1e6, 300) * np.pi, roots, poles], axis=None)
    libm = ctypes.CDLL("libm.so.6").lgamma
    libm.argtypes, libm.restype = [ctypes.c_double], ctypes.c_double
    for dtype, most in ((np.float32, 4), (np.float64, 12)):
        arguments = np.concatenate([x, [-0.0, -3, -1e30, -np.inf, np.inf, np.nan]]).astype(dtype)
        exact = np.array([libm(value) for value in arguments.tolist()], HIGHER[dtype])
        assert ulp_errors(run_map("lgamma", arguments), exact).max() <= most


@pytest.mark.parametrize("dtype", HIGHER)
def test_remainders_are_exact_whatever_the_quotient(dtype):
    rng = np.random.default_rng(0)
    x, y = (2 ** rng.uniform(-100, 120, (2, 4000)) * rng.choice([-1, 1], (2, 4000))).astype(dtype)
    assert_identical(run_map("remainder", x, y), np.fmod(x, y))
