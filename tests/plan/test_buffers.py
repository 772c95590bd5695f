import dataclasses

import numpy as np
import pytest

from jax_keel.ir import ops
from jax_keel.plan.emit import emit
from jax_keel.plan.memory import lay_out
from jax_keel.plan.program import Call, Case, Copy, Launch, Space, While
from support.fused_graphs import RandomGraphs, array, build, call, case, compute, elementwise, loop, plan, update, view
from support.plan_checker import check


def all_tasks(tasks):
    for task in tasks:
        yield task
        if isinstance(task, While):
            yield from all_tasks(task.condition + task.body)
        elif isinstance(task, Case):
            yield from all_tasks([inner for branch in task.branches for inner in branch])


def copies(tasks):
    return sum(isinstance(task, Copy) for task in all_tasks(tasks))


def test_one_kernel_needs_no_arena():
    program = plan(build([64], compute))
    assert [type(task) for task in program.tasks] == [Launch]
    assert program.arena_bytes == 0


def test_views_need_no_tasks():
    program = plan(build([64], lambda x: view(compute(view(x, 16, 32)), 16)))
    (task,) = program.tasks
    assert (task.inputs[0].space, task.inputs[0].offset) == (Space.ARGUMENT, 128)


def test_arguments_constants_and_repeats_are_copied_to_results():
    def function(x):
        y = compute(x)
        return x, ops.constant(np.ones(4, np.float32)), y, y

    assert copies(plan(build([64], function)).tasks) == 3


def test_a_chain_of_maps_runs_in_its_result():
    program = plan(build([64], lambda x: elementwise(elementwise(elementwise(x)))))
    assert {task.outputs[0].space for task in program.tasks} == {Space.RESULT}


@pytest.mark.parametrize(("donors", "spare_donors", "expected"), [({}, (), 1), ({0: 0}, (), 0), ({}, (0,), 0)])
def test_only_a_donated_argument_is_updated_in_place(donors, spare_donors, expected):
    program = plan(build([64], lambda x: update(update(x))), donors, spare_donors)
    assert (copies(program.tasks), program.arena_bytes) == (expected, 0)


def test_an_update_that_also_reads_its_operand_gets_a_copy():
    assert copies(plan(build([64], lambda x: update(x, view(x, 16))), {0: 0}).tasks) > 0


def test_carries_stay_in_place():
    def body(x, y, w):
        return elementwise(x, w), update(y, x)

    program = plan(build([64] * 3, lambda x, y, w: loop([x, y], body, [w], trip_count=9)), {0: 0, 1: 1})
    assert (copies(program.tasks), program.arena_bytes) == (0, 0)


def test_rotated_carries_need_one_temporary():
    program = plan(build([64] * 3, lambda *xs: loop(xs, lambda a, b, c: (b, c, a), trip_count=9)), {0: 0, 1: 1, 2: 2})
    assert (copies(program.tasks), program.arena_bytes) == (4, 256)


def test_a_case_updates_its_operand_in_place():
    program = plan(build([64], lambda x: case([x], update, lambda x: x)), {0: 0})
    assert copies(program.tasks) == 0


def test_an_atomic_loop_writes_no_carry_before_its_last_handler():
    def body(x, y):
        x = elementwise(x)
        return x, elementwise(y, call("may_fail", [x], [array(64)]).result)

    program = plan(build([64] * 2, lambda *xs: loop(xs, body, atomic=True)), {0: 0, 1: 1})
    tasks = program.tasks[0].body
    handler = next(position for position, task in enumerate(tasks) if isinstance(task, Call))
    assert all(task.outputs[0].space == Space.ARENA for task in tasks[: handler + 1])


def test_a_hundred_nested_loops_share_one_carry():
    def nest(depth):
        return elementwise if depth == 0 else lambda x: loop([x], nest(depth - 1), trip_count=1)

    graph = build([64], nest(100))
    emitted = emit(lay_out(graph, {0: 0}))
    check(graph, emitted)
    assert (copies(emitted.program.tasks), emitted.program.arena_bytes) == (0, 0)


def test_the_checker_notices_an_overlap():
    graph = build([64], lambda x: compute(compute(x), compute(x), size=1))
    emitted = emit(lay_out(graph, {}))
    first, second, last = emitted.program.tasks
    second.outputs = first.outputs
    last.inputs = (first.outputs[0], dataclasses.replace(first.outputs[0]))
    with pytest.raises(AssertionError):
        check(graph, emitted)


@pytest.mark.parametrize("batch", range(4))
def test_random_graphs_keep_their_meaning(batch):
    for seed in range(100 * batch, 100 * batch + 100):
        plan(*RandomGraphs(seed).program())
