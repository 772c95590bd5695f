import os
import re
import subprocess
import sys
import tempfile
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_keel
from jax_keel.plan.program import Call, Launch
from support.fused_graphs import RandomGraphs, build, compute, loop, plan
from support.stock import on_keel

LAYER = 1 << 14


def there_and_back(x, layers=32, seconds=1e-6):
    """Like a gradient: a chain, and one that reads the first's values in reverse."""
    saved = [compute(x, size=LAYER // 4, seconds=seconds)]
    for _ in range(layers - 1):
        saved.append(compute(saved[-1], seconds=seconds))
    x = saved.pop()
    while saved:
        x = compute(x, saved.pop(), seconds=2 * seconds)
    return compute(x, size=1)


def least_budget(error):
    return int(re.search(r"at least (\d+) bytes", str(error))[1])


def test_a_budget_that_is_met_already_changes_nothing():
    program = plan(build([1], there_and_back), budget=33 * LAYER)
    assert len(program.tasks) == 64


def test_a_third_of_the_memory_costs_less_than_one_more_forward_pass():
    program = plan(build([1], there_and_back), budget=11 * LAYER)
    assert program.arena_bytes <= 11 * LAYER
    assert all(isinstance(task, Launch) for task in program.tasks) and len(program.tasks) < 64 + 32


def test_a_budget_reaches_into_loops():
    program = plan(build([1], lambda x: loop([x], there_and_back, trip_count=3)), budget=11 * LAYER)
    assert program.arena_bytes <= 11 * LAYER


def test_what_is_costly_to_recompute_is_swapped_on_a_stream_of_its_own_and_prefetched():
    program = plan(build([1], lambda x: there_and_back(x, 48, 1e-3)), budget=6 * LAYER)
    calls = {n: program.handlers[task.handler].name for n, task in enumerate(program.tasks) if isinstance(task, Call)}
    reads = [n for n, name in calls.items() if name == "keel_swap_in"]
    assert reads and all(program.tasks[n].stream == 1 for n in reads)
    assert not any(n in program.tasks[n + 1].waits for n in reads)
    assert len(program.tasks) - len(calls) == 96


def test_the_least_budget_is_what_one_op_needs():
    with pytest.raises(jax_keel.KeelError, match="needs 48 KiB of scratch at once, but memory_budget is 32 KiB"):
        plan(build([1], there_and_back), budget=2 * LAYER)


def test_random_graphs_meet_their_budget_or_the_one_that_the_error_names():
    for seed in range(80):

        def program(budget):
            graphs = RandomGraphs(seed, sizes=(0, 16, 4096, 4096, 8192), seconds=(1e-7, 1e-6, 1e-5, 1e-4))
            return plan(*graphs.program(30), budget=budget)

        budget = program(None).arena_bytes * (2 + seed % 7) // 9
        try:
            assert program(budget).arena_bytes <= budget
        except jax_keel.KeelError as error:
            assert program(least_budget(error)).arena_bytes <= least_budget(error)


def loss(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return (x * x).sum()


def compiled(budget):
    rng = np.random.default_rng(0)
    arguments = list(rng.normal(0, 0.1, (16, 64, 64)).astype(np.float32)), rng.normal(size=(512, 64)).astype(np.float32)
    with jax_keel.options(memory_budget=budget):
        executable = jax.jit(jax.grad(loss)).lower(*arguments).compile()
    return executable, arguments


def scratch(executable):
    return executable.memory_analysis().temp_size_in_bytes


def test_a_gradient_keeps_its_bits_under_any_budget(keel):
    executable, arguments = compiled(None)
    expected = executable(*arguments)
    with pytest.raises(jax_keel.KeelError, match=r"dot_general at test_budget.py:\d+ needs") as refusal:
        compiled("1 KiB")
    for budget in (scratch(executable) // 2, scratch(executable) // 3, least_budget(refusal.value)):
        frugal, _ = compiled(budget)
        assert scratch(frugal) <= budget
        np.testing.assert_array_equal(frugal(*arguments), expected)


# Results of callbacks are never recomputed, so this program must swap.
SWAPPING = """
import os, resource, sys
import jax, numpy as np, jax_keel

def swap_files():
    links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
    return [link for link in links if os.path.exists(link) and os.readlink(link).startswith(sys.argv[1])]

def function(x):
    values = [x]
    for _ in range(8):
        values.append(jax.pure_callback(lambda x: (look(), np.asarray(x) + 1)[1], x, values[-1]))
    total = values.pop()
    while values:
        total = jax.pure_callback(lambda x, y: np.asarray(x) + np.asarray(y), x, total, values.pop())
    return total

def look():
    pass

jax_keel.enable()
with jax_keel.options(memory_budget="1MiB"):
    x = np.zeros(1 << 16, np.float32)
    run = jax.jit(function).lower(x).compile()
"""


def run_swapping(script):
    """Gives the process and what is left in its folder for swap files."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        command = [sys.executable, "-c", SWAPPING + textwrap.dedent(script), folder]
        process = subprocess.run(command, env={**os.environ, "TMPDIR": folder}, capture_output=True, text=True)
        return process, os.listdir(folder)


def test_a_full_disk_is_an_error_that_leaves_no_file_and_a_working_process():
    process, _ = run_swapping("""
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 18, limits[1]))
        try:
            run(x).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            print(error)
        assert not swap_files()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (np.asarray(run(x)) == 36).all() and not swap_files()
    """)
    assert process.returncode == 0, process.stderr
    assert re.search("RESOURCE_EXHAUSTED.*swap file in /var/tmp.*Free some disk space", process.stdout)


def test_no_swap_file_outlives_a_killed_process():
    process, left = run_swapping("""
        def look():
            if swap_files():
                os.kill(os.getpid(), 9)
        run(x).block_until_ready()
    """)
    assert (process.returncode, left) == (-9, []), process.stderr


def test_a_callback_is_never_repeated_to_save_memory(keel):
    calls, x = [], np.arange(1 << 16, dtype=np.float32)

    def function(x):
        saved = [x]
        for _ in range(12):
            saved.append(jax.pure_callback(lambda x: (calls.append(1), np.asarray(x) + 1)[1], x, saved[-1]))
        for y in saved[::-1]:
            x = jnp.roll(x, 3) + y
        return x

    expected = np.asarray(jax.jit(function)(x))
    with jax_keel.options(memory_budget=5 * x.nbytes):
        np.testing.assert_array_equal(jax.jit(function)(x), expected)
    assert len(calls) == 24


def test_the_least_budget_of_a_parallel_region_works():
    def body(x):
        spectra = [x.astype("complex64")]
        for _ in range(6):
            spectra.append(jnp.fft.fft(spectra[-1]) / 128 + 1)
        y = spectra[-1]
        for spectrum in spectra[::-1]:
            y = jnp.fft.fft(y + spectrum) / 256
        return y.real

    function, xs = lambda xs: jax.lax.map(body, xs), np.ones((8, 16384), np.float32)
    expected = on_keel(function, xs)
    with jax_keel.options(memory_budget=1), pytest.raises(Exception, match="at least") as refusal:
        on_keel(function, xs)
    with jax_keel.options(memory_budget=int(re.search(r"at least (\d+)", str(refusal.value))[1])):
        np.testing.assert_array_equal(on_keel(function, xs), expected)
