"""Checks on every compilation in a process."""

import itertools

import plan_checker
from jax_keel.driver import session
from jax_keel.ir.verifier import verify
from jax_keel.plan.emit import emit


def verify_compilations():
    """From now on each graph is verified after each stage, and each memory plan is checked."""
    # The verifier knows the vocabulary that `unify` leaves.
    verified = list(itertools.dropwhile(lambda stage: stage != "unify", session.STAGES))
    session.observers.append(lambda stage, graph, _: stage in verified and verify(graph, stage))
    lay_out = session.lay_out

    def checked_lay_out(graph, *arguments, **keywords):
        layout = lay_out(graph, *arguments, **keywords)
        plan_checker.check(graph, emit(layout))
        return layout

    session.lay_out = checked_lay_out
