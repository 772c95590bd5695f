"""Small matrix products of every shape share one kernel."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from jax_keel.codegen.shared import small_dots
from jax_keel.driver import builds
from jax_keel.ir import dtypes, ops
from jax_keel.ir.graph import types_of
from jax_keel.machine.target import AVX512, NEON, host_target
from support.generator.coverage import observing
from support.kernels import run_kernel
from support.stock import on_keel

HOST = host_target()
WIDE = dataclasses.replace(HOST, vector_bytes=64, vector_registers=32, cheap_masks=True)
PLAIN = ops.Side((), (1,)), ops.Side((), (0,))
BATCHED = ops.Side((0,), (2,)), ops.Side((0,), (1,))


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(dtype)


def kernel_of(x, y, sides=PLAIN, target=HOST, then=lambda x: x, result=None, **attributes):
    def product(x, y):
        dot = ops.Contraction([x, y], [(result or x.dtype, ())], lhs=sides[0], rhs=sides[1], **attributes)
        return then(dot.like([x, y], dot.infer()).result)

    region = ops.build([(dtypes.from_numpy(a.dtype), a.shape) for a in (x, y)], product)
    fusion = ops.Fusion(region.parameters, types_of(region.results), [region], family="contraction", roots=(0,))
    return small_dots.schedule(fusion, target)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("target", [HOST, WIDE], ids=["host", "wide"])
def test_one_kernel_serves_every_shape_and_stays_inside_its_buffers(dtype, target):
    names = set()
    for columns in range(64, 130, 3):
        batch = [(), (3,)][columns % 2]
        rows, depth = 24 + columns % 7, [1, 37, columns][columns % 5 % 3]
        x, y = integers(*batch, rows, depth, dtype=dtype), integers(*batch, depth, columns, dtype=dtype)
        kernel = kernel_of(x, y, BATCHED if batch else PLAIN, target)
        names.add(kernel.code.name)
        np.testing.assert_array_equal(run_kernel(kernel, [x, y], [(dtype, (*batch, rows, columns))])[0], x @ y)
    assert len(names) == 1


def test_other_products_get_kernels_of_their_own():
    square = integers(64, 64)
    assert kernel_of(square, square)
    assert not kernel_of(square, square, (PLAIN[1], PLAIN[1]))
    assert not kernel_of(square, square, (PLAIN[0], PLAIN[0]))
    assert not kernel_of(square, square, permutation=(1, 0))
    assert not kernel_of(square, square, then=ops.Tanh.of)
    assert not kernel_of(square, square, result=dtypes.F64)
    assert not kernel_of(*[square.astype(np.float16)] * 2)
    for rows, depth, columns in [(23, 64, 64), (64, 64, 3), (64, 257, 64), (64, 64, 513), (1025, 64, 64)]:
        assert not kernel_of(integers(rows, depth), integers(depth, columns))


def test_it_builds_for_other_cpus():
    for target, word in ((AVX512, "zmm"), (NEON, "fmla")):
        assert word in builds.assembly([kernel_of(integers(64, 64), integers(64, 64), target=target).code], target)


def test_a_chain_of_new_shapes_has_one_kernel():
    x, weights, names = integers(30, 64), [integers(64 + n, 65 + n) for n in range(3)], set()

    def note(stage, graph, _):
        names.update(op.kernel.code.name for op in graph.ops if stage.name == "order")

    with observing(note):
        result = on_keel(lambda x, a, b, c: jnp.dot(jnp.dot(jnp.dot(x, a), b), c), x, *weights)
    np.testing.assert_array_equal(result, x @ weights[0] @ weights[1] @ weights[2])
    assert len(names) == 1
