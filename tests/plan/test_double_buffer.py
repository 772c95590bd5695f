import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel.codegen.schedule import schedule
from jax_keel.machine.target import host_target
from jax_keel.plan.double_buffer import double_buffer
from support.interpreter import fused
from support.stock import assert_same_bits

FIELD = np.arange(100 * 90, dtype=np.int32).reshape(100, 90)


def smooth(steps):
    return lambda u: lax.fori_loop(0, steps, lambda i, u: jnp.roll(u, 1, 0) + u * i, u)


def leapfrog(steps):
    return lambda u: lax.fori_loop(0, steps, lambda i, s: (jnp.roll(s[0], 1, 1) - s[1], s[0]), (u, u + 1))


def trips(function):
    graph = double_buffer(schedule(fused(function, FIELD), host_target()))
    return [op.trip_count for op in graph.ops if op.name == "while"]


@pytest.mark.parametrize("steps", [10, 11])
@pytest.mark.parametrize("loop", [smooth, leapfrog])
def test_a_stencil_takes_two_steps_a_trip(loop, steps):
    assert trips(loop(steps)) == [5]
    assert_same_bits(loop(steps), FIELD)


def test_a_carry_that_is_updated_in_place_is_left_alone():
    assert trips(lambda u: lax.fori_loop(0, 10, lambda i, u: u * 3 + i, u)) == [10]


def test_a_loop_whose_condition_must_be_asked_is_left_alone():
    def function(u):
        return lax.while_loop(lambda s: s[0] < u[0, 5], lambda s: (s[0] + 1, jnp.roll(s[1], 1, 0) + s[1]), (0, u))

    assert_same_bits(function, FIELD)
