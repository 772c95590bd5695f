import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel.codegen.families import scatter
from support.families import TARGETS, assert_builds_for_other_cpus, assert_equals_stock, kernel_of, run_family
from support.kernels import run_kernel
from support.stock import assert_same_bits

rng = np.random.default_rng(0)


def whole(*shape, dtype=np.float32):
    """Sums of these are exact in any order."""
    return rng.integers(-3, 4, shape).astype(dtype)


def indices(limit, *shape):
    """Some are out of range at either end."""
    return rng.integers(-limit - 3, limit + 3, shape, dtype=np.int32)


def add_rows(x, at, updates):
    return x.at[at].add(updates)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize(
    ("count", "row"), [(2, ()), (64, ()), (203, ()), (130, (3,)), (70, (67,)), (9, (1100,)), (20, (5, 3)), (5, (2, 70))]
)
def test_rows_are_added_and_those_out_of_range_dropped(count, row, target):
    assert_equals_stock("scatter", add_rows, whole(17, *row), indices(17, count), whole(count, *row), target=target)


@pytest.mark.parametrize("dtype", [bool, np.int8, jnp.bfloat16, np.float16, np.complex64])
@pytest.mark.parametrize("row", [(), (21,)])
def test_every_type(dtype, row):
    arguments = whole(9, *row, dtype=dtype), indices(9, 30), whole(30, *row, dtype=dtype)
    assert_equals_stock("scatter", lambda x, at, updates: x.at[at].max(updates), *arguments)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, i, u: x.at[:, i].add(u), [(5, 9), (12,), (5, 12)]),
        (lambda x, i, u: x.at[:, i, 1:].max(u), [(3, 9, 20), (4, 3), (3, 4, 3, 19)]),
        (lambda x, i, u: x.at[i[0], :, i[1]].multiply(u), [(9, 4, 9), (2, 11), (11, 4)]),
        (jax.vmap(lambda x, i, u: x.at[i].min(u)), [(6, 9), (6, 70), (6, 70)]),
        (jax.vmap(lambda x, i, u: x.at[i].set(u)), [(6, 9, 4), (6, 2), (6, 2, 4)]),
        (lambda x, i, u: x.at[i].add(2 * u[i[::-1]]), [(9, 40), (100,), (9, 40)]),
        (lambda x, i, u: x.at[i].apply(lambda old: old * 2 + 1), [(9,), (20,), ()]),
    ],
)
def test_any_axes_batches_and_regions(function, shapes):
    assert_equals_stock("scatter", function, whole(*shapes[0]), indices(9, *shapes[1]), whole(*shapes[2]))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32])
def test_a_window_that_is_partly_out_of_range_is_dropped_whole(dtype):
    def function(x, at, updates):
        return lax.scatter_add(x, at, updates, lax.ScatterDimensionNumbers((1, 2), (), (1, 0)), mode="drop")

    assert_equals_stock("scatter", function, whole(7, 30), indices(8, 90, 2).astype(dtype), whole(90, 3, 24))


def test_blocks_of_single_elements_that_are_all_in_range():
    assert_equals_stock("scatter", add_rows, whole(9), indices(6, 200), whole(200))


def test_chunks_own_rows_and_apply_updates_in_order():
    x, at = np.zeros((50, 128), np.float32), rng.integers(50, size=3000, dtype=np.int32)
    updates = rng.standard_normal((3000, 128), np.float32)
    assert kernel_of("scatter", add_rows, x, at, updates)[0].chunks > 1
    (found,) = run_family("scatter", add_rows, x, at, updates)
    np.add.at(x, at, updates)
    np.testing.assert_array_equal(found, x)


@pytest.mark.parametrize("cached_bytes", [0, 1 << 30], ids=["queued", "direct"])
@pytest.mark.parametrize(("count", "row"), [(40_003, (35,)), (1001, (1100,)), (20_000, (3, 40))])
def test_each_of_many_threads_gets_rows_and_the_bits_stay(count, row, cached_bytes, monkeypatch):
    monkeypatch.setattr(scatter, "_CACHED_BYTES", cached_bytes)
    x, at = np.zeros((101, *row), np.float32), rng.integers(110, size=count, dtype=np.int32)
    at[100:400] = 7
    updates = rng.standard_normal((count, *row), np.float32)
    kernel, types = kernel_of("scatter", add_rows, x, at, updates, threads=16)
    assert kernel.chunks > 8 and ("llvm.prefetch" in kernel.code.definition) == (cached_bytes == 0)
    (found,) = run_kernel(kernel, [x, at, updates], types)
    np.add.at(x, at[at < 101], updates[at < 101])
    np.testing.assert_array_equal(found, x)


def test_threads_share_single_elements_by_owner_and_the_bits_stay():
    x, at = np.zeros(50_001, np.float32), rng.integers(50_100, size=100_003, dtype=np.int32)
    updates = rng.standard_normal(at.size, np.float32)
    kernel, types = kernel_of("scatter", add_rows, x, at, updates, threads=16)
    assert kernel.chunks > 2
    (found,) = run_kernel(kernel, [x, at, updates], types)
    np.add.at(x, at[at < x.size], updates[at < x.size])
    np.testing.assert_array_equal(found, x)


@pytest.mark.parametrize(("size", "count", "threads"), [(50_000, 100_000, 1), (900, 100_000, 16), (50_000, 9000, 16)])
def test_single_elements_stay_together_for_one_thread_a_small_array_or_few_updates(size, count, threads):
    arguments = whole(size), indices(size, count), whole(count)
    assert kernel_of("scatter", add_rows, *arguments, threads=threads)[0].chunks == 1


@pytest.mark.parametrize("row", [(), (37,)])
def test_other_cpus_get_vector_code(row):
    assert_builds_for_other_cpus("scatter", add_rows, whole(17, *row), indices(17, 203), whole(203, *row))


def test_an_array_of_one_element_is_updated():
    assert_same_bits(lambda x: jnp.nonzero(x, size=1), np.float32([0, 0, 3, 4]))


@pytest.mark.parametrize(("rows", "chunks"), [(5000, 2), (10, 1)])
def test_two_threads_share_short_rows_unless_they_would_share_cache_lines(rows, chunks):
    arguments = whole(rows, 4), indices(rows, 50_000), whole(50_000, 4)
    assert kernel_of("scatter", add_rows, *arguments, threads=2)[0].chunks == chunks
