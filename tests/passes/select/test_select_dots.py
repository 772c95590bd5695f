"""Dots absorb the transposes that follow them, and long sums with small results are split."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel.ir.verifier import Level, verify
from jax_keel.machine.target import NEON_DOT, host_target
from jax_keel.passes.select import select
from support.graphs import find, graph_of, names
from support.interpreter import WIDE, interpret
from support.stock import assert_same_bits


def integers(*shape, dtype=np.float32):
    """Sums of their products are exact, in any order."""
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


def arranged(function, *arguments, target=None):
    graph = select(graph_of(function, *arguments), target or host_target())
    verify(graph, Level.SELECTED, "arrange_dots")
    return graph


def check(function, *arguments, target=None):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.tree.leaves(jax.jit(function)(*arguments))
    for ours, theirs in zip(interpret(function, *arguments, target=target), expected, strict=True):
        np.testing.assert_array_equal(ours, np.asarray(theirs), strict=True)


def test_a_transpose_of_a_dot_is_absorbed():
    function, arguments = lambda x, y: (x @ y).T, (integers(30, 20), integers(20, 17))
    assert names(arranged(function, *arguments)) == {"dot_general": 1}
    check(function, *arguments)


def test_a_dot_that_others_read_keeps_its_layout():
    graph = arranged(lambda x, y: (x @ y, (x @ y).T), integers(30, 20), integers(20, 17))
    assert names(graph) == {"dot_general": 1, "transpose": 1}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("depth", [4096, 4099])
def test_a_long_sum_is_split_and_rounded_once(depth, dtype):
    function, arguments = lambda x, y: (x.T @ y).T, (integers(depth, 20, dtype=dtype), integers(depth, 9, dtype=dtype))
    assert max(op.result.size for op in find(arranged(function, *arguments), "dot_general")) >= 8 * 20 * 9
    check(function, *arguments)


@pytest.mark.parametrize(
    ("operand", "result"),
    [(np.complex64, np.complex64), (np.int32, np.int32), (np.int8, np.int32), (np.uint8, np.uint32)],
)
def test_tiles_take_complex_and_integer_products(operand, result):
    def function(x, y):
        return jnp.einsum("mk,nk->nm", x, y, preferred_element_type=result)

    x, y = integers(33, 50, 2, dtype=np.int32), integers(19, 50, 2, dtype=np.int32)
    factors = np.array([1, 1j] if operand is np.complex64 else [123_456_789, 1])
    x, y = (x @ factors).astype(operand), (y @ factors).astype(operand)
    assert {op.family for op in find(arranged(function, x, y), "dot_general")} == {"contraction"}
    check(function, x, y)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, bool])
def test_narrow_integer_sums_wrap_and_boolean_ones_saturate(dtype):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(1 << 16, size=shape) * (rng.random(shape) < 0.1) for shape in ((33, 50), (50, 19)))
    assert [op.family for op in find(arranged(jnp.dot, x.astype(dtype), y.astype(dtype)), "dot_general")] == [
        "contraction"
    ]
    check(jnp.dot, x.astype(dtype), y.astype(dtype))


@pytest.mark.parametrize("result", [np.int32, np.uint32, np.int8])
@pytest.mark.parametrize(
    ("left", "right", "depth", "in_floats"),
    [
        (np.int8, np.int8, 1024, True),
        (np.int8, np.int8, 3001, True),
        (np.uint8, np.uint8, 700, True),
        (np.uint8, np.int8, 1500, True),
        (np.uint8, np.uint8, 5000, False),
        (np.int16, np.int8, 300, False),
    ],
)
def test_small_integers_are_summed_exactly_in_floats(left, right, depth, in_floats, result):
    def extreme(dtype, shape):
        """Near the largest magnitude, and often odd, so that a sum which is too long would be rounded."""
        limits, steps = np.iinfo(dtype), np.random.default_rng(0).integers(2, size=shape)
        return (limits.min + steps if limits.min else limits.max - steps).astype(dtype)

    def function(x, y):
        return (x.astype(np.int32) @ y.astype(np.int32)).astype(result)

    x, y = extreme(left, (13, depth)), extreme(right, (depth, 19))
    target = dataclasses.replace(host_target(), byte_dot_depth=0)
    assert {op.result.dtype.is_float for op in find(arranged(function, x, y, target=target), "dot_general")} == {
        in_floats
    }
    check(function, x, y, target=target)


@pytest.mark.parametrize(("depth", "in_floats"), [(64, False), (62, True)])
def test_bytes_stay_integers_where_the_cpu_multiplies_them(depth, in_floats):
    function = partial(jnp.matmul, preferred_element_type=np.int32)
    graph = arranged(function, integers(13, depth, dtype=np.uint8), integers(depth, 19, dtype=np.int8), target=NEON_DOT)
    assert [op.result.dtype.is_float for op in find(graph, "dot_general")] == [in_floats]


def test_a_large_convolution_of_small_integers_is_exact():
    def function(x, w):
        layouts = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layouts, preferred_element_type=np.int32)

    rng = np.random.default_rng(0)
    check(function, rng.integers(100, 128, (2, 24, 24, 128), np.int8), rng.integers(100, 128, (3, 3, 128, 64), np.int8))


@pytest.mark.parametrize(("depth", "rows", "columns"), [(1024, 128, 512), (2048, 32, 400)])
def test_a_weights_gradient_is_split_where_a_layer_of_its_size_is_not(depth, rows, columns):
    gradient, x, y = lambda x, y: x.T @ y, integers(depth, rows), integers(depth, columns)
    assert [op.result.rank for op in find(arranged(gradient, x, y), "dot_general")] == [3]
    assert [op.result.rank for op in find(arranged(jnp.matmul, x.T, y), "dot_general")] == [2]
    check(gradient, x, y)


def test_neighbouring_summed_axes_are_split_as_one():
    function, arguments = partial(jnp.einsum, "tsbm,btsn->bmn"), (integers(79, 26, 2, 20), integers(2, 79, 26, 9))
    assert [len(op.lhs.contracting) for op in find(arranged(function, *arguments), "dot_general")][0] == 1
    check(function, *arguments)


@pytest.mark.parametrize("rows", [12, 600], ids=["inline", "shared"])
def test_a_packed_operand_is_not_kept_for_the_next_launch(rows):
    def function(x, ys):
        return lax.map(lambda y: x @ y.T, ys)

    assert_same_bits(function, integers(rows, 200), integers(5, 16, 200))


def test_a_large_result_is_not_split():
    assert names(arranged(jnp.dot, np.empty((512, 4096), np.float32), np.empty((4096, 512), np.float32))) == {
        "dot_general": 1
    }


@pytest.mark.parametrize("target", [None, WIDE], ids=["host", "wide"])
@pytest.mark.parametrize(
    ("layouts", "x", "kernel", "stride", "groups"),
    [
        (("NHWC", "HWIO", "NHWC"), (6, 13, 14, 5), (3, 3, 5, 19), 1, 1),
        (("NHWC", "HWIO", "NHWC"), (4, 15, 16, 16), (3, 3, 8, 32), 2, 2),
        (("NHWC", "HWIO", "NHWC"), (2, 9, 10, 24), (3, 3, 1, 24), 1, 24),
        (("NCHW", "OIHW", "NCHW"), (3, 16, 9, 11), (24, 16, 3, 3), 1, 1),
        (("NCW", "OIW", "NCW"), (2, 12, 301), (10, 12, 5), 3, 1),
    ],
)
def test_convolutions_and_their_gradients(layouts, x, kernel, stride, groups, target):
    def convolve(x, kernel):
        strides = (stride,) * (x.ndim - 2)
        return lax.conv_general_dilated(x, kernel, strides, "SAME", None, None, layouts, groups)

    def function(x, kernel, cotangent):
        y, pull_back = jax.vjp(convolve, x, kernel)
        return y, pull_back(cotangent)

    x, kernel = integers(*x), integers(*kernel)
    check(function, x, kernel, integers(*jax.eval_shape(convolve, x, kernel).shape), target=target)
