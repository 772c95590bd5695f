import csv

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jaxlib.mlir import ir

import jax_keel

pytestmark = pytest.mark.usefixtures("keel")
X = np.array([0.0, 1.0, 2.0], np.float32)


@jax.jit
def model(x):
    with jax.named_scope("first"):
        x = jnp.sin(x)
    return lax.scan(lambda y, _: (jnp.tanh(y), None), x, length=3)[0]


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_monitor_sees_each_op_in_order_with_values_that_last():
    events = []
    model(X)
    with jax_keel.monitor(events.append, inputs=True):
        result = model(X)
    model(X)
    events = [event for event in events if event.op in ("sine", "tanh")]
    assert [(x.op, x.iteration) for x in events] == [("sine", ()), ("tanh", (0,)), ("tanh", (1,)), ("tanh", (2,))]
    assert (events[0].scope, events[0].source) == (
        "first",
        f"test_observing.py:{model.__wrapped__.__code__.co_firstlineno + 3}",
    )
    np.testing.assert_allclose(events[0].value, np.sin(X), rtol=1e-6)
    np.testing.assert_array_equal(events[2].inputs[0], events[1].value)
    np.testing.assert_array_equal(events[3].value, result)


def test_a_monitors_callback_may_use_jax_and_its_exception_reaches_the_caller():
    totals = []
    with jax_keel.monitor(lambda event: totals.append(float(jnp.sum(event.value)))):
        jax.jit(lambda x: x * x)(X)
    assert totals == [5.0]
    with jax_keel.monitor(lambda event: 1 / 0), pytest.raises(Exception, match="ZeroDivisionError"):
        model(X)


def test_monitor_and_summaries_work_inside_sink():
    def step(state, batch, _):
        jax_keel.summary("state", state)
        return state + jnp.exp(batch), None

    events = []
    with jax_keel.monitor(events.append), jax_keel.summaries() as recorded:
        list(jax_keel.sink(step, np.float32(0), np.zeros(3, np.float32)))
    assert [event.iteration for event in events if event.op == "exponential"] == [(0,), (1,), (2,)]
    assert recorded["state"] == [0, 1, 2]


def test_dump_writes_statistics_order_and_tensors(tmp_path):
    with jax_keel.dump(tmp_path, tensors=True):
        jax.jit(lambda x: jnp.log(x - 1).astype(jnp.bfloat16))(X)
    _, row, narrow = rows(tmp_path / "statistics.csv")
    columns = "op dtype shape min max nan infinity zero".split()
    assert [row[name] for name in columns] == ["log", "float32", "[3]", "-inf", "0.0", "1", "1", "1"]
    assert [row["op"] for row in rows(tmp_path / "execution_order.csv")] == ["subtract", "log", "convert"]
    np.testing.assert_array_equal(np.load(tmp_path / narrow["file"]), [np.nan, -np.inf, 0])


@pytest.mark.parametrize(("ops", "expected"), [("tanh", ["tanh"] * 3), (["first"], ["sine"])])
def test_dump_filters_by_op_scope_and_run(tmp_path, ops, expected):
    with jax_keel.dump(tmp_path, ops=ops, runs=[1]):
        for _ in range(3):
            model(X)
    assert [(row["run"], row["op"]) for row in rows(tmp_path / "statistics.csv")] == [("1", op) for op in expected]


@pytest.mark.parametrize("name", ["=1+1", "../x", "@a,\n-b"])
def test_scope_names_stay_text_in_a_dump(tmp_path, name):
    with jax_keel.dump(tmp_path / "dump", tensors=True):
        jax.jit(jax.named_scope(name)(lambda x: x * x))(X)
    (row,) = rows(tmp_path / "dump" / "statistics.csv")
    assert row["scope"] == (name if name[0] == "." else f"'{name}")
    assert [path.parent for path in tmp_path.rglob("*.npy")] == [tmp_path / "dump" / "tensors"]


def test_summaries_come_in_order_from_loops_and_gradients_and_cost_nothing_when_off():
    @jax.jit
    @jax.grad
    def function(x):
        def step(y, _):
            jax_keel.summary("y", {"value": y})
            return 2 * y, None

        return lax.scan(step, x, length=3)[0]

    assert "callback" not in function.lower(1.0).as_text()
    with jax_keel.summaries() as recorded:
        assert function(1.0) == 8
    function(5.0)
    assert recorded == {"y": [{"value": 1}, {"value": 2}, {"value": 4}]}


def sine_to_cosine(module):
    for op in list(module.body.operations[0].regions[0].blocks[0]):
        if op.operation.name == "stablehlo.sine":
            new = ir.Operation.create("stablehlo.cosine", [op.result.type], list(op.operands), ip=ir.InsertionPoint(op))
            op.result.replace_all_uses_with(new.result)


def test_an_extra_pass_edits_programs_only_within_its_block():
    function = jax.jit(lambda x: lax.sin(x))
    function(X)
    with jax_keel.extra_pass(sine_to_cosine):
        np.testing.assert_allclose(function(X), np.cos(X), rtol=1e-6)
    np.testing.assert_allclose(function(X), np.sin(X), rtol=1e-6)


def raises(module):
    raise ValueError("no good")


def drops_return(module):
    list(module.body.operations[0].regions[0].blocks[0])[-1].erase()


@pytest.mark.parametrize(
    ("function", "words"), [(raises, "raised ValueError: no good"), (drops_return, "left an invalid")]
)
def test_a_bad_extra_pass_is_named(function, words):
    with jax_keel.extra_pass(function), pytest.raises(jax_keel.KeelError, match=f"{function.__name__} {words}"):
        model(X)


def test_saved_graphs_start_and_end_as_stablehlo(tmp_path):
    with jax_keel.options(save_graphs=tmp_path):
        jax.jit(lambda x: jnp.tanh(x @ x) + model(x[0]))(np.eye(3, dtype=np.float32))
    (folder,) = tmp_path.iterdir()
    files = sorted(folder.glob("*.mlir"))
    with jax.interpreters.mlir.make_ir_context():
        assert all(ir.Module.parse(path.read_text()).operation.verify() for path in files)
    first, last = files[0].read_text(), files[-1].read_text()
    assert "stablehlo.tanh" in first
    assert "stablehlo.tanh" not in last
    assert "stablehlo.custom_call" in last
    assert "stream 0" in (folder / "order.txt").read_text()
    assert (folder / "memory_plan.txt").read_text().startswith("arena: ")
