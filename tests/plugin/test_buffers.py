import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_keel import _native
from jax_keel.ir import dtypes

pytestmark = pytest.mark.usefixtures("keel")
increment = jax.jit(lambda x: x + 1, donate_argnums=0)
NAMES = [name for name in dtypes.ALL if hasattr(jnp, name) and not name.startswith("float6")]


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.unsafe_buffer_pointer()


@pytest.mark.parametrize("name", NAMES)
def test_every_type_comes_back_as_it_went(name, keel):
    host = np.array([[1, 1, 2], [-1, 0, 1]]).astype(dtypes.ALL[name].numpy)
    with jax.enable_x64():
        for array in (x := jax.device_put(host, keel), jax.device_put(host.T, keel).T, pickle.loads(pickle.dumps(x))):
            assert array.dtype == host.dtype
            np.testing.assert_array_equal(np.asarray(array).astype(complex), host.astype(complex))


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "complex64"])
def test_any_strides_are_copied(dtype):
    rng = np.random.default_rng(0)
    base = rng.integers(0, 200, (3, 70, 5, 330)).astype(dtype)
    views = [base[0, 0, 0, 0], base[:, :0], np.broadcast_to(base[0, :, :1], (2, 70, 4, 330)), base[..., :3]]
    for _ in range(30):
        cuts = [slice(None, None, step) for step in rng.choice([1, 1, -1, 2, -3, 1000], 4)]
        views.append(base[tuple(cuts)].transpose(rng.permutation(4)))
    for view in views:
        np.testing.assert_array_equal(jax.device_put(view), view, strict=True)


def test_numpy_views_the_array_itself_for_as_long_as_it_likes():
    x = jax.device_put(np.arange(1000, dtype=np.float32)) * 2
    view = np.asarray(x)
    assert address(view) == address(x) and not view.flags.writeable
    x.delete()
    del x
    others = [jnp.ones(1000) for _ in range(10)]
    assert address(view) not in map(address, others)
    np.testing.assert_array_equal(view, np.arange(1000) * 2)


def test_a_donated_array_gives_its_memory_and_is_deleted():
    x = jnp.zeros(100)
    before, y = address(x), increment(x)
    assert address(y) == before and x.is_deleted()
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        increment(x)
    np.testing.assert_array_equal(increment(y), np.full(100, 2))


def test_donating_what_numpy_views_leaves_the_view_alone():
    x = jnp.zeros(100)
    view = np.asarray(x)
    assert increment(x)[0] == 1 and not view.any()


def test_aligned_numpy_memory_is_borrowed_but_never_written():
    host = _native.empty(1 << 20).view(np.float32)
    host[:] = 0
    x = jax.device_put(host)
    assert address(x) == address(host)
    assert increment(x)[0] == 1 and not host.any()


@pytest.mark.parametrize("donated", [(0,), (0, 1)])
def test_an_array_may_be_donated_and_passed_again_in_one_call(donated):
    x = jnp.arange(50.0)
    first, second = jax.jit(lambda x, y: (x + y[::-1], y * 2), donate_argnums=donated)(x, x)
    np.testing.assert_array_equal([first, second], [np.full(50, 49), np.arange(50) * 2])


def test_memory_stats_follow_arrays(keel):
    gc.collect()
    before = keel.memory_stats()["bytes_in_use"]
    x = jax.device_put(np.ones((1 << 18) + 1, np.float32)[::-1])
    assert keel.memory_stats()["bytes_in_use"] == before + x.nbytes <= keel.memory_stats()["peak_bytes_in_use"]
    x.delete()
    assert keel.memory_stats()["bytes_in_use"] == before


def test_memory_analysis_counts_arguments_results_and_scratch():
    x = np.ones((256, 256), np.float32)
    found = jax.jit(lambda x, y: (x @ y) @ x, donate_argnums=1).lower(x, x).compile().memory_analysis()
    assert (found.argument_size_in_bytes, found.output_size_in_bytes) == (2 * x.nbytes, x.nbytes)
    assert found.alias_size_in_bytes == x.nbytes and found.temp_size_in_bytes >= x.nbytes


def test_arrays_move_between_kinds_of_memory():
    host = jnp.zeros(()).sharding.with_memory_kind("pinned_host")
    x = jax.device_put(jnp.arange(4.0), host)
    y = jax.jit(lambda x: x + 1, out_shardings=host)(x)
    assert x.sharding.memory_kind == y.sharding.memory_kind == "pinned_host"
    np.testing.assert_array_equal(y, [1, 2, 3, 4])
