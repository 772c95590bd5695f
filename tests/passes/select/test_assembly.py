import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_keel
from support.stock import assert_same_bits

X = np.random.default_rng(0).integers(-2, 3, (300, 5), dtype=np.int32)


def grown(steps, piece):
    def run(x):
        states = [x]
        for _ in range(steps):
            states.append(jnp.concatenate([states[-1], piece(states[-1])], 1))
        return states

    return run


def kernel_names(function, *arguments):
    return [kernel.name for kernel in jax_keel.explain(function, *arguments).kernels]


def by_sum(x):
    return x.sum(1, keepdims=True) % 7


def test_a_chain_that_nothing_else_reads_is_copied_once():
    function = lambda x: grown(20, lambda x: x[:, -3:] * x[:, :3] % 5)(x)[-1]
    names = kernel_names(function, X)
    assert names.count("keel_concatenate") == 1 and "concatenate" not in names
    assert_same_bits(function, X)


def test_a_chain_that_is_read_on_the_way_grows_in_place():
    def function(x):
        states = grown(8, by_sum)(x)
        return states[-1], states[2] + states[-1][:, -7:]

    names = kernel_names(function, X)
    assert "concatenate" not in names and "copy" not in names
    assert_same_bits(function, X)


@pytest.mark.parametrize("function", [lambda x: grown(5, by_sum)(x)[-1], grown(8, by_sum)], ids=["short", "returned"])
def test_other_chains_are_rebuilt(function):
    assert "dynamic_update_slice" not in kernel_names(function, X)
    assert_same_bits(function, X)


def test_the_handler_copies_short_rows_of_every_length():
    pieces = [np.random.default_rng(n).integers(256, size=(70, n), dtype=np.uint8) for n in range(1, 70)]
    assert_same_bits(lambda pieces: jnp.concatenate(pieces, 1), pieces)


@pytest.mark.parametrize(
    ("shape", "start", "is_padded"),
    [((301, 7), (1, 1), True), ((301, 7), (9, 9), True), ((700, 5), (1, 0), False), ((301, 7), None, False)],
    ids=["inside", "moved back inside", "a small part", "at an unknown place"],
)
def test_an_update_of_most_of_a_fill_is_a_pad(shape, start, is_padded):
    def function(x):
        return lax.dynamic_update_slice(jnp.full(shape, 7), x, start or (x[0, 0], 1)) * 2

    assert ("dynamic_update_slice" not in kernel_names(function, X)) == is_padded
    assert_same_bits(function, X)
