"""The cache of whole programs, and serialised executables."""

import gc
import os
import shutil
import struct
import subprocess
import sys
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jax_keel
from jax_keel import KeelError, _native
from jax_keel.bridge import tracing
from jax_keel.codegen.llvm import native
from jax_keel.driver import artifacts, builds, disk_cache, libraries, optimiser, pjrt, serialized, session
from support.kernels import LOWEST_LEVEL

X = np.linspace(-1, 1, 64, dtype=np.float32).reshape(8, 8)
FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("*.keelexec"))


def model(x):
    """The fixtures hold this function, so it must not change."""
    _, rows = jax.lax.scan(lambda total, row: (total + row, jnp.tanh(total)), x[0], x @ x)
    return jnp.sort(rows, axis=1) + jnp.linalg.cholesky(x @ x.T + jnp.eye(8))


def expected(x):
    totals = x[0] + np.cumsum(x @ x, axis=0) - x @ x
    return np.sort(np.tanh(totals), axis=1) + np.linalg.cholesky(x @ x.T + np.eye(8))


def check(executable):
    np.testing.assert_allclose(executable.program.run([X])[0], expected(X), atol=1e-4)


def forget():
    optimiser.wait()
    jax.clear_caches()
    libraries.forget()
    gc.collect()


@pytest.fixture
def work(keel, tmp_path, monkeypatch):
    """With empty caches: "passes" for each program that is planned, and "llvm" for each batch that is built."""
    optimiser.wait()
    monkeypatch.setenv("JAX_KEEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(session, "observers", [])
    done, plan, generate = [], session.plan, native.object_code
    monkeypatch.setattr(session, "plan", lambda *arguments: done.append("passes") or plan(*arguments))
    monkeypatch.setattr(native, "object_code", lambda *arguments: done.append("llvm") or generate(*arguments))
    return done


@pytest.fixture
def code(work):
    forget()
    return tracing.lower(model, X)[0]


def test_a_stored_program_needs_neither_the_passes_nor_llvm(work, code):
    first = session.compile_module(code).program.run([X])[0]
    forget()
    work.clear()
    np.testing.assert_array_equal(session.compile_module(code).program.run([X])[0], first)
    assert work == []


def test_a_new_shape_of_an_eager_op_needs_no_llvm(work):
    # Sums of over 400 terms share one kernel, and shorter ones another.
    for rows in (70, 95, 130):
        optimiser.wait()
        work.clear()
        x = np.ones((rows, 7), np.float32)
        assert jnp.exp(x).shape == (rows, 7) and float(jnp.sum(x)) == rows * 7
        np.testing.assert_array_equal(jnp.cumsum(x, 0), x.cumsum(0))
    assert work == ["passes"] * 3


NEW_SHAPES = {
    "map": (lambda x, row: jnp.tanh(x) * row, lambda n: [(3 * n, 2 * n + 1), (2 * n + 1,)], np.float32),
    "dot": (jnp.dot, lambda n: [(n, 2 * n + 3), (2 * n + 3, n + 70)], np.float32),
    "transposed": (lambda x, y: jnp.tanh(x.T @ y.T), lambda n: [(n, n + 9), (n + 70, n)], np.float32),
    "batched": (jnp.matmul, lambda n: [(6, n // 2, n), (6, n, n // 3)], np.float32),
    "complex": (jnp.dot, lambda n: [(2 * n, n), (n, n // 70)], np.complex64),
    "vector": (jnp.dot, lambda n: [(3 * n,), (3 * n, 2 * n)], np.float32),
    "scatter": (lambda x, y: x.at[(y * 99).astype(int)].add(y), lambda n: [(n,), (40 * n,)], np.float32),
}


@pytest.mark.skipif(LOWEST_LEVEL >= libraries.CHEAP, reason="this CPU target has no interpreter")
@pytest.mark.parametrize("kind", NEW_SHAPES)
def test_a_large_op_on_a_new_shape_needs_no_llvm_before_its_first_result_and_keeps_its_bits(work, monkeypatch, kind):
    monkeypatch.setattr(builds, "_cores", lambda: 2)
    improve, waiting, (function, shapes, dtype) = optimiser.improve, [], NEW_SHAPES[kind]
    monkeypatch.setattr(optimiser, "improve", lambda *job: waiting.append(job))
    for size in (300, 373):
        rng = np.random.default_rng(size)
        arguments = [(rng.standard_normal(shape) / 8).astype(dtype) for shape in shapes(size)]
        work.clear()
        program = session.compile_module(tracing.lower(function, *arguments)[0]).program
        first, (built, key) = program.run(arguments)[0], waiting.pop()
        assert work == ["passes"]
        np.testing.assert_allclose(first, jax.jit(function)(*arguments), atol=1e-4)
        improve(built, key)
        optimiser.wait()
        assert "llvm" in work and not built.provisional and program.run(arguments)[0].tobytes() == first.tobytes()


@pytest.mark.skipif(LOWEST_LEVEL >= libraries.CHEAP, reason="this CPU target has no interpreter")
def test_a_failure_of_llvm_in_the_background_is_reported_once(work, monkeypatch):
    def fail(*_):
        raise KeelError("no instruction for this")

    monkeypatch.setattr(builds, "_cores", lambda: 2)
    monkeypatch.setattr(optimiser, "_has_warned", False)
    monkeypatch.setattr(native, "object_code", fail)
    with pytest.warns(RuntimeWarning, match="could not optimise.*no instruction for this") as caught:
        for function in (lambda x: x * x * x - x, lambda x: x - x * x * x):
            program = session.compile_module(tracing.lower(function, X)[0]).program
            optimiser.wait()
            np.testing.assert_allclose(program.run([X])[0], function(X), atol=1e-5)
    assert len(caught) == 1


@pytest.mark.parametrize("columns", [(), (3,), (32,)])
def test_a_new_shape_of_a_small_scatter_needs_no_llvm(work, columns):
    for rows, count in ((50, 37), (61, 90)):
        optimiser.wait()
        work.clear()
        x, updates = (np.arange(n * np.prod(columns), dtype=np.float32).reshape(n, *columns) for n in (rows, count))
        at = np.random.default_rng(0).integers(-rows, rows + 9, count, dtype=np.int32)
        result = jax.jit(lambda x, at, updates: x.at[at].add(updates))(x, at, updates)
        np.add.at(wanted := x.copy(), at[at < rows], updates[at < rows])
        np.testing.assert_array_equal(result, wanted)
    assert work == ["passes"]


@pytest.mark.parametrize(
    ("cores", "first_level"), [(1, libraries.OPTIMISED), (2, libraries.OPTIMISED if LOWEST_LEVEL else libraries.CHEAP)]
)
def test_a_small_programs_first_code_is_replaced_while_it_runs(work, monkeypatch, cores, first_level):
    forget()
    monkeypatch.setattr(builds, "_cores", lambda: cores)
    add, added, replace, replaced = libraries.add, [], _native.replace_kernels, []
    monkeypatch.setattr(libraries, "add", lambda *a, **k: added.append(add(*a, **k)) or added[-1])
    monkeypatch.setattr(_native, "replace_kernels", lambda key, new: replace(key, new) or replaced.extend(new))
    program = session.compile_module(tracing.lower(lambda x: jnp.sin(x * x + x).sum(cores - 1), X)[0]).program
    results = {program.run([X])[0].tobytes()}
    while optimiser._thread:
        results.add(program.run([X])[0].tobytes())
    assert results == {program.run([X])[0].tobytes()}
    assert (added[0].level, added[-1].level) == (first_level, libraries.OPTIMISED)
    assert bool(replaced) == (cores > 1) and set(replaced) <= set(added[-1].addresses.values())


@pytest.mark.parametrize("damage", ["truncate", "overwrite", "evict kernels", "evict program"])
def test_a_damaged_cache_costs_only_a_recompile(work, code, tmp_path, damage):
    session.compile_module(code)
    forget()
    for path in (tmp_path / "cache").iterdir():
        if damage == "truncate":
            os.truncate(path, path.stat().st_size // 2)
        elif damage == "overwrite":
            path.write_bytes(os.urandom(300))
        elif ("keel_" in path.name) == (damage == "evict kernels"):
            path.unlink()
    for _ in range(2):
        check(session.compile_module(code))
        optimiser.wait()
    assert work.count("passes") == 2


def test_the_key_covers_options_the_build_and_the_code_generator(work, monkeypatch):
    def compile_once():
        session.compile_module(tracing.lower(lambda x: x + 1, X)[0])
        optimiser.wait()
        return work.count("passes")

    assert [compile_once(), compile_once()] == [1, 1]
    with jax_keel.options(memory_budget="1GB"):
        assert compile_once() == 2
    monkeypatch.setattr(artifacts, "_build_fingerprint", lambda: "a later build")
    assert compile_once() == 3
    monkeypatch.setattr(native, "fingerprint", lambda target: "another LLVM or CPU")
    assert compile_once() == 4


def test_a_stored_program_gets_the_callbacks_and_lines_of_the_module_at_hand(work):
    source = "def f(x):\n    return jax.pure_callback(fail, jax.typeof(x), x)"
    for lines in (0, 5):

        def fail(x, lines=lines):
            raise ValueError(f"callback {lines}")

        namespace = {"jax": jax, "fail": fail}
        exec(compile("\n" * lines + source, "edited.py", "exec"), namespace)
        with pytest.raises(Exception, match=f"(?s)edited.py:{lines + 2}.*callback {lines}"):
            jax.jit(namespace["f"])(X).block_until_ready()
    assert work.count("passes") == 1


def test_a_compilation_leaves_no_garbage(code):
    session.compile_module(code)
    optimiser.wait()
    gc.collect()
    executable = session.compile_module(code)
    assert gc.collect() == 0 and executable


def test_the_same_module_again_is_not_even_parsed_and_gets_its_own_callbacks(work, monkeypatch):
    table = np.arange(8192, dtype=np.float32)

    def run(factor):
        def f(x):
            return jax.pure_callback(lambda x: x * factor, jax.typeof(x), x) + table

        code, lowered = tracing.lower(f, table)
        result = session.compile_module(code).program.run([table])[0]
        optimiser.wait()
        return result

    opened = session.mlir.opened
    monkeypatch.setattr(session.mlir, "opened", lambda code: work.append(type(code)) or opened(code))
    for factor in (2, 3):
        np.testing.assert_array_equal(run(np.float32(factor)), table * (factor + 1))
    assert (work.count(bytes), work.count("passes")) == (1, 1)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="jaxlib compiles on a thread of its own")
def test_a_module_that_is_found_before_jaxlib_converts_it_keeps_its_ports_lines_and_text(work, keel, monkeypatch):
    table, hollow = np.arange(1 << 17, dtype=np.float32), pjrt.hollow
    monkeypatch.setattr(pjrt, "_EAGER_OPS", 4)
    monkeypatch.setattr(
        pjrt, "hollow", lambda module: work.append(module.operation.attributes["sym_name"].value) or hollow(module)
    )

    def checked(x):
        if x < 0:
            raise ValueError("negative")
        return x

    def with_callback(x, y):
        return jnp.sinh(y) + table[:8], jax.pure_callback(checked, jax.typeof(x), x)

    def without(x, y):
        return jnp.sinh(y) + table[:8], (x * table).max()

    texts = []
    for function in (with_callback, with_callback, without, without):
        forget()
        compiled, y = jax.jit(function, donate_argnums=1).lower(1.0, X).compile(), jnp.array(X)
        texts.append(compiled.as_text().count("\n"))
        np.testing.assert_allclose(compiled(1.0, y)[0], np.sinh(X) + table[:8], atol=1e-5)
        assert y.is_deleted()
        if function is with_callback:
            with pytest.raises(
                Exception, match=f"(?s)test_artifacts.py:{function.__code__.co_firstlineno + 1}.*negative"
            ):
                jax.block_until_ready(compiled(-1.0, X))
    assert work.count("jit_with_callback") == work.count("jit_without") == 1 and texts[::2] == texts[1::2]
    stored = serialize_executable.serialize(compiled)
    monkeypatch.setenv("JAX_KEEL_CACHE_DIR", "/dev/null")
    work.clear()
    _, largest = serialize_executable.deserialize_and_load(*stored, "keel", [keel])(2.0, X)
    assert float(largest) == 2 * table[-1] and not work


def test_a_module_on_a_mesh_of_one_device_is_found_again(work, keel):
    sharding = jax.NamedSharding(jax.sharding.Mesh([keel], ("rows",)), jax.P("rows"))
    for _ in range(2):
        forget()
        result = jax.jit(model, out_shardings=sharding)(jax.device_put(X, sharding))
        np.testing.assert_allclose(result, expected(X), atol=1e-4)
    assert work.count("passes") == 1 and result.sharding == sharding


def test_large_constants_are_taken_from_the_module_and_not_stored(work, monkeypatch):
    monkeypatch.setattr(disk_cache, "LARGEST_ENTRY_BYTES", 1 << 16)
    rising = np.arange(1 << 17, dtype=np.float32)
    late = np.where(rising < 999, 0, -2 * rising)
    source = "def f(x):\n    return x * late + rising"
    # After an edit they lie elsewhere in the module.
    for lines, passes in [(0, 1), (0, 1), (500, 2), (500, 2)]:
        namespace = {"rising": rising, "late": late}
        exec(compile("\n" * lines + source, "edited.py", "exec"), namespace)
        program = session.compile_module(tracing.lower(namespace["f"], rising)[0]).program
        np.testing.assert_array_equal(program.run([np.ones_like(rising)])[0], late + rising)
        optimiser.wait()
        assert work.count("passes") == passes


def test_lapack_is_bound_without_the_rest_of_scipy_which_can_still_be_imported():
    script = """
import sys, jax.numpy as jnp, numpy as np
assert np.allclose(jnp.linalg.svd(np.diag(np.arange(100.0, 0, -1)), compute_uv=False), np.arange(100, 0, -1))
assert "scipy.linalg" not in sys.modules
import scipy.linalg.cython_lapack
assert scipy.linalg.cython_lapack.__pyx_capi__ and scipy.linalg.det(np.eye(2)) == 1
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"JAX_PLATFORMS": "keel"}, check=True)


def test_the_cycle_collector_and_the_switch_interval_are_left_as_they_were(code):
    interval = sys.getswitchinterval()
    with pytest.raises(Exception, match="parse"):
        session.compile_module(b"not a module")
    assert gc.isenabled() and sys.getswitchinterval() == interval
    gc.disable()
    try:
        session.compile_module(code)
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_code_is_freed_with_its_executable(work):
    before = set(libraries._live.values())
    function = jax.jit(lambda x: jnp.cos(x * 1.25) @ x)
    function(X).block_until_ready()
    optimiser.wait()
    made = [weakref.ref(library) for library in set(libraries._live.values()) - before]
    libraries.forget()
    gc.collect()
    assert any(reference() for reference in made)
    del function
    forget()
    assert not any(reference() for reference in made)


def test_a_serialised_executable_needs_no_cache(work, code, tmp_path, monkeypatch):
    data = session.compile_module(code).serialize()
    forget()
    work.clear()
    monkeypatch.setenv("JAX_KEEL_CACHE_DIR", str(tmp_path / "empty"))
    loaded = session.deserialize(data)
    check(loaded)
    check(session.deserialize(loaded.serialize()))
    assert work == []


@pytest.mark.parametrize("change", ["build", "version", "truncated", "corrupt"])
def test_a_product_that_cannot_be_used_is_rebuilt_from_the_stablehlo(work, code, tmp_path, monkeypatch, change):
    data = session.compile_module(code).serialize()
    monkeypatch.setenv("JAX_KEEL_CACHE_DIR", str(tmp_path / "empty"))
    if change == "build":
        monkeypatch.setattr(artifacts, "_build_fingerprint", lambda: "a later build")
    elif change == "version":
        data = data[:8] + struct.pack("<I", serialized.VERSION + 1) + data[12:]
    else:
        data = data[:-40] if change == "truncated" else data[:-40] + b"\xff" * 40
    check(session.deserialize(data))
    assert work.count("passes") == 2


def test_bytes_without_whole_stablehlo_are_refused(code):
    data = serialized.pack(code, [])
    for bad in (b"", b"something else entirely", data[:12], data[:-1], data[:99] + bytes([data[99] ^ 1]) + data[100:]):
        with pytest.raises(KeelError, match="Compile the function again"):
            session.deserialize(bad)


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_what_earlier_releases_serialised_still_runs(path):
    check(pjrt.deserialize(path.read_bytes(), b"").executable)


def test_jax_can_serialise_and_load_an_executable(keel):
    stored = serialize_executable.serialize(jax.jit(model, donate_argnums=0).lower(X).compile())
    x = jnp.array(X)
    result = serialize_executable.deserialize_and_load(*stored, backend="keel", execution_devices=[keel])(x)
    np.testing.assert_allclose(result, expected(X), atol=1e-4)
    assert x.is_deleted()


def test_jaxs_persistent_cache_serves_a_new_process(tmp_path):
    script = """
import jax, numpy as np
hits = []
jax.monitoring.register_event_listener(lambda event: hits.append(event.endswith("cache_hits")))
x = np.arange(4.0)
assert float(jax.jit(lambda x: x @ x)(x)) == 14
assert jax.jit(lambda x: jax.pure_callback(np.negative, jax.typeof(x), x))(x).tolist()[3] == -3
print(sum(hits))
"""
    variables = {
        "JAX_PLATFORMS": "keel",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for hits in (0, 1):
        environment = os.environ | variables | {"JAX_KEEL_CACHE_DIR": str(tmp_path / str(hits))}
        done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
        assert (done.stdout, done.stderr) == (f"{hits}\n", "")
    assert len(list((tmp_path / "jax").glob("*-cache"))) == 1


def test_the_builds_fingerprint_covers_every_room(monkeypatch, tmp_path):
    shutil.copytree(jax_keel.__path__[0], tmp_path / "copy")
    monkeypatch.setattr(artifacts, "__file__", str(tmp_path / "copy" / "driver" / "artifacts.py"))
    before = artifacts._build_fingerprint.__wrapped__()
    (tmp_path / "copy" / "passes" / "simplify" / "algebra.py").write_text("")
    assert artifacts._build_fingerprint.__wrapped__() != before
