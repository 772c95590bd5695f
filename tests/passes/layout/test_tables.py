import jax.numpy as jnp
import numpy as np
import pytest

import jax_keel
from support.stock import assert_same_bits

RNG = np.random.default_rng(0)
AT = RNG.integers(-25, 25, 300, dtype=np.int32)


def table(*shape):
    return RNG.integers(-9, 9, shape).astype(np.float32)


def packs(function, *arguments):
    return sum("pack" in kernel.ops for kernel in jax_keel.explain(function, *arguments).kernels)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x, at: x[:, at], (4, 20)),
        (lambda x, at: x[:, at, :, at[::-1]], (2, 5, 1, 6)),
        (lambda x, at: x[..., at], (2, 3, 20)),
        (lambda x, at: x.at[:, at].add(jnp.arange(900.0).reshape(3, 300)), (3, 20)),
        (lambda x, at: x.at[:, at // 3, at % 7].max(jnp.arange(900.0).reshape(3, 300)), (3, 5, 6)),
    ],
)
def test_a_table_with_shared_indices_is_packed(function, shape):
    assert packs(function, table(*shape), AT) == 1
    assert_same_bits(function, table(*shape), AT)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x, at: x[at], (20, 4)),
        (lambda x, at: x[:, at], (4, 200)),
        (lambda x, at: x[:, at], (17, 20)),
        (lambda x, at: x[:, at[:100]], (4, 20)),
        (lambda x, at: x[:2, at], (4, 20)),
        (lambda x, at: x.at[:2, at].add(1), (4, 20)),
    ],
    ids=["rows already", "rows seldom used", "many streams", "few indices", "part of a row", "part of a row updated"],
)
def test_other_tables_stay(function, shape):
    assert packs(function, table(*shape), AT) == 0
    assert_same_bits(function, table(*shape), AT)
