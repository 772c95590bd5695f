import jax
import numpy as np
import pytest
from jax import lax

from support.stock import assert_same_bits, on_keel

# Its counter carries into the next word.
STATE = np.array([0x12345678, 0x9ABCDEF0, 0xFFFFFFFE, 0xFFFFFFFF], np.uint32)


@pytest.mark.parametrize("algorithm", [lax.RandomAlgorithm.RNG_DEFAULT, lax.RandomAlgorithm.RNG_THREE_FRY])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((), np.uint32), ((3, 7, 5), np.uint32), ((3, 4, 5), np.uint8), ((5, 3), np.uint64)]
)
def test_bits_and_next_state_equal_stocks(shape, dtype, algorithm):
    with jax.enable_x64():
        assert_same_bits(lambda state: lax.rng_bit_generator(state, shape, dtype, algorithm), STATE)


def test_the_stateful_generator_is_uniform_and_draws_afresh():
    def draw(low, high):
        return lax.rng_uniform(low, high, (4000,))

    first, second = (on_keel(draw, np.float32(2), np.float32(4)) for _ in range(2))
    assert first.min() >= 2 and first.max() < 4 and abs(first.mean() - 3) < 0.06
    assert (first != second).mean() > 0.99
    assert set(on_keel(draw, np.int32(-2), np.int32(3))) == {-2, -1, 0, 1, 2}


def test_random_numbers_in_a_nested_loop_are_drawn_on_each_trip():
    def draws(count):
        draw = lambda: lax.fori_loop(0, count, lambda _, x: x + lax.rng_uniform(0.0, 1.0, ()), 0.0)
        return lax.scan(lambda *_: (None, draw()), None, length=8)[1]

    assert len(set(on_keel(draws, 3).tolist())) == 8
