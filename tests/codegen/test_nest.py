"""The general schedule gives stock JAX's results, at awkward sizes, without touching a byte outside its buffers."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel.codegen.families.nest import templates
from jax_keel.codegen.schedule import schedule
from jax_keel.driver import builds
from jax_keel.machine.target import AVX2, AVX512, NEON, host_target
from support.compare import assert_agrees
from support.interpreter import WIDE, fused, interpret
from support.stock import assert_same_bits


def normalize(x, axis):
    return (x - x.mean(axis, keepdims=True)) * lax.rsqrt(x.var(axis, keepdims=True) + 1e-5)


def pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), "SAME")


def in_order(x):
    return lax.reduce(x, 0.0, lambda a, b: jnp.where(jnp.abs(b) > jnp.abs(a), b, a), (1,))


def by_falling_indices(x):
    def larger(a, b):
        wins = (a[0] > b[0]) | (a[0] != a[0])
        return lax.select(wins, a[0], b[0]), lax.select(wins | ((a[0] == b[0]) & (a[1] < b[1])), a[1], b[1])

    return lax.reduce((jnp.sign(x), 99 - lax.broadcasted_iota(int, x.shape, 1)), (-jnp.inf, 0), larger, (1,))


def pairs(x):
    return jax.grad(lambda x: lax.rsqrt(((x[:, None] - x[None]) ** 2).sum(-1) + 0.1).sum())(x)


CASES = {
    "scalar": (lambda x: jnp.exp(x) + 1, ()),
    "map with a tail": (lambda x: (jnp.tanh(x) * x, x > 0), (3, 37)),
    "map on threads": (lambda x: x * 2 + 1, (100_003,)),
    "two outer rows": (lambda x, y: x + y, (2, 50_001), (2, 1)),
    "broadcasts": (lambda x, r, c: x * r + c, (5, 41, 67), (67,), (41, 1)),
    "trailing three": (lambda x, y: x * y, (1001, 3), (3,)),
    "transpose": (lambda x: x.transpose(2, 0, 1) + 1, (7, 33, 45)),
    "large transpose": (lambda x: x.T, (259, 130)),
    "transpose of ragged squares": (lambda x, y: x.T * y, (17, 3, 27), (27, 3, 17)),
    "regrouped transpose": (lambda x: x.reshape(6, 10, 4).swapaxes(0, 1).reshape(15, 16) * 2, (12, 20)),
    "reverse and stride": (lambda x: x[::-1, 1::2] + x[:, ::-2][:, :18], (9, 37)),
    "pad": (lambda x: lax.pad(x, 1.5, ((1, -1, 0), (3, 2, 2))), (6, 19)),
    "concatenate": (lambda x, y: jnp.concatenate([x, jnp.sin(y), x], 1), (5, 13), (5, 32)),
    "stack": (lambda x: jnp.stack([x, x * 2, -x], -1), (83,)),
    "many pieces": (lambda x: jnp.concatenate([x * i for i in range(2, 16)]), (5,)),
    "gather": (lambda x, i: x[(i * 9).astype(int)] * 2, (20, 11), (35,)),
    "gather elements": (lambda x, i: jnp.take_along_axis(x, (abs(i) * 3).astype(int) % 11, 1), (20, 11), (20, 3)),
    "gather of pairs": (lambda x, i: jnp.take_along_axis(x, i.astype(int), 1, mode="clip"), (4, 2), (4, 1)),
    "update": (lambda x, u: lax.dynamic_update_slice(x, u * 2, (u[0, 0].astype(int), 99)), (9, 30), (2, 11)),
    "update from itself": (lambda x: x.at[1:].set(x[:-1] * 2), (70, 9)),
    "stencil": (lambda u: u.at[1:-1, 1:-1].add(u[2:, 1:-1] + u[1:-1, :-2]), (41, 53)),
    "rolls": (lambda x: sum(jnp.roll(x, 2 - axis, axis) * axis for axis in range(3)).sum(2), (9, 7, 45)),
    "long concatenation": (lambda x, y: jnp.concatenate([x, y, -x]), (30_001,), (19,)),
    "row sums": (lambda x: x.sum(1), (13, 101)),
    "column sums": (lambda x: (x * x).sum(0), (101, 77)),
    "narrow column sums": (lambda x: x.sum(0), (30_001, 3)),
    "middle axis": (lambda x: x.max((0, 2)), (40, 5, 333)),
    "whole sum": (lambda x: (jnp.diff(x, axis=1) ** 2).sum(), (37, 41, 43)),
    "argmax": (lambda x: (x.argmax(1), x.argmin(0), x.argmax()), (301, 119)),
    "first of equals": (lambda x: (jnp.sign(x).argmax(1), jnp.sqrt(x + 2).argmin(1), (x > 9).argmax(0)), (19, 150)),
    "argmax by falling indices": (by_falling_indices, (5, 70)),
    "any and all": (lambda x: ((x > 2).any(1), (x > -2).all(0)), (45, 70)),
    "a user's region": (in_order, (21, 50)),
    "softmax": (lambda x: jax.nn.softmax(x), (50, 103)),
    "short softmax": (lambda x: jax.nn.log_softmax(x), (131, 10)),
    "many short rows": (lambda x: jax.nn.logsumexp(x, 1), (30_011, 7)),
    "a long chain": (lambda x: functools.reduce(lambda y, _: jnp.tanh(y + x), range(16), x), (9001,)),
    "softmax down columns": (lambda x: jax.nn.softmax(x, 1), (3, 40, 27)),
    "layer norm's gradient": (jax.grad(lambda x: jnp.sin(normalize(x, -1)).sum()), (4, 9, 72)),
    "batch norm's gradient": (jax.grad(lambda x: jnp.sin(normalize(x, (0, 1))).sum()), (40, 50, 24)),
    "pool": (pool, (2, 9, 11, 5)),
    "pairs": (pairs, (70, 3)),
    "nearest": (lambda x, c: ((x[:, None] - c) ** 2).sum(-1).argmin(1), (203, 16), (9, 16)),
    "integer product": (lambda x, y: (x * 9).astype(int) @ (y * 9).astype(int), (5, 2100), (2100, 9)),
    "complex": (lambda x: (lax.complex(x, x + 1) ** 2).sum(0), (9, 21)),
    "random": (lambda x: jax.random.uniform(jax.random.key(x.astype(int)), (7, 33)), ()),
}


def arguments_of(shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("form", ["host", "wide", "generic"])
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_stock(name, form):
    function, *shapes = CASES[name]
    arguments = arguments_of(shapes)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.tree.leaves(jax.jit(function)(*arguments))
    actual = interpret(function, *arguments, generic=form == "generic", target=WIDE if form == "wide" else None)
    assert_agrees(actual, expected, tolerance=2e-5)


def kernels_of(function, arguments, target, generic=False):
    graph = schedule(fused(function, *arguments, generic=generic, target=target), target, generic=generic)
    return [op.kernel for op in graph.ops if op.name == "fusion"]


@pytest.mark.parametrize("target", [NEON, AVX512], ids=lambda target: target.name)
def test_code_is_generated_for_other_cpus(target):
    for function, *shapes in CASES.values():
        codes = [kernel.code for kernel in kernels_of(function, arguments_of(shapes), target)]
        assert builds.object_code(codes, target).startswith(b"\x7fELF")


@pytest.mark.parametrize("function", [jnp.sin, jnp.sum, jnp.mean, jnp.var, jnp.argmax, jnp.transpose, jax.nn.softmax])
@pytest.mark.parametrize(
    "shapes", [[(20, 17), (21, 17), (11, 19)], [(30, 17), (45, 19), (130, 23)]], ids=["short sums", "sums by runs"]
)
def test_generic_code_serves_many_shapes(function, shapes):
    names = [
        [kernel.code.name for kernel in kernels_of(function, arguments_of([shape]), host_target(), generic=True)]
        for shape in shapes
    ]
    assert names[1:] == names[:-1]


@pytest.mark.parametrize(
    ("function", "is_generic"),
    [(jnp.sin, True), (lambda x: x > 0, False), (lambda x: x[:, ::2], False), (lambda x: jnp.repeat(x, 2, 1), False)],
)
def test_a_larger_nest_is_generic_only_if_it_fills_its_vectors(function, is_generic):
    (kernel,) = kernels_of(function, arguments_of([(100, 101)]), AVX2, generic=True)
    assert bool(kernel.extents) == is_generic


TEMPLATED = {
    "map": lambda x: jnp.tanh(x) * 2,
    "row sums": lambda x: x.sum(1),
    "column maxima": lambda x: x.max(0),
    "argmax": lambda x: x.argmax(1),
    "whole sum": jnp.sum,
    "transpose": jnp.transpose,
    "slices": lambda x: x[1:, 2:] + x[:-1, :-2],
    "reverse": lambda x: x[::-1, ::-1],
    "strides": lambda x: x[::2, ::3],
    "broadcasts": lambda x: x * x[0] + x[:, :1],
    "iota": lambda x: x + jnp.arange(x.shape[1]) * (jnp.arange(x.shape[0])[:, None] > 3),
    "complex": lambda x: lax.complex(x, x).T[1:],
    "softmax": jax.nn.softmax,
}


@pytest.mark.parametrize("target", [AVX2, AVX512], ids=lambda target: target.name)
@pytest.mark.parametrize("name", TEMPLATED)
def test_a_remembered_kernel_is_the_one_that_would_be_written(name, target, monkeypatch):
    def described(shape):
        kernels = kernels_of(TEMPLATED[name], arguments_of([shape]), target, generic=True)
        return [dataclasses.replace(kernel, code=kernel.code.name).__dict__ for kernel in kernels]

    # Numbers that coincide in one shape, or are each other's doubles, differ in the next.
    shapes = [(6, 12), (6, 13), (12, 6), (12, 12), (13, 13), (2, 4), (3, 3), (5, 16), (16, 5), (2, 33), (200, 300)]
    monkeypatch.setattr(templates, "_templates", {})
    remembered = [described(shape) for shape in shapes]
    for shape, kernels in zip(shapes, remembered, strict=True):
        templates._templates.clear()
        assert described(shape) == kernels


def test_a_new_shape_needs_no_code_written(monkeypatch):
    (first,) = kernels_of(jnp.sin, arguments_of([(20, 17)]), AVX2, generic=True)
    monkeypatch.delattr(templates, "emit")
    (second,) = kernels_of(jnp.sin, arguments_of([(45, 19)]), AVX2, generic=True)
    assert (second.code, second.extents) == (first.code, (45 * 19,))


def test_a_result_may_take_the_memory_of_an_operand_that_it_reads_in_step():
    def function(x, total, other):
        return x * 2, total + x.sum(1), other[::-1] + x.max(1)

    (kernel,) = kernels_of(function, arguments_of([(9, 40), (9,), (9,)]), host_target())
    assert set(kernel.reuses) == {(0, 0), (1, 1), (2, 1)}
    arguments = [np.round(9 * x) for x in arguments_of([(90, 400), (90,), (90,)])]
    donating = jax.jit(function, donate_argnums=(0, 1, 2))
    results = donating(*[jax.device_put(x, jax.devices("keel")[0]) + 0 for x in arguments])
    for ours, expected in zip(results, function(*arguments), strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_a_48_bit_mask_in_a_minor_kernel_compiles():
    """It becomes a blend of words, on which LLVM aborts in an `optnone` function."""

    def step(seeds):
        return (seeds * np.uint64(0x5DEECE66D) + np.uint64(11)) & np.uint64(2**48 - 1)

    seeds = np.arange(20_002, dtype=np.uint64)
    with jax.enable_x64():
        found, _ = interpret(lambda seeds, x: (step(seeds), jnp.tanh(x)), seeds, np.ones(200_000, np.float32))
    np.testing.assert_array_equal(found, step(seeds))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_generic_code_folds_every_element_of_a_long_row(dtype):
    for shape in [(9, 511), (9, 512), (8, 513), (4, 1055), (40_001,), (40_032,)]:
        x = np.random.default_rng(0).integers(-9, 10, shape).astype(dtype)
        x[..., -1] = 10
        assert_same_bits(lambda x: (x.sum(-1), x.argmax(-1), x - x.max(-1, keepdims=True)), x)


@pytest.mark.parametrize("form", ["host", "wide", "generic"])
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_numbers_keep_their_places_through_vectors(dtype, form):
    def function(z, w):
        return z * w, z.imag, lax.complex(w.imag, w.real), jnp.pad(z, 3), jnp.full_like(z, 2 - 1j)

    for length in (3, 8, 37, 20_011):
        z, w = np.random.default_rng(0).integers(-9, 10, (2, length, 2)) @ [1, 1j]
        with jax.enable_x64(True):
            arguments = [z.astype(dtype), w.astype(dtype)]
            actual = interpret(function, *arguments, generic=form == "generic", target=WIDE if form == "wide" else None)
        expected = z * w, z.imag, w.imag + 1j * w.real, np.pad(z, 3), np.full_like(z, 2 - 1j)
        assert all(np.array_equal(x, y) for x, y in zip(actual, expected, strict=True))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("count", [2, 3, 7, 17, 45])
def test_complex_numbers_that_lie_apart_keep_their_parts(dtype, count):
    x = (np.arange(2000 * 45) * (1 - 2j)).reshape(2000, 45).astype(dtype)
    at = np.random.default_rng(0).integers(45, size=(2000, count))
    with jax.enable_x64():
        assert_same_bits(lambda x, at: (jnp.take_along_axis(x, at, 1), x[:count, ::9].T), x, at)


@pytest.mark.parametrize("dtype", [np.uint8, jnp.bfloat16, np.float32])
@pytest.mark.parametrize("extent", [7, 9, 17, 35])
def test_an_axis_shorter_than_a_vector_is_transposed_in_smaller_squares(dtype, extent):
    x = np.random.default_rng(0).integers(200, size=(10_001, extent)).astype(dtype)
    assert_same_bits(lambda x: (x.T, x.reshape(extent, -1).T), x)


@pytest.mark.parametrize("repeats", [2, 3, 5])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_long_pieces_may_end_within_a_repeat(repeats, dtype):
    def function(x):
        return jnp.concatenate([x[:3], jnp.repeat(x, repeats), x[: 4 * repeats - 3] * 2, jnp.repeat(-x, repeats)])

    assert_same_bits(function, np.arange(20_001).astype(dtype))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, jnp.float8_e4m3fn, jnp.float4_e2m1fn])
def test_narrow_floats_pass_through_pads_and_concatenations(dtype):
    def function(x, y):
        return jnp.pad(x, [(1, 2), (2, 1)], constant_values=-1.5), jnp.concatenate([x, y, x]) * 2

    assert_same_bits(function, *np.random.default_rng(0).standard_normal((2, 9, 37)).astype(dtype))


@pytest.mark.parametrize(
    ("function", "shape", "fetches"),
    [
        (lambda x: jnp.sinh(x).sum(0), (700, 1000), True),
        (lambda x: x.sum(0), (700, 1000), False),
        (lambda x: jnp.sinh(x).sum(1), (700, 1000), False),
        (lambda x: jnp.sinh(x).sum(0), (7000, 100), False),
        (lambda x: jnp.sinh(x).sum(0), (50, 1000), False),
    ],
)
def test_a_costly_sweep_down_long_columns_fetches_rows_ahead(function, shape, fetches):
    graph = schedule(fused(function, np.zeros(shape, np.float32)), host_target())
    assert any("llvm.prefetch" in op.scheduled.code.definition for op in graph.ops if op.name == "fusion") == fetches


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
def test_every_third_element_up_to_the_end_of_an_array(dtype):
    """The last, partial vector of a row spans three vectors of memory, and in the last row more than there is."""
    with jax.enable_x64():
        assert_same_bits(lambda x: x[:, ::3], np.arange(2000 * 64).reshape(2000, 64).astype(dtype))
