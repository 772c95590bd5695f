import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel import _native
from support.meshes import devices

pytestmark = pytest.mark.usefixtures("keel")


@contextlib.contextmanager
def blocked_queue():
    """Gives a result that is pending until the block ends: its launch polls memory that NumPy owns."""
    gate = _native.empty(1 << 16).view(np.int32)
    gate[:] = 0

    def wait(gate):
        # The sum is large enough to stay a kernel of its own, so it is read anew each time.
        return jnp.minimum(0, lax.while_loop(lambda i: jnp.roll(gate, i).sum() == 0, lambda i: i + 1, 0))

    try:
        yield jax.jit(wait)(jax.device_put(gate))
    finally:
        gate[0] = 1


def test_a_long_launch_returns_at_once_and_short_ones_pass_it():
    x = jnp.arange(4)
    with blocked_queue() as pending:
        later, copy = pending + x, jax.device_put(pending, may_alias=False)
        assert (x + 1).is_ready() and not (pending.is_ready() or later.is_ready() or copy.is_ready())
    np.testing.assert_array_equal(later + copy, [0, 1, 2, 3])


def test_devices_do_not_wait_for_each_other():
    count = jax.jit(lambda n: lax.fori_loop(0, n, lambda i, x: x + i, 0))
    with blocked_queue() as pending:
        assert count(jax.device_put(5, devices("keel")[1])) == 10 and not pending.is_ready()


def test_donation_waits_for_queued_readers_and_is_still_in_place():
    x = jnp.zeros(8)
    address = x.unsafe_buffer_pointer()
    with blocked_queue() as pending:
        read = pending + x
        written = jax.jit(lambda x: x + 1, donate_argnums=0)(x)
    assert written.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal([read, written], [np.zeros(8), np.ones(8)])


def test_a_callback_runs_on_the_callers_thread_and_may_wait_for_the_queue(keel):
    threads = []

    def callback(n):
        threads.append(threading.get_ident())
        return np.asarray(jax.jit(lambda n: lax.fori_loop(0, n, lambda i, x: x + i, 0))(jax.device_put(n, keel)))

    assert jax.jit(lambda n: jax.pure_callback(callback, n, n))(jnp.int32(5)) == 10
    assert threads == [threading.get_ident()]


def test_a_failure_names_the_task_and_the_one_before():
    def fail(x):
        raise ValueError("no good")

    def function(x):
        y = jnp.sort(x)
        return jax.pure_callback(fail, y, y)

    line = function.__code__.co_firstlineno
    words = rf"(?s)callback at test_dispatch.py:{line + 2} .*no good.*before it ran .* at test_dispatch.py:{line + 1}"
    with pytest.raises(jax.errors.JaxRuntimeError, match=words):
        jax.jit(function)(jnp.arange(500.0))


@pytest.mark.parametrize("is_result", [True, False])
def test_a_terabyte_is_refused_with_its_line_and_costs_nothing(is_result):
    def function(state, x):
        table = jnp.cumsum(x[:, None] * x, 0)
        return state + 1, table if is_result else (table * table.T).sum()

    state, line = jnp.zeros(3), function.__code__.co_firstlineno + 1
    with pytest.raises(jax.errors.JaxRuntimeError, match=rf"(?s)RESOURCE_EXHAUSTED.*1.0 TiB.*test_dispatch.py:{line}"):
        jax.jit(function, donate_argnums=0)(state, jnp.ones(1 << 19))
    np.testing.assert_array_equal(state + 1, np.ones(3))


def test_denormals_are_flushed_as_on_stock_but_not_for_the_caller():
    tiny = np.full(1 << 20, 1e-40, np.float32)
    double = jax.jit(lambda x: x * 2)
    np.testing.assert_array_equal(double(tiny), double(jax.device_put(tiny, jax.devices("cpu")[0])))
    assert (tiny * 2).all()


def test_eight_threads_compile_run_donate_and_delete_at_once(keel):
    shared = jax.device_put(np.ones((200, 200), np.float32))
    common = jax.jit(lambda x, w: x @ w / 200, donate_argnums=0)

    def work(number):
        own = jax.jit(lambda x: lax.while_loop(lambda x: x[0, 0] < 0, jnp.abs, x) + number, donate_argnums=0)
        x = jax.device_put(np.zeros((200, 200), np.float32), keel)
        for _ in range(50):
            (x + shared).delete()
            x = common(own(x), shared)
        return np.asarray(x)

    with ThreadPoolExecutor(8) as pool:
        for number, found in enumerate(pool.map(work, range(8))):
            np.testing.assert_allclose(found, 50 * number, rtol=1e-4)


def test_the_profiler_shows_kernels_by_stream(tmp_path):
    function, x = jax.jit(jax.named_scope("layer")(lambda x: jnp.tanh(x @ x))), jnp.ones((64, 64))
    function(x)
    with jax.profiler.trace(tmp_path):
        for _ in range(3):
            function(x).block_until_ready()
    (path,) = tmp_path.rglob("*.xplane.pb")
    (line,) = jax.profiler.ProfileData.from_file(str(path)).find_plane_with_name("/device:CUSTOM:Keel 0").lines
    dots = [event for event in line.events if event.name.startswith("dot_general at test_dispatch.py:")]
    assert line.name == "Keel stream 0" and len(dots) == 3 and all(event.duration_ns > 0 for event in dots)
    assert all(event.name.endswith("(layer)") for event in dots)


@pytest.mark.skipif(jax.__version_info__ >= (0, 12, 2), reason="jaxlib lets go of a donated buffer once it is queued")
def test_a_queued_launch_that_never_starts_gives_its_donated_argument_back():
    add = jax.jit(lambda state, x: state + x.sum(), donate_argnums=0)
    state = add(jnp.zeros(3), jnp.ones(3))
    with blocked_queue() as pending:
        failed = jax.jit(lambda x: jax.ffi.ffi_call("keel_all_gather", x)(x))(pending + jnp.ones(3))
        result = add(state, failed)
        assert state.is_deleted()
    with pytest.raises(jax.errors.JaxRuntimeError, match="'groups' is missing"):
        result.block_until_ready()
    np.testing.assert_array_equal(add(state, jnp.ones(3)), [6, 6, 6])
