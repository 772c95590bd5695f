"""Checks on every compilation in a process."""

from jax_keel.driver import session
from jax_keel.ir.verifier import verify
from jax_keel.plan.emit import emit
from support import plan_checker


def verify_compilations():
    """From now on each graph is verified after each stage, and each memory plan is checked."""
    session.observers.append(lambda stage, graph, _: verify(graph, stage.gives, stage.name))
    lay_out = session.lay_out

    def checked_lay_out(graph, *arguments, **keywords):
        layout = lay_out(graph, *arguments, **keywords)
        plan_checker.check(graph, emit(layout))
        return layout

    session.lay_out = checked_lay_out
