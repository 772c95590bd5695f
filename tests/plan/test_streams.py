import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_keel.ir import ops
from jax_keel.plan import streams
from jax_keel.plan.memory import lay_out
from support.fused_graphs import RandomGraphs, array, build, call, compute, loop, plan, update
from support.plan_checker import check_races
from support.stock import on_keel


def chain(x, length=20, **kernel):
    return functools.reduce(lambda x, _: compute(x, **kernel), range(length), x)


def branches(count=2, **kernel):
    return build([256], lambda x: compute(*[chain(x, **kernel) for _ in range(count)], size=1))


def streams_of(tasks):
    return {task.stream for task in tasks}


@pytest.fixture
def at_random(monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(streams, "choose_streams", lambda steps, _: [rng.randrange(3) for _ in steps])
    monkeypatch.setattr(streams, "LEAST_GAIN_SECONDS", 0)
    monkeypatch.setattr(streams, "EVENT_CYCLES", 0)


def test_small_branches_run_side_by_side_with_one_event():
    program = plan(branches(seconds=3e-6), threads=2)
    assert streams_of(program.tasks) == {0, 1}
    assert sum(len(task.waits) for task in program.tasks) == 1


def test_the_checker_notices_a_missing_event():
    tasks = plan(branches(seconds=3e-6), threads=2).tasks
    for task in tasks:
        task.waits = ()
    with pytest.raises(AssertionError, match="race"):
        check_races(tasks)


def test_a_stream_reuses_its_own_memory():
    assert plan(branches(seconds=3e-6), threads=2).arena_bytes <= 6 * 1024


def diamonds(count, beside=lambda x: ()):
    def diamond(x, _):
        return compute(compute(x, seconds=1e-4), compute(x, seconds=1e-4))

    return build([256], lambda x: (functools.reduce(diamond, range(count), x), *beside(x)))


def test_memory_is_reused_after_the_streams_have_met():
    few, many = (plan(diamonds(count), threads=2) for count in (3, 12))
    assert many.arena_bytes == few.arena_bytes
    assert sum(task.stream for task in many.tasks) == 12


def test_a_tiny_step_beside_the_others_does_not_keep_the_streams_apart():
    few, many = (plan(diamonds(count, lambda x: [compute(x, size=1)]), threads=2) for count in (3, 12))
    assert many.arena_bytes == few.arena_bytes


def test_a_long_step_beside_the_others_does_not_wait_for_their_meetings():
    tasks = plan(diamonds(4, lambda x: [compute(x, size=1, seconds=5e-4)]), threads=3).tasks
    assert [task.waits for task in tasks if task.stream == 2] == [()]


@pytest.mark.parametrize(
    ("graph", "threads"),
    [
        pytest.param(lambda: branches(seconds=3e-6), 1, id="one core"),
        pytest.param(lambda: branches(seconds=1e-7), 2, id="too little work"),
        pytest.param(lambda: branches(seconds=1e-3, chunks=64), 2, id="kernels that fill the cores"),
        pytest.param(lambda: branches(1, seconds=1e-4), 2, id="one chain"),
    ],
)
def test_streams_are_used_only_where_they_pay(graph, threads):
    assert streams_of(plan(graph(), threads=threads).tasks) == {0}


def test_independent_loops_run_side_by_side():
    def run(x):
        return loop([compute(x)], functools.partial(compute, seconds=1e-6), trip_count=1000)[0]

    assert streams_of(plan(build([64], lambda x: (run(x), run(x))), threads=2).tasks) == {0, 1}


@pytest.mark.parametrize(
    "last",
    [lambda xs: call("print", xs, [array(1)], has_effect=True), lambda xs: ops.Callback(xs, [array(1)], number=0)],
)
def test_effects_and_python_stay_on_the_first_stream(last):
    def branch(x):
        return last([chain(x, seconds=1e-5)]).result

    program = plan(build([64], lambda x: [branch(x) for _ in range(4)]), threads=2)
    assert streams_of(task for task in program.tasks if hasattr(task, "handler")) == {0}


def test_any_assignment_is_free_of_races(at_random):
    programs = [plan(*RandomGraphs(seed).program(20), threads=3) for seed in range(200)]
    assert sum(len(streams_of(program.tasks)) > 1 for program in programs) > 100


def test_any_assignment_gives_the_same_bits(request):
    def function(x, weights):
        def layers(x, w):
            return jax.lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ w), jnp.sin(x @ w))

        return sum(layers(x, w).at[n].add(1.0) for n, w in enumerate(weights))

    rng = np.random.default_rng(0)
    arguments = rng.normal(size=(40, 40)).astype(np.float32), list(rng.normal(size=(4, 40, 40)).astype(np.float32))
    expected = on_keel(function, *arguments)
    request.getfixturevalue("at_random")

    def compiled_anew(*arguments):
        return function(*arguments)

    for _ in range(20):
        np.testing.assert_array_equal(on_keel(compiled_anew, *arguments), expected)


@pytest.mark.parametrize("is_read", [True, False])
def test_a_call_runs_in_the_background_only_if_readers_keep_all_its_results_alive(is_read):
    def function(x):
        pair = [compute(x), compute(x)]
        first, second = call("sum", pair, [x.type] * 2, updates=((0, 0), (1, 1)), background=True).results
        return compute(compute(compute(x)), first, *[second] * is_read)

    assert streams_of(plan(build([64], function)).tasks) == ({0, 1} if is_read else {0})


@pytest.mark.parametrize("atomic", [True, False])
def test_an_atomic_loop_writes_its_state_only_when_calls_in_the_background_have_succeeded(atomic):
    def body(other, state):
        read, written = call("read", [other], [other.type], background=True).result, update(state)
        return compute(read, written), written

    layout = lay_out(build([64, 64], lambda *carries: loop(carries, body, trip_count=5, atomic=atomic)), {})
    ((read, write, *_),) = [step.regions[1] for step in layout.steps if step.regions]
    assert (read.stream, write.op.kernel.updates, write.waits) == (1, ((0, 0),), (0,) if atomic else ())


@pytest.mark.parametrize("count", [2, 3])
def test_streams_meet_at_a_barrier_before_they_part_again(count):
    def side_by_side(xs):
        return [chain(x, seconds=1e-5) for x in xs]

    def function(*xs):
        return side_by_side(ops.Barrier(side_by_side(xs), [x.type for x in xs]).results)

    tasks = plan(build([64] * count, function), threads=count).tasks
    half, finished, newest = len(tasks) // 2, [], {}
    for position, task in enumerate(tasks):
        earlier = [*task.waits, *newest.get(task.stream, ())]
        finished.append(set(earlier).union(*[finished[x] for x in earlier]))
        newest[task.stream] = [position]
    assert len(streams_of(tasks[:half])) == len(streams_of(tasks[half:])) == count
    assert all(before >= set(range(half)) for before in finished[half:])
