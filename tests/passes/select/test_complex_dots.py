import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_keel
from support.compare import assert_agrees
from support.stock import on_keel

EXTENTS = {"b": 2, "m": 40, "k": 30, "l": 3, "n": 36, "f": 2}


def whole_numbers(letters, seed):
    """Their sums are exact."""
    real, imag = np.random.default_rng(seed).integers(-4, 5, (2, *map(EXTENTS.get, letters)))
    return (real + 1j * imag).astype(np.complex64)


def real_dots(function, *arguments):
    kernels = jax_keel.explain(function, *arguments).kernels
    return ["complex" not in kernel.results[0] for kernel in kernels if "dot_general" in kernel.ops]


@pytest.mark.parametrize(
    "spec", "mk,k->m k,kn->n mk,kn->mn km,kn->mn fk,nk->fn mk,fk->fm bmk,bkn->bmn mkl,lfk->mf mk,kn->nm".split()
)
def test_a_complex_dot_is_one_real_dot_with_either_operand_conjugated(spec):
    x, y = map(whole_numbers, spec.split("->")[0].split(","), (0, 1))
    assert real_dots(lambda x, y: jnp.einsum(spec, x, y), x, y) == [True]

    def products(numpy, x, y):
        return [numpy.einsum(spec, *pair) for pair in itertools.product((x, x.conj()), (y, y.conj()))]

    for found, expected in zip(on_keel(lambda x, y: products(jnp, x, y), x, y), products(np, x, y), strict=True):
        assert_agrees(found + 0, expected + 0)


def test_a_conjugated_matrix_is_not_copied():
    x, y = np.ones((300, 300), np.complex64), np.ones(300, np.complex64)
    for function in (lambda x, y: x.conj() @ y, lambda x, y: y @ x.conj()):
        assert jax_keel.explain(function, x, y).scratch_bytes < x.nbytes / 4


def test_a_map_that_only_resembles_a_conjugate_is_computed():
    x, y, z = whole_numbers("mk", 0), whole_numbers("kn", 1), whole_numbers("mk", 2)
    found = on_keel(lambda x, y, z: lax.complex(x.real, -z.imag) @ y, x, y, z)
    assert_agrees(found + 0, (x.real - 1j * z.imag).astype(x.dtype) @ y + 0)


@pytest.mark.parametrize(
    ("function", "letters"),
    [
        (jnp.matmul, ("lf", "fl")),
        (lambda x, y: jnp.exp(x) @ y, ("mk", "k")),
        (lambda x, y: jnp.einsum("mkb,knb->mnb", x, y), ("mkb", "knb")),
    ],
    ids=["small", "a computed matrix times a vector", "batch last"],
)
def test_other_dots_stay_complex(function, letters):
    assert real_dots(function, *map(whole_numbers, letters, (0, 1))) == [False]
