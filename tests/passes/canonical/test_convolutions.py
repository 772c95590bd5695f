"""Convolutions become dots over views, with the same results and without products of inserted zeros."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.graphs import find, graph_of, names, unified_graph


def windows(op, x):
    for axis, size, stride, dilation in zip(
        op.dimensions, op.window_dimensions, op.window_strides, op.window_dilations, strict=True
    ):
        x = np.lib.stride_tricks.sliding_window_view(x, (size - 1) * dilation + 1, axis)[..., ::dilation]
        x = x[(slice(None),) * axis + (slice(None, None, stride),)]
    return x


def dot(op, lhs, rhs):
    left = list(range(lhs.ndim))
    right = list(range(lhs.ndim, lhs.ndim + rhs.ndim))
    shared = op.lhs.batch + op.lhs.contracting
    for axis, other in zip(shared, op.rhs.batch + op.rhs.contracting, strict=True):
        right[other] = axis
    result = [*op.lhs.batch, *(axis for axis in left + right if axis not in shared)]
    return np.einsum(lhs, left, rhs, right, result)


MEANINGS = {
    "constant": lambda op: op.value,
    "broadcast_in_dim": lambda op, x: np.broadcast_to(x, op.result.shape),
    "reshape": lambda op, x: x.reshape(op.result.shape),
    "transpose": lambda op, x: x.transpose(op.permutation),
    "reverse": lambda op, x: np.flip(x, op.dimensions),
    "slice": lambda op, x: x[tuple(map(slice, op.start_indices, op.limit_indices, op.strides))],
    "pad": lambda op, x, _: np.pad(x, list(zip(op.edge_padding_low, op.edge_padding_high, strict=True))),
    "concatenate": lambda op, *parts: np.concatenate(parts, op.dimension),
    "windows": windows,
    "dot_general": dot,
}


def evaluate(graph, *arguments):
    known = dict(zip(graph.parameters, arguments, strict=True))
    for op in graph.ops:
        known[op.result] = MEANINGS[op.name](op, *(known[operand] for operand in op.operands))
    return known[graph.results[0]]


def by_definition(x, kernel, strides, padding, holes, dilations, feature_groups, batch_groups):
    """In the layouts NC..., OI... and NC..."""
    for axis, (hole, (low, high)) in enumerate(zip(holes, padding, strict=True), 2):
        sources = np.arange(-low, (x.shape[axis] - 1) * hole + 1 + high)
        real = (sources >= 0) & (sources % hole == 0) & (sources // hole < x.shape[axis])
        x = np.take(x, np.where(real, sources // hole, 0), axis) * real.reshape(-1, *[1] * (x.ndim - axis - 1))
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel.shape[2:], dilations, strict=True)]
    counts = [max((n - span) // stride + 1, 0) for n, span, stride in zip(x.shape[2:], spans, strides, strict=True)]
    groups = np.split(x, feature_groups, 1) if feature_groups > 1 else np.split(x, batch_groups)
    parts = []
    for inputs, weights in zip(groups, np.split(kernel, len(groups)), strict=True):
        parts.append(np.zeros((len(inputs), len(weights), *counts), x.dtype))
        for tap in np.ndindex(*kernel.shape[2:]):
            bounds = zip(tap, dilations, strides, counts, strict=True)
            taken = inputs[(..., *(slice(t * d, t * d + n * s, s) for t, d, s, n in bounds))]
            parts[-1] += np.einsum("nc...,oc->no...", taken, weights[(..., *tap)])
    return np.concatenate(parts, 1)


@pytest.mark.parametrize("seed", range(120))
def test_any_convolution_keeps_its_results(seed):
    rng = np.random.default_rng(seed)
    rank = seed % 4

    def draw(low, high, count=rank):
        return tuple(rng.integers(low, high + 1, count).tolist())

    feature_groups, batch_groups = [(1, 1), (3, 1), (1, 2)][seed // 4 % 3]
    batch, inputs, outputs = draw(1, 3, 3)
    x = rng.integers(-9, 9, (batch * batch_groups, inputs * feature_groups, *draw(3, 8)), np.int32)
    kernel = rng.integers(-9, 9, (outputs * feature_groups * batch_groups, inputs, *draw(1, 5 - rank // 2)), np.int32)
    window = draw(1, 3), tuple(zip(draw(-2, 4), draw(-1, 4), strict=True)), draw(1, 4), draw(1, 2)
    layouts = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]

    def convolve(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, *window, lax.ConvDimensionNumbers(*layouts), feature_groups, batch_groups
        )

    arguments = x.transpose(np.argsort(layouts[0])), kernel.transpose(np.argsort(layouts[1]))
    actual = evaluate(unified_graph(convolve, *arguments), *arguments)
    expected = by_definition(x, kernel, *window, feature_groups, batch_groups)
    np.testing.assert_array_equal(actual.transpose(layouts[2]), expected, strict=True)


def products(graph):
    dots = find(graph, "dot_general")
    return sum(op.result.size * math.prod(op.operands[0].shape[a] for a in op.lhs.contracting) for op in dots)


def strided(stride):
    layouts = "NHWC", "HWIO", "NHWC"
    return lambda x, kernel: lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=layouts)


@pytest.mark.parametrize(("size", "stride", "dots"), [(3, 2, 4), (1, 2, 1), (4, 2, 4), (8, 8, 1)])
def test_an_input_gradient_multiplies_no_more_than_its_convolution(size, stride, dots):
    x, kernel = jnp.zeros((2, 16, 16, 3)), jnp.zeros((size, size, 3, 5))
    y = jnp.zeros((2, 16 // stride, 16 // stride, 5))
    graph = unified_graph(lambda y, kernel: jax.linear_transpose(lambda x: strided(stride)(x, kernel), x)(y), y, kernel)
    assert products(graph) == products(unified_graph(strided(stride), x, kernel))
    assert names(graph)["dot_general"] == dots


def test_a_convolution_and_its_filter_gradient_share_one_padded_input():
    step = jax.value_and_grad(lambda kernel, x: jnp.sin(strided(1)(x, kernel)).sum())
    assert names(graph_of(step, jnp.zeros((3, 3, 4, 5)), jnp.zeros((2, 8, 8, 4))))["pad"] == 1
