"""A few rows times a large matrix are streamed in either layout, and narrow weights are never written out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel.codegen.families import contraction
from jax_keel.ir import ops
from jax_keel.ir.graph import types_of
from jax_keel.machine.target import host_target
from support.interpreter import WIDE, fused, interpret
from support.kernels import run_kernel


def integers(*shape, dtype=np.float32):
    """Sums of their products are exact, in any order."""
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


def dots(function, *arguments):
    return [op for op in fused(function, *arguments).walk() if isinstance(op, ops.Contraction)]


def check(function, *arguments, expected, along, target=None):
    assert [dot.stream.is_along for dot in dots(function, *arguments)] == [along]
    np.testing.assert_array_equal(interpret(function, *arguments, target=target)[0], expected, strict=True)


@pytest.mark.parametrize("along", [False, True], ids=["in_out", "out_in"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype", "target"),
    [
        (1, 263, 277, np.float32, None),
        (1, 131, 4133, np.float32, None),
        (2, 2100, 67, np.float64, None),
        (3, 256, 288, np.int32, None),
        (7, 301, 933, np.float32, None),
        (8, 901, 333, np.float32, WIDE),
    ],
)
def test_awkward_shapes_with_an_epilogue(rows, depth, columns, dtype, target, along):
    x, w, bias = (integers(*shape, dtype=dtype) for shape in ((rows, depth), (depth, columns), (columns,)))

    def function(x, w, bias):
        return jnp.maximum(x @ (w.T if along else w) + bias, 0)

    with jax.enable_x64():
        stored = w.T.copy() if along else w
        check(function, x, stored, bias, expected=np.maximum(x @ w + bias, 0), along=along, target=target)


@pytest.mark.parametrize(
    ("spelling", "shapes", "along"),
    [
        ("nk,kr->nr", [(300, 260), (260, 3)], True),
        ("kn,kr->nr", [(300, 260), (300, 3)], False),
        ("brk,bkn->rbn", [(2, 3, 260), (2, 260, 270)], False),
        ("bnk,kb->bn", [(3, 260, 270), (270, 3)], True),
        ("rk,khd->rhd", [(2, 260), (260, 9, 32)], False),
        ("rhd,nhd->nr", [(19, 9, 32), (250, 9, 32)], True),
        ("rkp,nkp->nr", [(2, 151, 2), (250, 151, 2)], True),
        ("kr,knp->rnp", [(250, 2), (250, 151, 2)], False),
    ],
)
def test_the_matrix_may_be_either_operand_and_have_more_axes(spelling, shapes, along):
    x, y = (integers(*shape) for shape in shapes)
    check(lambda x, y: jnp.einsum(spelling, x, y), x, y, expected=np.einsum(spelling, x, y), along=along)


@pytest.mark.parametrize("along", [False, True], ids=["in_out", "out_in"])
def test_infinities_and_nans_reach_only_their_own_sums(along):
    x, w = integers(5, 301) + 5, integers(301, 933) + 5
    x[4, 300], w[3, 932] = np.inf, np.nan
    function, stored = (lambda x, w: x @ w.T, w.T.copy()) if along else (jnp.matmul, w)
    check(function, x, stored, expected=(x[:, :, None] * w).sum(1), along=along)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (jnp.matmul, [(1, 256), (256, 256)]),
        (jnp.matmul, [(33, 300), (300, 300)]),
        (jnp.matmul, [(5, 300), (300, 300)]),
        (jnp.matmul, [(1, 9000), (9000, 9)]),
        (lambda x, w: x @ w.T, [(1, 9000), (9, 9000)]),
        (lambda x, w: x @ jnp.exp(w), [(1, 300), (300, 300)]),
        (lambda x, w: x @ w[:, ::2], [(1, 300), (300, 600)]),
        (lambda x, y: x @ (y[:, None] - y), [(1, 300), (300,)]),
    ],
    ids=["small", "many rows", "cached", "short lines", "few lines", "computed", "strided", "never stored"],
)
def test_other_products_are_not_streamed(function, shapes):
    assert not any(dot.stream for dot in dots(function, *[integers(*shape) for shape in shapes]))


DEPTH, COLUMNS, GROUP = 288, 240, 32
VALUES, SCALES = integers(DEPTH, COLUMNS, dtype=np.int8), integers(DEPTH // GROUP, COLUMNS)
SCALED = VALUES * np.repeat(SCALES, GROUP, 0)
CODES = (VALUES + 8).astype(np.uint8)


def by_groups(q, scales):
    return (q.reshape(-1, GROUP, COLUMNS) * scales[:, None]).reshape(DEPTH, COLUMNS)


def from_words(words, scales):
    codes = words[:, None] >> jnp.arange(0, 32, 4, dtype=np.uint32)[:, None] & 15
    return by_groups(codes.astype(np.int8) - 8, scales)


def from_interleaved(pairs, scales):
    codes = jnp.stack([pairs & 15, pairs >> 4], -1).reshape(COLUMNS, DEPTH)
    return ((codes.astype(np.float32) - 8) * jnp.repeat(scales, GROUP, 1)).T


WORDS = (CODES.reshape(-1, 8, COLUMNS).astype(np.uint32) << np.arange(0, 32, 4, np.uint32)[:, None]).sum(1, np.uint32)
SPELLINGS = {
    "bfloat16": (lambda w: w.astype(np.float32), [VALUES.astype(jnp.bfloat16)], VALUES),
    "float16 transposed": (lambda w: w.T.astype(np.float32), [VALUES.T.astype(np.float16, order="C")], VALUES),
    "by channel": (lambda q, scales: q * scales, [VALUES, SCALES[0]], VALUES * SCALES[0]),
    "by group": (lambda q, scales: by_groups(q.astype(np.float32), scales), [VALUES.astype(jnp.int4), SCALES], SCALED),
    "in bfloat16": (by_groups, [VALUES, SCALES.astype(jnp.bfloat16)], SCALED),
    "halves": (lambda p: jnp.concatenate([p & 15, p >> 4]) - 8.0, [CODES[:144] | CODES[144:] << 4], VALUES),
    "interleaved": (from_interleaved, [(CODES[::2] | CODES[1::2] << 4).T.copy(), SCALES.T.copy()], SCALED),
    "words": (from_words, [WORDS, SCALES], SCALED),
    "one of a stack": (lambda q, n: lax.dynamic_index_in_dim(q, n, 0, False), [np.stack([-VALUES, VALUES]), 1], VALUES),
}


@pytest.mark.parametrize("rows", [1, 7, 70])
@pytest.mark.parametrize(("widen", "stored", "matrix"), SPELLINGS.values(), ids=SPELLINGS)
def test_narrow_weights_are_widened_inside_the_dot(widen, stored, matrix, rows):
    def function(x, *stored):
        return x @ widen(*stored).astype(np.float32)

    x, stored = integers(rows, DEPTH), [np.asarray(x, np.int32) if type(x) is int else x for x in stored]
    assert max(value.size for op in fused(function, x, *stored).ops for value in op.results) < matrix.size // 2
    assert [bool(dot.stream) for dot in dots(function, x, *stored)] == [rows < 70]
    np.testing.assert_array_equal(interpret(function, x, *stored)[0], x @ matrix)


@pytest.mark.parametrize("make", [lambda q: jnp.tanh(q * 0.5), lambda q: q * jnp.ones(q.shape).cumsum(0)])
def test_a_matrix_that_is_costly_or_no_narrower_is_computed_once(make):
    graph = fused(lambda x, q: x @ make(q), integers(70, DEPTH), VALUES)
    assert [x.dtype.name for x in graph.ops[-1].operands] == ["float32"] * 2


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4, jnp.int2])
@pytest.mark.parametrize(("rows", "along"), [(1, False), (1, True), (9, True)])
def test_every_code_narrower_than_a_byte_keeps_its_value(rows, along, dtype):
    x, codes = integers(rows, 291), np.random.default_rng(0).integers(-8, 8, (291, 243)).astype(dtype)
    stored = codes.T.copy() if along else codes
    (found,) = interpret(lambda x, w: x @ (w.T if along else w).astype(np.float32), x, stored)
    np.testing.assert_array_equal(found, x @ codes.astype(np.float32))


@pytest.mark.parametrize("rows", [1, 5])
def test_threads_beyond_the_parts_share_out_the_columns_with_the_same_bits(rows):
    x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((rows, 701), (701, 939)))
    (fusion,) = [op for op in fused(jnp.matmul, x, w).ops if getattr(op, "family", None) == "contraction"]
    arrays = [x if operand.shape == x.shape else w for operand in fusion.operands]
    few, many = (contraction.schedule(fusion, host_target(), threads=threads) for threads in (2, 12))
    # Chunks are whole steps of several vectors, so longer vectors give fewer.
    assert few.chunks == 2 and 8 <= many.chunks <= 12
    first, second = (run_kernel(kernel, arrays, types_of(fusion.results))[0] for kernel in (few, many))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first.sum(0), x.astype(np.float64) @ w, atol=1e-4)
