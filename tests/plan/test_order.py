import functools

from jax_keel.ir.graph import Graph
from jax_keel.plan.order import order
from jax_keel.plan.program import Copy
from support.fused_graphs import array, build, call, compute, elementwise, loop, plan, update

LARGE = 1 << 16


def names(graph):
    return [op.kernel.code.name if op.name == "fusion" else op.call_target_name for op in graph.ops]


def test_a_long_sum_accumulates_as_its_terms_appear():
    graph = build([1], lambda x: functools.reduce(elementwise, [compute(x, size=LARGE) for _ in range(20)]))
    graph.ops.sort(key=lambda op: len(op.operands))
    assert plan(graph).arena_bytes <= 4 * LARGE


def test_a_producer_waits_for_its_consumer():
    def function(x):
        return compute(compute(x, size=LARGE, name="early"), compute(compute(x, name="a"), name="b"), size=1, name="c")

    assert names(order(build([64], function))) == ["a", "b", "early", "c"]


def test_reads_come_before_the_update():
    program = plan(build([64], lambda x: (update(x), compute(x))), {0: 0})
    assert not any(isinstance(task, Copy) for task in program.tasks)


def test_an_old_carry_is_read_before_the_new_one_is_made():
    graph = build([64, 64], lambda *xs: loop(xs, lambda x, y: (elementwise(x), elementwise(y, x)), trip_count=3))
    assert not any(isinstance(task, Copy) for task in plan(graph, {0: 0, 1: 1}).tasks[0].body)


def test_effects_keep_their_order():
    x = build([64], lambda x: x).parameters[0]
    large = compute(x, size=LARGE, name="large")
    first = call("first", [x], [array(LARGE)], has_effect=True)
    second = call("second", [large], [], has_effect=True)
    ordered = names(order(Graph([x], [large.producer, first, second], [])))
    assert ordered.index("first") < ordered.index("second")
