"""Chains of inlined ops are cut before their indices or their code blow up."""

import numpy as np
import pytest

from jax_keel.codegen import index
from jax_keel.errors import KeelError
from support.graphs import names
from support.interpreter import fused, interpret


def shuffle(x, count, scale=1):
    for k in range(count):
        a, b, c = [(6, 35, 11), (10, 21, 11), (7, 22, 15)][k % 3]
        x = x.reshape(a * scale, b, c * scale).transpose(2, 0, 1)
    return x


@pytest.mark.parametrize(("count", "scale"), [(9, 10), (24, 1)])
def test_a_long_chain_of_reshapes_is_stored_on_the_way(count, scale):
    x = np.arange(2310 * scale**2, dtype=np.float32)
    np.testing.assert_array_equal(interpret(lambda x: shuffle(x, count, scale), x)[0], shuffle(x, count, scale))


def test_a_short_chain_is_one_kernel():
    assert names(fused(lambda x: shuffle(x, 3), np.zeros(2310, np.float32)))["fusion"] == 1


def test_short_folds_are_not_all_written_out_within_each_other():
    def nested(x):
        for _ in range(4):
            x = (x ^ 5).sum(-1)
        return x

    x = np.arange(16**4, dtype=np.int32).reshape([16] * 4)
    assert names(fused(nested, x))["fusion"] == 2
    assert interpret(nested, x) == [nested(x)]


def test_a_dividend_past_64_bits_is_an_error():
    with pytest.raises(KeelError, match="64 bits"):
        index.of(index.Axis(1 << 62)) * 5 // 3
