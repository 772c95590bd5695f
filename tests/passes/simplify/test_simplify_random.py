"""Random nests of loops and branches over integer arithmetic and indexing: what `simplify` reasons about most."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.generator.check import check_stages
from support.graphs import graph_of, raw_graph

NUMBERS = (0, 1, 1, 2, 3, 5, 6, 7, -1, -2, -7, 100, 127, -128)
BINARY = (lax.add, lax.add, lax.sub, lax.mul, lax.max, lax.min, lax.div, lax.rem, lax.bitwise_and, lax.bitwise_or)
BINARY += (lax.shift_right_logical, jnp.floor_divide, jnp.remainder)
RELATIONS = (lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne)


class Scope:
    """The scalars and the 2 x 6 arrays that are in sight. Equal seeds trace equal programs."""

    def __init__(self, seed, scalars, arrays, depth):
        self.random, self.scalars, self.arrays, self.depth = random.Random(seed), list(scalars), list(arrays), depth
        self.dtype = arrays[0].dtype

    def number(self):
        return np.array(self.random.choice(NUMBERS)).astype(self.dtype)

    def scalar(self):
        return self.number() if self.random.random() < 0.3 else self.random.choice(self.scalars[-6:])

    def array(self):
        return self.random.choice(self.arrays[-4:])

    def test(self):
        return self.random.choice(RELATIONS)(self.scalar(), self.scalar())

    def state(self):
        return [jnp.asarray(self.scalar()) for _ in range(3)], [self.array() for _ in range(2)]

    def inner(self, seed, state, *more):
        scope = Scope(seed, [*self.scalars[-2:], *state[0], *more], self.arrays[-1:] + state[1], self.depth + 1).grow()
        return [
            [scope.random.choice(pair) for pair in zip(*both, strict=True)]
            for both in zip(state, scope.state(), strict=True)
        ]

    def grow(self):
        kinds = [self.arithmetic] * 4 + [self.view, self.update] * 2 + [self.loop, self.branch] * (self.depth < 2)
        for _ in range(self.random.randint(2, 7)):
            self.random.choice(kinds)()
        return self

    def arithmetic(self):
        x, y = self.scalar(), self.scalar()
        self.scalars.append(
            self.random.choice(
                [
                    *[lambda: self.random.choice(BINARY)(x, y)] * 3,
                    lambda: jnp.where(self.test(), x, y),
                    lambda: lax.clamp(x, self.scalar(), y),
                    lambda: (
                        jnp.asarray(x)
                        .astype(self.random.choice([np.int8, np.uint8, np.uint32, bool]))
                        .astype(self.dtype)
                    ),
                    lambda: self.array()[1, x],
                    lambda: jnp.arange(6, dtype=self.dtype)[x],
                    lambda: self.array().argmax().astype(self.dtype),
                ]
            )()
        )

    def view(self):
        x, y = self.array(), self.array()
        self.arrays.append(
            self.random.choice(
                [
                    lambda: jnp.full_like(x, self.scalar()),
                    lambda: lax.broadcasted_iota(self.dtype, x.shape, self.random.randrange(2)),
                    lambda: jnp.broadcast_to(x[self.random.randrange(2)], x.shape),
                    lambda: jnp.concatenate([x, y], 1)[:, self.random.randrange(2) :: 2],
                    lambda: jnp.concatenate([x[:, :2], y[:, 2:]], 1),
                    lambda: x.T[:, None].transpose(1, 0, 2).reshape(x.shape)[::-1],
                    lambda: jnp.pad(x, 2)[2:4, self.random.randrange(5) :][:, :6],
                    lambda: self.random.choice(BINARY)(x, y),
                ]
            )()
        )

    def update(self):
        x, i, u = self.array(), self.scalar(), self.scalar()
        self.arrays.append(
            self.random.choice(
                [
                    lambda: x.at[:, jnp.asarray(i)].add(u),
                    lambda: x.at[jnp.asarray(self.scalar()), jnp.asarray(i)].set(u),
                    lambda: jnp.where(self.test(), lax.dynamic_update_slice(x, self.array()[:1, :3], (u, i)), x),
                ]
            )()
        )

    def loop(self):
        seed, step = self.random.random(), self.random.choice([1, 1, 2, 3, -1, -2])
        first, limit = (self.scalar() if self.random.random() < 0.3 else self.number() for _ in range(2))
        goes_on = self.random.choice([lax.lt, lax.le] if step > 0 else [lax.gt, lax.ge])
        # Only a strict test with steps of one is sure to end, whatever the bounds.
        is_safe = abs(step) == 1 and goes_on in (lax.lt, lax.gt) and self.dtype.itemsize == 1
        is_safe |= all(
            isinstance(x, np.ndarray) and 3 <= int(x) + 8 * (self.dtype.kind == "i") < 100 for x in (first, limit)
        )
        amount = np.array(step).astype(self.dtype)
        _, _, (scalars, arrays) = lax.while_loop(
            lambda s: goes_on(s[0], limit) if is_safe else goes_on(s[0], limit) & (s[1] < 9),
            lambda s: (s[0] + amount, s[1] + 1, self.inner(seed, s[2], s[0])),
            (jnp.asarray(first), 0, list(self.state())),
        )
        self.scalars += scalars
        self.arrays += arrays

    def branch(self):
        branches = [lambda state, seed=self.random.random(): self.inner(seed, state) for _ in range(3)]  # noqa: B008
        scalars, arrays = lax.switch(self.scalar(), branches, self.state())
        self.scalars += scalars
        self.arrays += arrays


def random_case(seed):
    rng = np.random.default_rng(seed)
    dtype = (np.int32, np.int32, np.int8, np.uint8)[seed % 4]

    def function(scalars, arrays):
        scope = Scope(seed, scalars, arrays, 0).grow()
        scope.loop()
        return scope.scalars[-3:], scope.arrays[-2:]

    return function, list(rng.choice(NUMBERS, 2).astype(dtype)), list(rng.choice(NUMBERS, (2, 2, 6)).astype(dtype))


@pytest.mark.parametrize("seed", range(12))
def test_simplified_programs_give_the_same_values(seed):
    function, *arguments = random_case(seed)
    graphs = {"read": raw_graph(function, *arguments), "simplify": graph_of(function, *arguments)}
    check_stages(graphs, jax.tree.leaves(arguments))
