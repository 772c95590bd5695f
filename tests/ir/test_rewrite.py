"""An op that a rule rebuilds keeps its effect, also if it has no result by which the sweep could find it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jax_keel
from jax_keel.ir import ops
from jax_keel.ir.dtypes import BOOL, F32
from jax_keel.ir.graph import Graph, Value
from jax_keel.passes.canonical import unify

TABLE = np.arange(256, dtype=np.float32).reshape(64, 4)


@pytest.mark.parametrize("control", ["branch", "loop"])
def test_control_flow_without_results_still_runs_once_a_pack_has_left_it(control):
    seen = []

    def function(table, w):
        def step(i, w):
            def report(_=None):
                jax.debug.callback(lambda y: seen.append(float(y.sum())), table @ w)

            if control == "branch":
                lax.cond(i % 2 == 0, report, lambda: None)
            else:
                lax.while_loop(lambda _: io_callback(is_due, np.True_, i), report, None)
            return w + 1

        return lax.fori_loop(0, 8, step, w)

    def is_due(i):
        return np.bool_(i == 2 * len(seen))

    jax.block_until_ready(jax_keel.jit(function)(TABLE, jnp.ones(4)))
    jax.effects_barrier()
    assert seen == [TABLE.sum() * scale for scale in (1, 3, 5, 7)]


def effect(*operands, **attributes):
    return ops.CustomCall(list(operands), [], has_effect=True, call_target_name="note", **attributes)


def test_a_call_without_results_survives_a_change_of_layout():
    x = Value(F32, (2, 3))
    graph = unify(Graph([x], [effect(x, operand_layouts=((0, 1),), result_layouts=())]))
    assert [type(op) for op in graph.ops] == [ops.Transpose, ops.Reshape, ops.CustomCall]


def test_an_if_without_results_becomes_a_case():
    flag = Value(BOOL, ())
    graph = unify(Graph([flag], [ops.If([flag], [], [Graph(ops=[effect()]), Graph()])]))
    assert [len(branch.ops) for branch in graph.ops[-1].regions] == [0, 1]
