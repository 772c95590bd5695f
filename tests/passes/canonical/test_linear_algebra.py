"""StableHLO's own cholesky and triangular_solve, which JAX emits where it has no LAPACK rule."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo

from support.stock import assert_close, on_keel


def primitive(lower):
    result = Primitive("raw")
    result.def_abstract_eval(lambda *operands: operands[-1])
    mlir.register_lowering(result, lambda ctx, *operands: [lower(*operands)])
    return result.bind


def matrices(shape, dtype):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype is np.complex64 else 0)
    return (x @ x.conj().swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1])).astype(dtype)


@pytest.mark.parametrize(("shape", "dtype"), [((30, 30), np.float32), ((2, 3, 5, 5), np.complex64)])
@pytest.mark.parametrize("lower", [False, True])
def test_cholesky(shape, dtype, lower):
    factor, a = primitive(lambda a: stablehlo.cholesky(a, lower=lower)), matrices(shape, dtype)
    expected = np.linalg.cholesky(a)
    np.testing.assert_allclose(on_keel(factor, a), expected if lower else expected.conj().mT, atol=1e-5)
    assert np.isnan(on_keel(factor, -a)).all()


@pytest.mark.parametrize("transpose", ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"])
@pytest.mark.parametrize("left", [False, True])
def test_triangular_solve(transpose, left):
    solve = primitive(
        lambda a, b: stablehlo.triangular_solve(a, b, left, left, False, stablehlo.TransposeAttr.get(transpose))
    )
    a = matrices((2, 9, 9), np.complex64)
    assert_close(solve, a, a[:, :, :4] + 1 if left else a[:, :4] + 1)


def test_narrow_floats_are_solved_in_float32():
    a = matrices((9, 9), np.float32).astype(jnp.bfloat16)
    assert_close(lambda a: lax.linalg.triangular_solve(a, a + 1, lower=True, left_side=True), a, tolerance=2e-2)
