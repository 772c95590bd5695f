"""Loops and runs of tiny ops as single kernels, on guarded buffers, against stock XLA."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as linalg
import numpy as np
import pytest
from jax import lax

from jax_keel.codegen.families import registers
from jax_keel.driver import builds
from jax_keel.machine.target import AVX512, NEON
from support.compare import assert_agrees
from support.interpreter import WIDE, fused, interpret


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def integers(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape, dtype=np.int32)


def register_kernels(graph):
    return [op for op in graph.walk() if getattr(op, "family", None) == "registers"]


def check(function, *arguments, batched=None, tolerance=2e-5, target=None):
    """The interpreter runs no control flow and no custom call, so all of it must have been fused."""
    with jax.enable_x64(any(x.dtype == np.float64 for x in map(np.asarray, arguments))):
        kernels = register_kernels(fused(function, *arguments, tiny=True))
        assert kernels
        assert batched is None or any(op.batch_axes for op in kernels) == batched
        with jax.default_device(jax.devices("cpu")[0]):
            expected = jax.tree.leaves(jax.jit(function)(*arguments))
        actual = interpret(function, *arguments, tiny=True, target=target)
    assert_agrees(actual, expected, tolerance=tolerance)


def scanned(step):
    """A loop that applies `step` to each row, so that nothing in it can be folded or hoisted."""
    return lambda *rows: lax.map(lambda row: step(*row), rows)


def pendulum(y, damping):
    def step(y, _):
        y += 0.05 * jnp.stack([y[1], -damping * y[1] - jnp.sin(y[0]) + 0.1 * y[2], 0.1 * y[0] - 0.5 * y[2]])
        return y, y

    return lax.scan(step, y, length=40)[1]


def kalman(a, h, observations):
    def step(state, z):
        mean, cov = a @ state[0], a @ state[1] @ a.T + 0.1 * jnp.eye(len(a))
        gain = jnp.linalg.solve(h @ cov @ h.T + jnp.eye(len(h)), h @ cov).T
        mean += gain @ (z - h @ mean)
        return (mean, cov - gain @ h @ cov), mean

    return lax.scan(step, (jnp.zeros(len(a)), jnp.eye(len(a))), observations)


@pytest.mark.parametrize("target", [None, WIDE], ids=["host", "wide"])
@pytest.mark.parametrize(("states", "sensors", "dtype"), [(2, 1, np.float32), (6, 3, np.float32), (5, 2, np.float64)])
def test_a_filter_with_a_solve_is_one_kernel(states, sensors, dtype, target):
    arguments = 0.3 * normal(states, states, dtype=dtype), normal(sensors, states, dtype=dtype)
    check(kalman, *arguments, normal(40, sensors, dtype=dtype), batched=False, target=target)


STEPS = {
    "views": lambda x: jnp.pad(x.T[::-1, 1:], ((1, 0), (2, 1)), constant_values=3).reshape(-1)[::2],
    "interior": lambda x: lax.pad(x[:2], 7.0, ((-1, 1, 1), (0, -2, 1))),
    "pool": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (1, 2), "SAME"),
    "softmax": lambda x: (jax.nn.softmax(x, 0), jax.nn.softmax(x, 1), x.sum(), x.prod(0)),
    "extremes": lambda x: (jnp.sqrt(x.round()).argmax(1), x.round().argmin(), (x > 0).any(0), (x > -1).all()),
    "region": lambda x: lax.reduce(x, 0.0, lambda a, b: jnp.sqrt(a * a + b * b), (1,)),
    "cumulative": lambda x: (jnp.cumsum(x, 1), lax.cummax(x, 0, reverse=True)),
    "dots": lambda x: (x @ x.T, x.T @ x, x @ x[0], x[:, 0] @ x, jnp.vdot(x, x), jnp.einsum("ij,ij->j", x, x + 1)),
    "complex": lambda x: jnp.exp(1j * x) @ (x.T + 2j) / (x[0, 0] + 1j),
    "integers": lambda x: ((x * 9).astype(jnp.int8) // 3 % (x[0] * 2).astype(jnp.int8), x > 0),
    "bfloat16": lambda x: -x.astype(jnp.bfloat16).T,
}


@pytest.mark.parametrize("name", STEPS)
def test_ops_on_small_arrays(name):
    check(scanned(STEPS[name]), normal(20, 3, 5), batched=False)


@pytest.mark.parametrize("name", sorted(STEPS.keys() - {"pool"}))
def test_ops_across_a_batch_with_a_ragged_end(name):
    check(scanned(jax.vmap(STEPS[name])), normal(5, 27, 3, 5), batched=True)


INDEXED = {
    "slice": lambda x, i: (lax.dynamic_slice(x, (i[0], i[1]), (2, 2)), x[i[2]], x[0, i[0]]),
    "update": lambda x, i: lax.dynamic_update_slice(x, -x[:2, :2], (i[0], i[1])),
    "gather": lambda x, i: (x[i], x.at[i, i[::-1]].get(mode="fill", fill_value=9)),
    "scatter": lambda x, i: (x.at[i].add(x[0]), x.at[i[0], i[1]].set(5), x.at[:, i].max(0.5)),
}


@pytest.mark.parametrize("name", INDEXED)
def test_indices_are_clamped_or_dropped(name):
    check(scanned(INDEXED[name]), normal(30, 3, 5), integers(-6, 7, 30, 3), batched=False)
    check(scanned(jax.vmap(INDEXED[name])), normal(5, 19, 3, 5), integers(-6, 7, 5, 19, 3), batched=True)


def test_a_large_carry_is_read_and_written_in_place():
    def run(table, places):
        def step(table, i):
            old = table[i[0]]
            return table.at[i].add(old).at[i[1], 2].set(1), old

        return lax.scan(step, table, places)

    check(run, normal(40, 3), integers(-45, 45, 25, 2))


def test_each_member_of_a_batch_reads_back_its_own_table():
    def learn(table, moves):
        return lax.scan(lambda table, i: (table.at[i[0], i[1]].add(table[i[2]].max()), None), table, moves)[0]

    check(jax.vmap(learn), normal(20, 30, 4), integers(-5, 35, 20, 25, 3), batched=True)


def test_lanes_look_up_a_shared_table():
    def walk(table, i):
        return lax.fori_loop(0, 9, lambda _, i: table[i, 0] + table[i, 1], i)

    check(jax.vmap(walk, (None, 0)), integers(0, 50, 100, 2), integers(0, 100, 77), batched=True)


@pytest.mark.parametrize("size", [16, 17, 64])
@pytest.mark.parametrize("is_shared", [True, False])
def test_lanes_search_a_small_table(size, is_shared):
    table = np.sort(normal(size) if is_shared else normal(203, size))
    check(jax.vmap(jnp.searchsorted, (None if is_shared else 0, 0)), table, normal(203), batched=True)


def test_a_lookup_in_a_small_table_does_not_select_from_every_entry():
    def length(size):
        (kernel,) = register_kernels(fused(jnp.searchsorted, np.sort(normal(size)), normal(1000), tiny=True))
        return len(builds.assembly([registers.schedule(kernel, AVX512).code], AVX512))

    assert length(64) < 1.5 * length(65)


def test_an_array_that_is_read_after_its_update_is_not_fused():
    def step(i, state):
        changed = state[0].at[i].set(state[1])
        return changed, state[0][changed[i + 1].astype(int)]

    graph = fused(lambda x: lax.fori_loop(0, 50, step, (x, 1.0)), normal(1000), tiny=True)
    assert any(op.name == "while" for op in graph.ops)


def test_nested_control_flow():
    def collatz(n):
        def step(state):
            return lax.cond(state[0] % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, state[0]), state[1] + 1

        return lax.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]

    def run(log, picks):
        def step(i, log):
            branches = [lambda log: log, lambda log: log.at[i].set(collatz(i + 1)), lambda log: log.at[0].add(1)]
            return lax.switch(picks[i], branches, log)

        return lax.fori_loop(0, len(picks), step, log)

    check(run, integers(0, 9, 90), integers(-1, 5, 90))


def test_members_of_a_vmapped_while_loop_stop_at_different_times():
    def steps(n):
        def halve(state):
            odd = lax.while_loop(lambda n: n % 2 == 0, lambda n: n // 2, 3 * state[0] + 1)
            return odd, state[1] + 1

        return lax.while_loop(lambda state: state[0] != 1, halve, (n, 0))[1]

    check(jax.vmap(steps), 2 * integers(0, 500, 301) + 1, batched=True)
    check(jax.vmap(jax.vmap(steps)), 2 * integers(0, 500, 9, 37) + 1, batched=True)


def test_a_loop_that_waits_for_its_slowest_member_is_not_split():
    graph = fused(lambda x: lax.while_loop(lambda x: (x < 9).any(), lambda x: x + 1, x), normal(999), tiny=True)
    assert not register_kernels(graph)


def test_a_grid_of_loops_reads_inputs_that_lack_one_of_its_axes():
    def orbit(x, y):
        return lax.scan(lambda z, _: (jnp.where(abs(z) < 2, z * z + x + 1j * y, z), z.real), 0j, length=6)

    check(jax.vmap(jax.vmap(orbit, (0, None)), (None, 0)), 0.3 * normal(41), 0.3 * normal(13), batched=True)


def test_a_recurrent_network_of_a_few_hundred_weights_is_fused_with_its_gradient():
    def loss(first, second, xs):
        return (
            lax.scan(lambda h, x: (jnp.tanh(jnp.tanh(h @ first + x) @ second), None), xs[0, :3], xs)[0] ** 2 @ xs[1, :3]
        )

    check(jax.grad(loss, (0, 1)), 0.4 * normal(3, 30), 0.3 * normal(30, 3), normal(150, 30), batched=False)


def test_random_bits_in_a_loop():
    def step(_, state):
        key, draw = jax.random.split(state[0])
        return key, state[1] ^ jax.random.bits(draw, (3,))

    check(lambda key: lax.fori_loop(0, 20, step, (key, jnp.zeros(3, jnp.uint32))), np.array([0, 7], np.uint32))


def test_alike_scalars_share_vectors():
    def loss(weights, inputs):
        def step(units, u):
            return [0.9 * units[i] + w * jnp.tanh(units[i - 1] + u) for i, w in enumerate(scalars)], None

        scalars = list(weights)
        return sum(lax.scan(step, [jnp.float32(0)] * len(scalars), inputs)[0])

    arguments = 0.1 * normal(16), normal(70)
    check(jax.grad(loss), *arguments)
    (kernel,) = register_kernels(fused(loss, *arguments, tiny=True))
    assert registers.schedule(kernel, AVX512).code.definition.count("fdiv") == 1


@pytest.mark.parametrize("count", [5, 21])
@pytest.mark.parametrize("target", [None, WIDE], ids=["host", "wide"])
def test_a_vmapped_solver_runs_across_the_batch(count, target):
    check(jax.vmap(pendulum, (0, None)), normal(5 * count, 3), np.float32(0.2), batched=True, target=target)


ALGEBRA = {
    "solve": lambda a, x: jnp.linalg.solve(a + 2 * jnp.eye(len(a))[::-1], x),
    "lu": lambda a, x: (lax.linalg.lu(x), lax.linalg.lu(x.T), lax.linalg.lu(a.at[:, 1].set(0))),
    "cholesky": lambda a, x: (jnp.linalg.cholesky(a @ a.T + jnp.eye(len(a))), linalg.cholesky(a + 2 * jnp.eye(len(a)))),
    "triangular": lambda a, x: [
        lax.linalg.triangular_solve(
            a + 5 * jnp.eye(len(a)),
            x if left else x.T,
            left_side=left,
            lower=lower,
            transpose_a=flip,
            unit_diagonal=flip,
        )
        for left in (False, True)
        for lower in (False, True)
        for flip in (False, True)
    ],
}


@pytest.mark.parametrize(("name", "dtype"), [*((name, np.float32) for name in ALGEBRA), ("solve", np.float64)])
def test_small_linear_algebra_is_inlined(name, dtype):
    a, x = normal(37, 4, 4, dtype=dtype), normal(37, 4, 2, dtype=dtype)
    tolerance = 1e4 * np.finfo(dtype).eps
    check(scanned(ALGEBRA[name]), a, x, batched=False, tolerance=tolerance)
    check(jax.vmap(ALGEBRA[name]), a, x, batched=True, tolerance=tolerance)


@pytest.mark.parametrize("target", [AVX512, NEON], ids=lambda target: target.name)
def test_kernels_are_generated_for_other_targets(target):
    graphs = [
        fused(kalman, normal(6, 6), normal(3, 6), normal(40, 3), tiny=True),
        fused(jnp.linalg.solve, normal(99, 3, 3), normal(99, 3, 1), tiny=True),
    ]
    codes = [registers.schedule(op, target).code for graph in graphs for op in register_kernels(graph)]
    assert ("zmm" if target is AVX512 else "fmla") in builds.assembly(codes, target)
