"""The list of stages, and the levels that they need and give."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_keel
from jax_keel import KeelError
from jax_keel.bridge import tracing
from jax_keel.driver import session
from jax_keel.ir import ops
from jax_keel.ir.stablehlo.reader import read
from jax_keel.ir.verifier import GLOBAL, ORDERED

X = np.ones((64, 64), np.float32)


def breaks(stages):
    """The stages that do not get the level that they need."""
    return [after.name for before, after in itertools.pairwise(stages) if before.gives != after.needs]


def moved(name, after):
    rest = [stage for stage in session.STAGES if stage.name != name]
    at = [stage.name for stage in rest].index(after) + 1
    return [*rest[:at], *(stage for stage in session.STAGES if stage.name == name), *rest[at:]]


def test_each_stage_gets_the_level_that_it_needs():
    assert (session.STAGES[0].needs, session.STAGES[-1].gives) == (GLOBAL, ORDERED)
    assert not breaks(session.STAGES)
    assert all(stage.needs <= stage.gives for stage in session.STAGES)


@pytest.mark.parametrize(
    ("name", "after"), [("loop_dots", "select"), ("slabs", "scan_outputs"), ("sunk_loops", "unify"), ("spmd", "read")]
)
def test_a_stage_in_the_wrong_place_breaks_the_chain(name, after):
    assert name in breaks(moved(name, after))


def test_a_stage_that_does_not_give_its_level_is_refused(monkeypatch):
    monkeypatch.setattr(session, "STAGES", moved("narrow", "select"))
    with pytest.raises(KeelError, match="After narrow, .* is a Contraction, which cannot be at level NATIVE"):
        jax_keel.explain(jnp.matmul, X, X)


def test_functions_survive_reading_and_are_read_once():
    block = jax.jit(lambda x: jnp.tanh(x @ x))
    calls = read(tracing.lower(lambda x: block(block(block(x))), X)[0]).graph.ops
    assert [type(op) for op in calls] == [ops.Call] * 3 and len({op.callee for op in calls}) == 1


def test_explain_says_why_a_choice_was_declined():
    report = jax_keel.explain(jnp.matmul, np.ones((2, 4000), np.float32), np.ones((4000, 1), np.float32))
    ((op, source, choice, reason),) = report.declined
    assert (op, choice) == ("dot_general", "tiles") and reason in repr(report)
    assert not jax_keel.explain(jnp.matmul, X, X).declined


def test_explain_says_why_a_loop_is_not_batched():
    report = jax_keel.explain(lambda x: jax.lax.fori_loop(0, 9, lambda i, x: x / x.sum(), x), np.ones(999, np.float32))
    assert {x.choice for x in report.declined} == {"lanes along a batch", "one kernel for the loop"}
