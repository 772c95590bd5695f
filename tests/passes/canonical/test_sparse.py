import jax
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCSR

import jax_keel
from support.compare import assert_agrees
from support.stock import on_keel


def product(shape):
    return lambda parts, x: BCSR(parts, shape=shape) @ x


@pytest.mark.parametrize(
    ("dtype", "index", "width"),
    [("float32", "int32", ()), ("float64", "int64", (23,)), ("float32", "int32", (43,)), ("complex128", "int32", (3,))]
    + [("complex64", "int64", ()), ("int32", "int32", ())],
)
def test_a_csr_product_equals_scipys(dtype, index, width):
    rng = np.random.default_rng(0)

    def whole(*shape):
        real, imag = rng.integers(-4, 5, (2, *shape))
        return (real + 1j * imag if "complex" in dtype else real).astype(dtype)

    matrix = scipy.sparse.csr_array(whole(900, 70) * (rng.random((900, 70)) < rng.random((900, 1)) ** 2))
    parts, x = (matrix.data, matrix.indices.astype(index), matrix.indptr.astype(index)), whole(70, *width)
    with jax.enable_x64():
        assert_agrees(on_keel(product(matrix.shape), parts, x) + 0, matrix @ x + 0)
        (kernel,) = jax_keel.explain(product(matrix.shape), parts, x).kernels
    assert kernel.name == ("cpu_csr_sparse_dense_ffi" if dtype == "int32" else "keel_csr_product")


@pytest.mark.parametrize("width", [(), (9,)])
def test_entries_out_of_range_count_for_nothing(width):
    values, x = np.float32([1, np.nan, 2, np.inf, 4]), np.full((3, *width), 10, np.float32)
    parts = values, np.int32([0, 3, 2, -(2**31), 1]), np.int32([-5, 2, 1, 99])
    assert_agrees(on_keel(product((3, 3)), parts, x).reshape(3, -1).T[-1], np.float32([10, 0, 60]))
