import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_keel
from jax_keel.driver import session
from jax_keel.ir import ops
from jax_keel.passes.loops import batches, parallel
from support.compare import assert_agrees
from support.processes import run_script
from support.stock import on_keel, on_stock

X = np.random.default_rng(0).integers(1, 9, (7, 5)).astype(np.int32)


@pytest.fixture
def small_regions(monkeypatch):
    for module, name, value in [
        (parallel, "LEAST_CYCLES", 0),
        (parallel, "LEAST_TRIP_CYCLES", 0),
        (batches, "MOST_SLOWDOWN", 1000),
        (batches, "LEAST_LANES", 1000),
        (batches, "LANES", 2),
        (batches, "MOST_BLOCK_BYTES", 1024),
    ]:
        monkeypatch.setattr(module, name, value)


@pytest.fixture
def regions(monkeypatch):
    """How each region of the latest compilation runs."""
    found = []

    def observe(stage, graph, _):
        if stage.name == "parallel":
            found[:] = [op for op in graph.walk() if isinstance(op, ops.Parallel)]

    monkeypatch.setattr(session, "observers", [*session.observers, observe])
    return found


def kinds(regions, function, *arguments):
    assert_agrees(on_keel(function, *arguments), on_stock(function, *arguments), tolerance=1e-5)
    return ["lockstep" if op.is_lockstep else "free" for op in regions]


def collatz(x):
    step = lambda c: (jnp.where(c[0] % 2, 3 * c[0] + 1, c[0] // 2), c[1] + 1)
    return lax.while_loop(lambda c: c[0][0] > 1, step, (x, 0))


def guarded(x, first=0, later=0, is_guarded=True, gives_trips=False):
    """As Equinox writes a batched loop."""

    def step(carry):
        trips, flag, left, x = carry
        new = x * 3 + left[:, None]
        new = jnp.where(flag[:, None], new, x) if is_guarded else new
        return trips + 1, flag & (left - 1 > later), jnp.where(flag, left - 1, left), new

    left = x[:, 0] - 3
    last = lax.while_loop(lambda c: (c[2] > 0).any() & (c[0] < 9), step, (0, left > first, left, x))
    return last if gives_trips else last[3]


def repeated(step):
    return lambda x: lax.fori_loop(0, 5, lambda _, x: step(x), x)


BATCHES = {
    "vmap of while": (jax.vmap(collatz), ["free"]),
    "batch on another axis": (lambda x: repeated(lambda y: y[::-1] * 2 + y)(x.T), ["free"]),
    "scan with outputs": (jax.vmap(lambda x: lax.scan(lambda c, _: (c[::-1] * 2, c), x, length=6)), ["free"]),
    "constants and iotas along it": (
        repeated(lambda x: x[:, ::-1] * X + lax.broadcasted_iota(int, X.shape, 0)),
        ["free"],
    ),
    "merged with another axis": (repeated(lambda x: (x[:, ::-1].ravel() * np.arange(35)).reshape(7, 5)), ["free"]),
    "a carried flag": (guarded, ["free"]),
    "a flag that starts too wide": (lambda x: guarded(x, first=-9), ["lockstep"]),
    "a flag that stays too long": (lambda x: guarded(x, later=-3), ["lockstep"]),
    "a carry without a guard": (lambda x: guarded(x, is_guarded=False), ["lockstep"]),
    "trips that are counted": (lambda x: guarded(x, gives_trips=True), ["lockstep"]),
    "a maximum over all": (repeated(lambda x: x[:, ::-1] * 5 % x.max() + 1), ["lockstep"]),
    "a sum over all": (repeated(lambda x: x[:, ::-1] + x.sum()), []),
    "neighbours": (repeated(lambda x: x[::-1, ::-1] * 2 + x), []),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_runs_in_blocks_only_as_far_as_its_members_are_independent(name, small_regions, regions):
    function, expected = BATCHES[name]
    assert kinds(regions, function, X) == expected


def test_a_block_of_one_member_stops_by_itself(small_regions, regions, monkeypatch):
    monkeypatch.setattr(batches, "LANES", 1)
    monkeypatch.setattr(batches, "MOST_BLOCK_BYTES", 64)
    assert kinds(regions, jax.vmap(collatz), X) == ["free"] and regions[0].count == len(X)


def test_matrices_are_factored_in_their_blocks(small_regions, regions, monkeypatch):
    monkeypatch.setattr(batches, "MOST_BLOCK_BYTES", 1 << 20)
    matrices = np.random.default_rng(0).random((6, 3, 3), np.float32)
    assert kinds(regions, repeated(lambda a: abs(jnp.linalg.qr(a + 3 * jnp.eye(3))[1])), matrices) == ["free"]


def test_transforms_and_sorts_run_in_their_blocks(small_regions, regions):
    step = lambda x: jnp.sort(abs(jnp.fft.fft(x))) / 4 + 1
    assert kinds(regions, repeated(step), X.astype(np.float32)) == ["free"]


def test_a_scan_and_its_gradient_stay_loops_that_a_budget_can_checkpoint(small_regions, regions):
    loss = lambda x: lax.scan(lambda c, _: (jnp.sin(c[:, ::-1]), None), x, length=6)[0].sum()
    assert kinds(regions, jax.grad(loss), X.astype(np.float32) / 9) == []


def _mixing(x):
    return jnp.cumsum(x) + x.sum()


TRIPS = {
    "map": (lambda x: lax.map(collatz, x), 1),
    "map of a map": (lambda x: lax.map(lambda row: lax.map(lambda y: collatz(y[None]), row), x), 2),
    "backwards": (lambda x: lax.scan(lambda i, row: (i - 3, _mixing(row) * i), x[0, 0], x, reverse=True), 1),
    "a carry": (lambda x: lax.scan(lambda c, row: (c + row[0], _mixing(row) + c), 0, x), 0),
    "a row left out": (lambda x: lax.fori_loop(0, 6, lambda i, y: y.at[i].set(_mixing(x[i])), x[::-1]), 0),
    "a row read back": (lambda x: lax.fori_loop(0, 7, lambda i, y: y.at[i].set(_mixing(y[i - 1])), x), 0),
}


@pytest.mark.parametrize("name", TRIPS)
def test_trips_run_side_by_side_only_if_they_pass_nothing_on(name, small_regions, regions):
    function, expected = TRIPS[name]
    assert kinds(regions, function, X) == ["free"] * expected


def test_an_effect_happens_once_for_all_blocks_and_in_order(small_regions, regions):
    seen = []

    def step(i, x):
        jax.debug.callback(lambda i, top: seen.append((int(i), int(top))), i, x.max(), ordered=True)
        return x[:, ::-1] + 1

    on_keel(lambda x: lax.fori_loop(0, 5, step, x), X)
    assert seen == [(i, X.max() + i) for i in range(5)] and regions[0].is_lockstep


@pytest.mark.parametrize("loop", [lambda f, x: repeated(f)(x), lax.map])
def test_an_effect_on_the_members_data_keeps_the_loop_whole(loop, small_regions, regions):
    on_keel(lambda x: loop(lambda y: (jax.debug.callback(lambda _: None, y), y + 1)[1], x), X)
    assert not regions


def test_the_first_failing_trip_is_the_one_that_raises(small_regions, regions):
    def refuse(number):
        raise ValueError(f"row {number} is bad")

    def checked(row):
        return lax.cond(row[0] > 2, lambda: jax.pure_callback(refuse, row, row[0]), lambda: _mixing(row))

    with pytest.raises(Exception, match="row 3 is bad"):
        on_keel(lambda x: lax.map(checked, x), np.arange(7, dtype=np.int32)[:, None] * np.ones(5, np.int32))
    assert len(regions) == 1


def test_check_nans_finds_the_origin_inside_a_loop(small_regions, keel):
    with jax_keel.options(check_nans=True), pytest.raises(Exception, match="log"):
        jax.jit(lambda x: lax.map(lambda row: jnp.log(jnp.cumsum(row) - 3), x))(
            X.astype(np.float32)
        ).block_until_ready()


def test_shared_weights_are_not_read_again_for_each_member(regions):
    def decode(x, w):
        return repeated(lambda x: jnp.tanh(x @ w))(x)

    jax_keel.explain(decode, np.ones((4, 512), np.float32), np.ones((512, 512), np.float32))
    assert not regions


def test_bits_depend_on_neither_threads_nor_budget_and_ctrl_c_stops_all_blocks(tmp_path):
    script = """
        import jax_keel, zlib
        def settle(x):
            return lax.while_loop(lambda x: (x * x).sum() > 1, lambda x: jnp.sin(x[::-1]) * 0.9, x)
        x = np.random.default_rng(0).standard_normal((21, 3000), np.float32)
        compiled = jax.jit(jax.vmap(settle)).lower(x).compile()
        kernels = jax_keel.explain(jax.vmap(settle), x).kernels
        print(zlib.crc32(np.asarray(compiled(x))), any(len(kernel.loops) == 2 for kernel in kernels))
        if os.environ["JAX_KEEL_THREADS"] != "1":
            with jax_keel.options(memory_budget=compiled.memory_analysis().temp_size_in_bytes // 2):
                assert (jax.jit(jax.vmap(settle))(x) == compiled(x)).all()
            never = jax.jit(lambda x: lax.map(endless, x)).lower(abs(x)).compile()
            press_ctrl_c(0.05)
            try:
                never(abs(x)).block_until_ready()
                sys.exit(1)
            except KeyboardInterrupt:
                pass
    """
    one, many = (run_script(script, tmp_path, JAX_KEEL_THREADS=count).stdout for count in ("1", "64"))
    assert one == many and "True" in one


@pytest.mark.parametrize(("is_shared", "count"), [(True, 2), (False, 4)])
def test_members_that_share_their_indices_stay_together(is_shared, count, regions):
    def descend(a, group):
        gradient = jax.vmap(jax.grad(lambda a, group: (a[group] ** 2).sum()), (0, None if is_shared else 0))
        return lax.fori_loop(0, 200, lambda _, a: a - 1e-4 * gradient(a, group), a)

    groups = np.random.default_rng(0).integers(85, size=(4, 919), dtype=np.int32)
    assert kinds(regions, descend, np.ones((4, 85), np.float32), groups[0] if is_shared else groups) == ["free"]
    assert regions[0].count == count
