import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_keel
from jax_keel import _native

A = (np.eye(200) + 0.01).astype(np.float32)


def heavy(x):
    return x @ x


def light(x):
    return jnp.cumsum(x[0])


def test_a_profile_leads_with_functions_sorted_by_time_within_120_columns():
    function = jax.named_scope("long" * 40)(lambda x: (light(x), lax.fori_loop(0, 50, lambda _, y: heavy(y) / 9, x)))
    report = jax_keel.explain(function, A).profile()
    lines = str(report).splitlines()
    assert max(map(len, lines)) <= 120
    first = lines.index("Where the time goes")
    assert first < lines.index("Stages")
    assert re.match(r"  heavy in test_profile.py .* \d+% of FLOPs$", lines[first + 2])
    assert any(line.startswith("  light in test_profile.py") for line in lines[first + 3 :])
    assert all(0 < kernel.utilisation <= 1 for kernel in report.kernels if kernel.calls and kernel.bytes)
    assert report._repr_html_().index("Where the time goes") < report._repr_html_().index("Stages")


@pytest.mark.parametrize("order", [3, 200])
def test_loops_count_the_trips_that_ran_also_inside_a_kernel(order):
    def function(x, n):
        def inner(i, y):
            return lax.cond(i % 2 == 0, lambda: lax.fori_loop(0, n, lambda _, z: z @ x, y), lambda: y)

        return lax.fori_loop(0, 1 + (n > 0), inner, x)

    few, many = (jax_keel.explain(function, A[:order, :order] / 3, n).profile().flops for n in (20, 60))
    assert 40 * 2 * order**3 <= many - few <= 80 * 3 * order**3


@pytest.mark.parametrize(
    ("function", "x", "flops"),
    [
        (lambda a: lax.linalg.cholesky(a, symmetrize_input=False), A, 200**3 / 3),
        (lambda a: lax.linalg.lu(a)[0], A, 2 * 200**3 / 3),
        (lambda a: lax.linalg.triangular_solve(a, a), A, 200**3),
        (lambda a: jnp.linalg.qr(a, "r"), A, 4 * 200**3 / 3),
        (jnp.linalg.eigh, A, 9 * 200**3),
        (jnp.fft.fft, np.ones((8, 1024), np.complex64), 8 * 5 * 1024 * 10),
    ],
)
def test_handlers_count_their_work(function, x, flops):
    assert flops * 0.99 <= jax_keel.explain(function, x).flops <= flops * 1.2


def test_a_gather_and_an_update_count_only_their_rows():
    table, rows = jax.ShapeDtypeStruct((100_000, 64), np.float32), np.arange(100)
    for function in (lambda x, at: x[at], jax.jit(lambda x, at: x.at[at].add(1), donate_argnums=0)):
        moved = sum(kernel.bytes for kernel in jax_keel.explain(function, table, rows).kernels)
        assert 2 * 100 * 256 <= moved <= 5 * 100 * 256


def test_a_kernel_names_the_users_line_the_library_function_and_its_stack():
    optax = pytest.importorskip("optax")
    with jax_keel.options(stacks=True):
        report = jax_keel.explain(lambda x: optax.softmax_cross_entropy(x, x), A)
    kernel = next(kernel for kernel in report.kernels if "log_softmax" in kernel.called)
    assert kernel.sources[0].startswith("test_profile.py:")
    assert any(re.fullmatch(r"softmax_cross_entropy at optax/losses/\w+.py:\d+", x) for x in kernel.libraries)
    assert " in optax/" in kernel.function and "optax" in kernel.stack[-1]
    assert "\nStacks\n" in str(report)


def test_a_sharded_program_runs_on_each_devices_shard():
    source = """if True:
        import jax, jax.numpy as jnp, jax_keel
        mesh = jax.make_mesh((2,), ("i",))
        def part(x, n):
            return jax.lax.psum(jax.lax.fori_loop(0, n[0], lambda _, y: y @ y, x), "i")
        f = jax.jit(jax.shard_map(part, mesh=mesh, out_specs=jax.P()))
        arguments = jax.device_put((jnp.zeros((128, 64)), jnp.array([4, 10])), jax.NamedSharding(mesh, jax.P("i")))
        print({kernel.name: kernel.calls for kernel in jax_keel.explain(f, *arguments).profile().kernels})"""
    environment = os.environ | {"JAX_PLATFORMS": "keel", "JAX_KEEL_DEVICES": "2"}
    output = subprocess.check_output([sys.executable, "-c", source], env=environment, text=True, timeout=120)
    assert "'dot_general': 7" in output and "'keel_all_reduce': 1" in output


def test_a_kernel_keeps_its_least_time_of_all_runs(monkeypatch):
    delays = iter([3.0, 1.0, 2.0, 4.0, 5.0])
    run_timed = _native.Program.run_timed

    def delayed(program, *arguments):
        (results, timings), delay = run_timed(program, *arguments), next(delays)
        return results, [(site, stream, start, delay, calls) for site, stream, start, _, calls in timings]

    # The first profile also measures the machine's limits.
    report = jax_keel.explain(heavy, A).profile()
    monkeypatch.setattr(_native.Program, "run_timed", delayed)
    assert {kernel.seconds for kernel in report.profile().kernels} == {1.0}
