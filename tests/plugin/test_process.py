"""What happens to a whole process: signals, fork, exit, and its memory over time."""

import jax
import pytest

from support.processes import run_script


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
    assert run_script(script, tmp_path).stdout.count("The program was interrupted") == 2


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
    assert run_script(script, tmp_path).stderr == ""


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
    run_script(script, tmp_path)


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
    assert run_script(script, tmp_path, JAX_KEEL_DEVICES="3").stdout.count("The program was interrupted") == 3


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
    run_script(script, tmp_path)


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
    process = run_script(script, tmp_path, JAX_PLATFORMS="", **variables)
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
    assert run_script("print(len(jax.devices('keel')))", tmp_path, **variables).stdout == f"{count}\n"


def test_an_exit_handler_that_is_older_than_keel_can_compute_and_save(tmp_path):
    before = "import atexit; atexit.register(lambda: print(np.asarray(state).shape, jnp.linalg.norm(state) > 0))"
    script = "state = jax.jit(lambda x: lax.fori_loop(0, 100, lambda i, x: jnp.tanh(x @ x), x))(np.ones((400, 400)))"
    process = run_script(script, tmp_path, before)
    assert (process.stdout, process.stderr) == ("(400, 400) True\n", "")


def test_keel_may_first_be_used_by_an_exit_handler(tmp_path):
    script = "import atexit; atexit.register(lambda: (print(jnp.arange(4).sum()), endless(jnp.ones((300, 300)))))"
    process = run_script(script, tmp_path)
    assert (process.stdout, process.stderr) == ("6\n", "")


def test_numpy_views_and_busy_daemon_threads_do_not_crash_the_exit(tmp_path):
    script = """
        import functools
        table = functools.cache(lambda: jax.device_get(jnp.ones(1000) + 1))
        print(table().sum())
        x, has_begun = jnp.ones(3), threading.Event()

        def never_return(x):
            while True:
                has_begun.set(), time.sleep(0.001)

        function = jax.jit(lambda x: jax.pure_callback(never_return, x, x))
        threading.Thread(target=function, args=(x,), daemon=True).start()
        has_begun.wait()
    """
    # Poisoning freed memory makes a use of it certain to show.
    process = run_script(script, tmp_path, MALLOC_PERTURB_="165", GLIBC_TUNABLES="glibc.malloc.tcache_count=0")
    assert (process.stdout, process.stderr) == ("2000.0\n", "")


def test_ctrl_c_during_a_donating_call_leaves_its_results_to_be_stored(tmp_path):
    script = """
        import gc
        gc.callbacks.clear()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        step = jax.jit(lambda w: (w := jnp.tanh(w @ w / 300), w.sum()), donate_argnums=0)

        def wrapped(w):
            "As a library's jit, which rebuilds its objects from the results."
            return jax.tree.map(lambda x: x, step(w))

        for call, look in ((step, float), (wrapped, float), (step, id)):
            lost = 0
            for attempt in range(12):
                state = jax.block_until_ready(step(jnp.ones((300, 300)))[0])
                try:
                    press_ctrl_c(0.02 + attempt / 997)
                    while True:
                        state, loss = call(state)
                        look(loss)
                except KeyboardInterrupt:
                    lost += state.is_deleted()
            print(lost)
    """
    # What is left is a signal that arrives in jaxlib's part of the call, as on stock.
    assert all(int(lost) <= 6 for lost in run_script(script, tmp_path).stdout.split())


def test_a_fork_waits_for_another_threads_compilation(tmp_path):
    script = """
        import gc
        from jax_keel.driver import session
        warnings.simplefilter("ignore")
        has_begun, stages = threading.Event(), []
        session.observers.append(lambda stage, *_: (has_begun.set(), time.sleep(0.01), stages.append(stage.name)))
        threading.Thread(target=jax.jit(jnp.sin).lower(np.ones(3)).compile).start()
        has_begun.wait()
        if (child := os.fork()) == 0:
            computes = jax.__version_info__ < (0, 12) or jnp.arange(4).sum() == 6
            os._exit(0 if gc.isenabled() and "order" in stages and computes else 1)
        assert os.waitpid(child, 0)[1] == 0 and jnp.arange(5).sum() == 10
    """
    run_script(script, tmp_path)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="a child cannot compile")
def test_a_fork_waits_for_jaxlibs_part_of_a_compilation_too(tmp_path):
    before = """if True:
        import time
        from jax._src import compiler
        stock, ended = compiler.backend_compile_and_load, []

        def slow_to_return(backend, *arguments, **keywords):
            executable = stock(backend, *arguments, **keywords)
            has_compiled.set(), time.sleep(0.2), ended.append(True)
            return executable

        compiler.backend_compile_and_load = slow_to_return\n"""
    script = """
        warnings.simplefilter("ignore")
        has_compiled = threading.Event()
        threading.Thread(target=jax.jit(jnp.sin).lower(np.ones(3)).compile).start()
        has_compiled.wait()
        if (child := os.fork()) == 0:
            os._exit(0 if ended else 1)
        assert os.waitpid(child, 0)[1] == 0
    """
    run_script(script, tmp_path, before)


def test_under_a_ulimit_errors_name_it_and_donated_arguments_stay_valid(tmp_path):
    script = """
        import resource, jax_keel, pytest

        def step(state, x):
            table = jnp.cumsum(x[:, None] * x, 0)
            return state + (table * table.T).sum()

        state, x, batch = jnp.zeros(3), jnp.ones(10_000), np.zeros(50_000_000, np.float32)
        step = jax.jit(step, donate_argnums=0).lower(state, x).compile()
        loop = jax_keel.sink(lambda state, batch, _: (state + batch[0], None), 0.0, [batch[:1], batch])
        next(loop), state + 1
        mapped = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (300 << 20), -1))
        with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED.*ulimit -v"):
            state = step(state, x)
        assert (np.asarray(state + 1) == 1).all()
        with pytest.raises(jax_keel.KeelError, match="RESOURCE_EXHAUSTED.*ulimit -v"):
            next(loop)
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        assert list(loop) == [None] and loop.steps == 2
    """
    run_script(script, tmp_path)
