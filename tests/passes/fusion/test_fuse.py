"""What becomes one kernel, and what reaches memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.interpreter import fused
from support.stock import on_keel


def array(*shape):
    return np.zeros(shape, np.float32)


def kernels(function, *arguments):
    return [op for body in fused(function, *arguments).bodies() for op in body.ops if op.name == "fusion"]


def stored(function, *arguments):
    """The shapes that kernels write."""
    return sorted(result.shape for op in kernels(function, *arguments) for result in op.results)


def normalize(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def test_softmax_is_one_pass_over_memory():
    assert stored(jax.nn.softmax, array(64, 500)) == [(64, 500)]


def test_a_layer_norm_and_its_gradient_are_one_kernel():
    assert stored(lambda x, g: jax.vjp(normalize, x)[1](g), array(64, 500), array(64, 500)) == [(64, 500)]


def test_sibling_sums_share_one_sweep():
    assert len(kernels(lambda x: (x.sum(1), (x * x).sum(1), x.max(1)), array(64, 500))) == 1


def test_an_optimiser_update_is_one_kernel():
    def adam(p, m, v, g):
        m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
        return p - m / (jnp.sqrt(v) + 1e-8), m, v

    assert len(kernels(adam, *[array(300, 200)] * 4)) == 1


def test_a_stencil_needs_no_temporary():
    assert stored(lambda u: u[2:] + u[:-2] - 2 * jnp.roll(u, 1, 1)[1:-1], array(100, 90)) == [(98, 90)]


def test_pairwise_distances_are_never_stored():
    assert stored(lambda x, c: ((x[:, None] - c) ** 2).sum(-1).min(1), array(900, 8), array(40, 8)) == [(900,)]


def test_a_costly_value_is_not_recomputed_under_a_broadcast():
    assert stored(lambda x, y: x * jnp.tanh(y), array(300, 400), array(400)) == [(300, 400), (400,)]


def test_maps_join_a_contraction():
    (kernel,) = kernels(lambda x, w, b: jax.nn.gelu(x @ w + b), array(128, 96), array(96, 64), array(64))
    assert kernel.family == "contraction"


def test_a_relu_keeps_only_its_output_for_the_gradient():
    def loss(w, v, x):
        return jnp.sin(jax.nn.relu(x @ w) @ v).sum()

    first = kernels(jax.grad(loss, (0, 1)), array(96, 64), array(64, 48), array(128, 96))[0]
    assert [result.shape for result in first.results] == [(128, 64)]


def test_a_path_through_another_kernel_keeps_two_apart():
    def function(x):
        y = jnp.exp(x)
        return y, y * jnp.cumsum(y, 0)

    assert [op.family for op in kernels(function, array(200, 300))] == ["nest", "cumulative", "nest"]


def test_a_small_read_of_an_updated_array_is_a_kernel_of_its_own():
    def function(x, i):
        return lax.dynamic_update_slice(x, 2 * lax.dynamic_slice(x, (i + 1,), (16,)), (i,))

    read, update = kernels(function, array(10_000), np.int32(0))
    assert read.result.shape == (16,)
    assert update.operands.count(read.operands[0]) == 1


def test_a_reshaped_result_needs_no_kernel():
    assert not kernels(lambda x: x.reshape(6, 4), array(2, 12))


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    def chain(x):
        for step in range(600):
            x = x * x + step
        return x

    sizes = [sum(op.name != "constant" for op in kernel.regions[0].ops) for kernel in kernels(chain, array(1000))]
    assert sum(sizes) >= 1199
    assert max(sizes) <= 250


@pytest.mark.parametrize("size", [7, 1000, 100_000])
def test_an_array_is_scattered_into_itself(size):
    rng = np.random.default_rng(0)
    x, order = rng.standard_normal(size, np.float32), rng.permutation(size).astype(np.int32)
    expected = np.empty_like(x)
    expected[order] = x
    np.testing.assert_array_equal(on_keel(lambda x, order: x.at[order].set(x), x, order), expected)


def test_a_permutation_is_inverted_into_itself():
    order = np.random.default_rng(0).permutation(1000).astype(np.int32)
    numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
    invert = lambda order: lax.scatter(order, order[:, None], jnp.arange(1000), numbers)
    np.testing.assert_array_equal(on_keel(invert, order), np.argsort(order))


@pytest.mark.parametrize("length", [3, 70, 200])
def test_an_update_reads_the_old_array_beside_a_formula_of_any_length(length):
    def formula(y):
        for k in range(length):
            y = y * (2 * k + 3) + k
        return y

    x, y = np.arange(1000, dtype=np.int32), np.arange(500, dtype=np.int32)
    expected = np.concatenate([x[:1], x[:500] + formula(y), x[501:]])
    np.testing.assert_array_equal(on_keel(lambda x, y: x.at[1:501].set(x[:500] + formula(y)), x, y), expected)


@pytest.mark.parametrize(
    ("shape", "window", "count"),
    [
        ((9, 9, 32), (3, 3, 1), 1),
        ((90, 3), (1, 5), 1),
        ((9, 9, 31), (3, 3, 1), 2),
        ((9, 9, 32), (7, 7, 1), 2),
        ((90, 3), (5, 5), 2),
    ],
)
def test_a_pool_reads_through_its_padding_where_branches_are_cheap(shape, window, count):
    def pool(x):
        return lax.reduce_window(x, 0.0, lax.add, window, (1,) * x.ndim, "SAME")

    assert len(kernels(pool, array(*shape))) == count


@pytest.mark.parametrize(
    ("shape", "function", "is_stored"),
    [
        ((20_000,), jnp.sinh, True),
        ((20_000, 3), jnp.sinh, True),
        ((20_000, 16), jnp.sinh, False),
        ((500,), jnp.sinh, False),
        ((20_000,), jnp.square, False),
    ],
)
def test_a_long_chain_is_computed_before_a_scatter_of_short_rows(shape, function, is_stored):
    def scatter(x, at):
        return jax.ops.segment_sum(function(x), at, 99)

    assert (shape in stored(scatter, array(*shape), np.zeros(shape[0], np.int32))) == is_stored


def test_indices_are_wrapped_and_checked_in_the_kernel_that_gathers():
    assert len(kernels(lambda x, at: jnp.take_along_axis(x, at, 1), array(9000, 17), array(9000, 17).astype(int))) == 1


def test_the_parts_of_a_stored_complex_array_are_not_stored_again():
    assert len(kernels(lambda z: jnp.concatenate([z, z * 2, z + 1]), np.zeros((4000, 50), np.complex64))) == 1
