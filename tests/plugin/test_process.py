"""What happens to a whole process: signals, fork, exit, and its memory over time."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, signal, sys, threading, time, warnings
import jax, jax.numpy as jnp, numpy as np
from jax import lax

endless = jax.jit(lambda x: lax.while_loop(lambda x: x.ravel()[0] >= 0, lambda x: abs(jnp.cos(x)), x))

def press_ctrl_c(after):
    threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT)).start()
"""


def run(script, tmp_path, **variables):
    path = tmp_path / "script.py"
    path.write_text(PRELUDE + textwrap.dedent(script))
    environment = os.environ | {"JAX_PLATFORMS": "keel", "JAX_KEEL_FALLBACK": "error"} | variables
    process = subprocess.run([sys.executable, path], env=environment, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stderr
    return process


def test_ctrl_c_ends_endless_loops_and_spares_short_steps(tmp_path):
    script = """
        def interrupted(function):
            press_ctrl_c(0.1)
            try:
                try:
                    function()
                finally:
                    time.sleep(0.01)
            except KeyboardInterrupt:
                return True

        # One kernel, and a loop of tasks. Jupyter installs the handler anew for each cell.
        for x, wait in ((jnp.ones(()), jax.block_until_ready), (jnp.ones((300, 300)), np.asarray)):
            compiled = endless.lower(x).compile()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            results = []
            assert interrupted(lambda: results.append(compiled(x)) or wait(results[0]))
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            try:
                np.asarray(results[0] + 1)
            except jax.errors.JaxRuntimeError as error:
                print(error)

        step = jax.jit(lambda x: lax.fori_loop(0, x[0, 0].astype(int), lambda _, y: y @ y / 64, x), donate_argnums=0)
        state = [step(jnp.ones((64, 64)))]

        def train():
            while True:
                state.append(step(state[-1]))
                del state[0]

        signal.signal(signal.SIGINT, signal.default_int_handler)
        assert interrupted(train)
        time.sleep(0.7)
        assert state[-1].is_deleted() or step(state[-1]).sum() == 64 * 64
    """
    assert run(script, tmp_path).stdout.count("The program was interrupted") == 2


def test_a_users_own_signal_handler_cancels_nothing_and_exit_does_not_wait(tmp_path):
    script = """
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(1))
        pending = [endless(jnp.ones(())), endless(jnp.ones((300, 300)))]
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.8)
        assert heard and not pending[0].is_ready()
        pending.append(pending[1] @ pending[1])
    """
    assert run(script, tmp_path).stderr == ""


def test_children_of_fork_and_spawn_compute(tmp_path):
    script = """
        import multiprocessing

        product = jax.jit(lambda x: lax.while_loop(lambda x: x[0, 0] < 2, lambda x: x @ x, x).sum())

        def work(n):
            return float(product(np.ones((n, n), np.float32)))

        def compiles_or_says_why():
            try:
                return work(128) == 128**3
            except RuntimeError as error:
                return jax.__version_info__ < (0, 12) and "'spawn'" in str(error)

        if __name__ == "__main__":
            warnings.simplefilter("ignore")
            assert work(256) == 256**3
            pending = endless(jnp.ones(()))
            if (child := os.fork()) == 0:
                try:
                    np.asarray(pending)
                except jax.errors.JaxRuntimeError as error:
                    os._exit(0 if "forked" in str(error) and work(256) == 256**3 and compiles_or_says_why() else 1)
                os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.map(work, [256]) == [256**3]
    """
    run(script, tmp_path)


def test_one_core_runs_several_devices_and_ctrl_c_ends_them_all(tmp_path):
    script = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from jax_keel import _native
        total = jax.pmap(lambda x: lax.psum(x @ x, "i"), "i")(np.ones((3, 200, 200), np.float32))
        assert _native.thread_count() == 1 and (np.asarray(total) == 600).all()

        # One device never leaves its loop, and the others wait for it.
        stuck = jax.pmap(lambda x: lax.psum(endless(x), "i"), "i")(np.array([-1.0, 1.0, -1.0]))
        press_ctrl_c(0.1)
        try:
            jax.block_until_ready(stuck)
        except KeyboardInterrupt:
            for shard in stuck.addressable_shards:
                try:
                    np.asarray(shard.data)
                except jax.errors.JaxRuntimeError as error:
                    print(error)
    """
    assert run(script, tmp_path, JAX_KEEL_DEVICES="3").stdout.count("The program was interrupted") == 3


def test_a_million_launches_leave_memory_flat(tmp_path):
    script = """
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        short = jax.jit(lambda x: (x + 1, x * 2), donate_argnums=0)
        queued = jax.jit(lambda x: lax.while_loop(lambda x: x[0] < 0, jnp.abs, x))
        x, sizes = jnp.zeros(8), []
        for launches in (20_000, 1_000_000):
            for number in range(launches):
                x, _ = short(x)
                if number % 200 == 0:
                    x = queued(x).block_until_ready()
            sizes.append(resident())
        assert x[0] == 1_020_000 and sizes[1] - sizes[0] < 1 << 20, sizes
    """
    run(script, tmp_path)


@pytest.mark.parametrize("variables", [{}, {"JAX_KEEL_THREADS": "many"}])
def test_being_installed_changes_no_default_prints_nothing_and_starts_nothing(tmp_path, variables):
    script = """
        assert (jnp.ones(3) + 1).device.platform == jax.default_backend() == "cpu"
        names = [open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task")]
        assert "llvmlite" not in sys.modules and not any(name.startswith("keel") for name in names)
        if "JAX_KEEL_THREADS" in os.environ:
            try:
                jax.devices("keel")
            except RuntimeError as error:
                sys.exit(0 if "JAX_KEEL_THREADS is 'many', but must be" in str(error) else str(error))
            sys.exit("the variable was accepted")
    """
    process = run(script, tmp_path, JAX_PLATFORMS="", **variables)
    assert process.stdout + process.stderr == ""


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({"JAX_NUM_CPU_DEVICES": "3"}, 3),
        ({"XLA_FLAGS": "--xla_force_host_platform_device_count=5"}, 5),
        ({"JAX_NUM_CPU_DEVICES": "3", "JAX_KEEL_DEVICES": "2"}, 2),
    ],
)
def test_a_program_that_asks_for_cpu_devices_gets_as_many_of_keel(variables, count, tmp_path):
    assert run("print(len(jax.devices('keel')))", tmp_path, **variables).stdout == f"{count}\n"
