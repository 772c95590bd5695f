import numpy as np
import pytest

from jax_keel.codegen.families import sort
from jax_keel.driver import builds
from jax_keel.ir import dtypes, ops
from jax_keel.machine.target import NEON, host_target
from support.kernels import run_kernel

rng = np.random.default_rng(0)


def sort_kernel(comparator, axis, arrays, target):
    types = [(dtypes.from_numpy(array.dtype), array.shape) for array in arrays]
    region = ops.build([(dtype, ()) for dtype, _ in types for _ in range(2)], comparator)
    graph = ops.build(types, lambda *values: ops.Sort(values, types, [region], dimension=axis).results)
    fusion = ops.Fusion(graph.parameters, types, [graph], family="sort", roots=(0,))
    return sort.schedule(fusion, target)


def run_sort(comparator, axis, *arrays):
    return run_kernel(
        sort_kernel(comparator, axis, arrays, host_target()), arrays, [(x.dtype, x.shape) for x in arrays]
    )


def test_it_builds_for_aarch64():
    kernel = sort_kernel(lambda x, y: ops.compare("LT", x, y), 0, [np.zeros(9, np.float32)], NEON)
    assert "fcmp" in builds.assembly([kernel.code], NEON)


@pytest.mark.parametrize(("shape", "axis"), [((2,), 0), ((64,), 0), ((3, 101), 1), ((2, 37, 3), 1)])
def test_a_comparator_that_is_no_plain_order_sorts_stably(shape, axis):
    def by_difference(_x, _y, left, right):
        return ops.compare("LT", ops.Subtract.of(left, right), ops.constant(0, left.dtype))

    keys, payload = rng.integers(9, size=shape, dtype=np.int16), rng.standard_normal(shape).astype(np.complex64)
    order = np.argsort(keys, axis, kind="stable")
    for found, array in zip(run_sort(by_difference, axis, payload, keys), (payload, keys), strict=True):
        np.testing.assert_array_equal(found, np.take_along_axis(array, order, axis))


@pytest.mark.parametrize("answer", [False, True])
def test_an_inconsistent_comparator_still_gives_a_permutation(answer):
    x = np.arange(77, dtype=np.int32)
    (found,) = run_sort(lambda _x, _y: ops.constant(answer), 0, x)
    assert sorted(found) == list(x)
