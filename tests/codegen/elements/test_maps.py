"""Maps with exact results, at the edges of every type, against stock XLA and ml_dtypes."""

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import lax

from jax_keel.driver import builds
from jax_keel.errors import KeelError
from jax_keel.ir import dtypes
from jax_keel.machine.target import AVX512, NEON
from support.maps import HOST, WITHOUT_FMA, all_pairs, assert_identical, map_kernel, run_map, run_maps, scalar_op
from support.stock import assert_same_bits

INTEGERS = [dtype.numpy for dtype in dtypes.ALL.values() if dtype.is_integer]
NARROW = [dtype.numpy for dtype in dtypes.ALL.values() if dtype.is_float and dtype.bits < 32]
SHARED = {"add": lax.add, "subtract": lax.sub, "multiply": lax.mul, "divide": lax.div, "remainder": lax.rem}
SHARED |= {"maximum": lax.max, "minimum": lax.min}
INTEGER_BINARY = SHARED | {
    "shift_left": lax.shift_left,
    "shift_right_arithmetic": lax.shift_right_arithmetic,
    "shift_right_logical": lax.shift_right_logical,
}
INTEGER_UNARY = {"negate": lax.neg, "sign": lax.sign, "popcnt": lax.population_count, "count_leading_zeros": lax.clz}
FLOAT_UNARY = {
    "negate": lax.neg,
    "abs": lax.abs,
    "sign": lax.sign,
    "floor": lax.floor,
    "ceil": lax.ceil,
    "sqrt": lax.sqrt,
    "round_nearest_afz": lax.round,
    "round_nearest_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
}


def stock(function, *arrays):
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, jax.jit(function)(*arrays))


def integer_edges(dtype):
    info = ml_dtypes.iinfo(dtype)
    values = {info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, info.bits - 1, info.bits, info.max - 1, info.max}
    return np.array([x for x in sorted(values) if info.min <= x <= info.max], dtype)


def float_edges(dtype):
    sizes = [0, 0.25, 0.49999997, 0.5, 1, 1.5, 2.5, 7, 127.5, 256, 2.0**23 + 1, 2.0**31, 2.0**32, 2.0**63, 2.0**64]
    sizes = np.array([*sizes, np.inf, np.nan])
    with np.errstate(over="ignore"):
        return np.concatenate([sizes, -sizes]).astype(dtype)


def assert_like_stock(unary, binary, values):
    x, y = all_pairs(values)
    expected = stock(lambda x, y: [f(x) for f in unary.values()] + [f(x, y) for f in binary.values()], x, y)
    ops = [scalar_op(name, [x.dtype] * (1 + (name in binary)), x.dtype) for name in unary | binary]
    for lanes in (1, 8):
        for op, actual, wanted in zip(ops, run_maps(ops, [x, y], lanes), expected, strict=True):
            assert_identical(actual, wanted, op.name)


@pytest.mark.parametrize("dtype", [dtype for dtype in INTEGERS if ml_dtypes.iinfo(dtype).bits >= 8], ids=str)
def test_integer_edges_are_stocks(dtype):
    assert_like_stock(INTEGER_UNARY, INTEGER_BINARY, integer_edges(dtype))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_four_bit_integers_wrap_as_stocks(dtype):
    x = np.arange(16).astype(dtype)
    # On jax 0.10.2, stock counts the ones of the sign's extension too.
    assert_like_stock({name: f for name, f in INTEGER_UNARY.items() if name != "popcnt"}, INTEGER_BINARY, x)
    assert run_map("popcnt", x).astype(int).tolist() == [n.bit_count() for n in range(16)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_float_edges_are_stocks(dtype):
    assert_like_stock(FLOAT_UNARY, SHARED, float_edges(dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_nextafter_is_stocks_also_when_folded_or_broadcast(dtype):
    x, y = all_pairs(np.append(float_edges(dtype), [np.finfo(dtype).max, np.finfo(dtype).tiny]))

    def steps(x, y):
        folded = [lax.nextafter(dtype(a), dtype(b)) for a, b in [(1, 2), (1, -2), (0, -1), (-0.0, 0), (np.inf, 0)]]
        return lax.nextafter(x, y), lax.nextafter(lax.nextafter(x, y), y), lax.nextafter(x, y[3]), folded

    with jax.enable_x64(True):
        assert_same_bits(steps, x, y)


def test_integer_powers_wrap_and_negative_ones_vanish():
    x, y = all_pairs(np.arange(-5, 40, dtype=np.int32))
    pairs = zip(x.tolist(), y.tolist(), strict=True)
    expected = np.array([pow(a, n, 1 << 32) if n >= 0 else a ** (n & 1) * (abs(a) == 1) for a, n in pairs])
    assert_identical(run_map("power", x, y), expected.astype(np.int32))


@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_floats_saturate_when_converted_to_integers(source):
    x = float_edges(source)
    for dtype, actual in zip(
        INTEGERS, run_maps([scalar_op("convert", [source], t) for t in INTEGERS], [x]), strict=True
    ):
        info = ml_dtypes.iinfo(dtype)
        expected = [0 if value != value else int(min(max(value, info.min), info.max)) for value in x.tolist()]
        assert_identical(actual, np.array(expected, dtype), str(dtype))


@pytest.mark.parametrize("target", [HOST, WITHOUT_FMA], ids=["host", "baseline"])
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_narrow_floats_convert_as_ml_dtypes(dtype, target):
    codes = np.arange(1 << ml_dtypes.finfo(dtype).bits).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(all="ignore"):
        wide = codes.astype(np.float32)
        assert_identical(run_map("convert", codes, dtype=np.float32, target=target), wide)
        ordered = np.unique(wide[np.isfinite(wide)])
        ties = ordered[:-1] / 2 + ordered[1:] / 2
        near = [np.nextafter(ties, np.float32(limit)) for limit in (-np.inf, np.inf)]
        x = np.concatenate([wide, ties, *near, wide * np.float32(1.04), wide * 2, float_edges(np.float32)])
        x = x if np.isnan(wide).any() else x[~np.isnan(x)]
        assert_identical(run_map("convert", x, dtype=dtype, target=target), x.astype(dtype))


def test_float64_is_rounded_once_on_its_way_to_float16():
    x = 1 + 2.0**-11 + np.array([-(2.0**-40), 0, 2.0**-40])
    assert_identical(run_map("convert", x, dtype=np.float16), x.astype(np.float16))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_bitcasts_keep_every_bit(dtype):
    codes = np.arange(1 << 16, dtype=np.uint16)
    assert_identical(run_map("bitcast_convert", codes.view(dtype), dtype=np.uint16), codes)
    assert_identical(run_map("bitcast_convert", codes, dtype=dtype).view(np.uint16), codes)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_reduce_precision_is_stocks(dtype):
    x = np.concatenate([float_edges(dtype), np.geomspace(1e-4, 6e4, 500).astype(dtype)])
    formats = [(5, 10), (8, 7), (4, 3), (2, 0), (11, 52)]
    ops = [scalar_op("reduce_precision", [dtype], dtype, exponent_bits=e, mantissa_bits=m) for e, m in formats]
    expected = stock(lambda x: [lax.reduce_precision(x, *form) for form in formats], x)
    for form, actual, wanted in zip(formats, run_maps(ops, [x]), expected, strict=True):
        assert_identical(actual, wanted, str(form))


def test_total_order_separates_zeros_and_nans():
    ordered = np.array([-np.nan, -np.inf, -1, -0.0, 0.0, 1, np.inf, np.nan], np.float32)
    i, j = all_pairs(np.arange(8))
    below = run_map("compare", ordered[i], ordered[j], dtype=bool, comparison_direction="LT", compare_type="TOTALORDER")
    assert_identical(below, i < j)


@pytest.mark.parametrize("lanes", [1, 2, 8, 32])
def test_threefry_matches_the_published_vector(lanes):
    words = [np.array([word], np.uint32) for word in (0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3)]
    op = scalar_op("threefry2x32", [np.uint32] * 4, np.uint32, np.uint32)
    assert [int(x[0]) for x in run_maps([op], words, lanes)] == [0xC4923A9C, 0x483DF7A0]


def test_a_map_on_the_wrong_type_is_named():
    with pytest.raises(KeelError, match="sine for int32"):
        run_map("sine", np.zeros(8, np.int32))


@pytest.mark.parametrize("target", [AVX512, NEON], ids=lambda target: target.name)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_maths_is_generated_for_other_targets(dtype, target):
    binary = {"atan2", "power", "remainder", "divide", "maximum", "minimum"}
    unary = set(
        """cbrt cosine digamma erf erf_inv exp2 exponential exponential_minus_one lgamma log log2 log_plus_one logistic
        round_nearest_afz rsqrt sine sqrt tan tanh""".split()
    )
    ops = [scalar_op(name, [dtype] * (1 + (name in binary)), dtype) for name in sorted(unary | binary)]
    code = map_kernel(ops, 64, target.lanes(np.dtype(dtype).itemsize), target).code
    assert ("zmm" if target is AVX512 else "fmla") in builds.assembly([code], target)


def of_every_size(dtype):
    """Runs of small numbers, which divide as floats, and of those round and past the size where that ends."""
    rng = np.random.default_rng(0)
    shifts = np.concatenate([np.arange(64).repeat(16), rng.integers(64, size=1024)]).astype(dtype)
    edges = np.add.outer([-(2**51), -(2**50), 2**50, 2**51, 2**53], np.arange(-2, 3)).repeat(8).astype(dtype)
    return np.concatenate([rng.integers(2**64, size=2048, dtype=np.uint64).astype(dtype) >> shifts, edges])


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_64_bit_division_is_exact_at_every_size(dtype):
    def divisions(x, y):
        return [
            f(x, z) for f in (lax.div, lax.rem) for z in (y, dtype(10), dtype(2**52 + 1), np.int64(-7).astype(dtype))
        ]

    x = of_every_size(dtype)
    with jax.enable_x64():
        assert_same_bits(divisions, np.tile(x, 3), np.concatenate([np.roll(x, 1), np.roll(x, -300), x[::-1]]))


def test_int64_converts_to_the_nearest_float64():
    x = np.concatenate([of_every_size(np.int64), [0, -(2**63), 2**63 - 1]])
    assert_identical(run_map("convert", x, dtype=np.float64), x.astype(np.float64))
