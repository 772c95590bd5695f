"""Every kernel family holds a fold's running value in the same way."""

import math
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel.analysis import numerics
from jax_keel.passes import select
from support.interpreter import WIDE, fused, interpret
from support.stock import assert_same_bits, on_keel

FOLDS = {
    "sum": jnp.sum,
    "cumsum": jnp.cumsum,
    "reverse cumsum": lambda x: lax.cumsum(x, reverse=True),
    "inner product": lambda x: x @ jnp.abs(jnp.sign(x)),
}


def in_each_family(fold, x):
    def in_loop(rows):
        return lax.map(fold, rows)

    rows = np.stack([x] * 8)
    assert "registers" in [getattr(op, "family", None) for op in fused(in_loop, rows, tiny=True).ops]
    return [
        interpret(fold, x)[0],
        interpret(fold, x, generic=True)[0],
        interpret(fold, x, target=WIDE)[0],
        interpret(jax.vmap(fold, 1), rows.T.copy())[0][0],
        on_keel(in_loop, rows)[0],
    ]


@pytest.mark.parametrize(
    ("dtype", "large"), [(np.float32, 1e8), (np.float64, 1e17), (jnp.bfloat16, 1e8), (np.complex64, 1e8j + 1e8)]
)
@pytest.mark.parametrize("name", FOLDS)
def test_small_terms_between_large_ones_survive_in_every_family(name, dtype, large):
    x = np.array([large, *[1] * 19, -large, 0], dtype)
    with jax.enable_x64():
        first, *others = in_each_family(FOLDS[name], x)
    assert np.ravel(first)[0 if name == "reverse cumsum" else -1] == 19
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_a_few_terms_are_added_in_order_in_every_family():
    assert in_each_family(jnp.sum, np.float32([1e8, 1, -1e8, 1])) == [1] * 5


@pytest.mark.parametrize("count", [3, 22, 1003, 70_001])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_keep_infinities_and_the_sign_of_zero(count, dtype):
    x = np.full((4, count), -0.0, dtype)
    x[1, 1] = x[2, 1] = math.inf
    x[2, 2] = x[3, 0] = -math.inf

    def sums(x):
        return [lax.reduce(x, dtype(start), lambda a, b: a + b, (1,)) for start in (0.0, -0.0)]

    with jax.enable_x64():
        for found, zero in zip(on_keel(sums, x), (0.0, -0.0), strict=True):
            np.testing.assert_array_equal(found, [0, math.inf, math.nan, -math.inf])
            assert np.signbit(found[0]) == np.signbit(zero)


def test_negative_zeros_sum_to_zero_in_a_loop_as_on_stock():
    def folds(x):
        return x.sum(), x[:3].sum(), jnp.cumsum(x), x @ jnp.abs(x), x.reshape(3, 3) @ jnp.abs(x[:3])

    assert_same_bits(lambda rows: lax.map(folds, rows), np.full((5, 9), -0.0, np.float32))
    assert_same_bits(folds, np.full(9, -0.0, np.float32))


def test_a_product_may_leave_the_range_of_its_type_on_the_way():
    x = np.repeat(np.float32([2, 0.5]), 200)
    assert on_keel(jnp.prod, x) == on_keel(jnp.cumprod, x)[-1] == 1


def test_a_large_scatter_leaves_other_elements_as_they_are():
    at = np.random.default_rng(0).integers(0, 5, 300_000)
    assert np.signbit(on_keel(lambda x, at: x.at[at].add(1), np.full(10, -0.0, np.float32), at)[5:]).all()
    z = np.full(10, complex(math.inf, 1), np.complex64)
    np.testing.assert_array_equal(on_keel(lambda z, at: z.at[at].multiply(1j), z, at)[5:], z[5:])


def test_only_squares_of_all_pairs_are_summed_as_a_matrix_product_is():
    x, y = np.float32([[1e8, *[1] * 14, -1e8]] * 9), np.zeros((9, 16), np.float32)
    np.testing.assert_array_equal(on_keel(lambda x, y: (x[:, None] - y).sum(-1), x, y), 14)
    np.testing.assert_allclose(on_keel(lambda x, y: jnp.square(x[:, None] - y).sum(-1), x, y), 2e16, rtol=2e-7)


def test_bits_do_not_depend_on_the_thread_count(tmp_path):
    script = """if True:
        import hashlib, jax, numpy as np
        def folds(x):
            sums = x.sum(), x.sum(0), x.sum(1), x.cumsum(0), x[:, :8].T @ x[:, :16], x[:, 0] @ x
            return *sums, jax.ops.segment_sum(x, np.arange(len(x)) % 5, 5)
        for y in jax.jit(folds)(np.random.default_rng(0).standard_normal((3000, 130), np.float32)):
            print(hashlib.sha256(np.asarray(y)).hexdigest())
    """

    def run(threads):
        own = {"JAX_PLATFORMS": "keel", "JAX_KEEL_THREADS": threads, "JAX_KEEL_CACHE_DIR": str(tmp_path / threads)}
        return subprocess.check_output([sys.executable, "-c", script], env=os.environ | own, text=True).split()

    alone = run("1")
    assert len(alone) == 7
    assert run("5") == alone


def test_a_long_float64_sum_inside_another_kernel_is_settled(monkeypatch):
    monkeypatch.setattr(numerics, "MANY_TERMS", 8)
    monkeypatch.setattr(select, "SMALL_OPS", 0)
    x = np.arange(32.0).reshape(1, 32)
    with jax.enable_x64():
        assert on_keel(lambda x, y: jnp.einsum("bk,bk->b", x, y) + 0.5, x, x) == (x * x).sum() + 0.5
