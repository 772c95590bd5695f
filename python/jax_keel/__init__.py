"""A JAX backend for CPUs. Only the names in `__all__` are public.

JAX imports this package in every process, used or not, so each name's module is loaded on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from jax_keel.errors import FallbackWarning, KeelError

if TYPE_CHECKING:
    from jax_keel.api.jit import jit
    from jax_keel.api.sink.loop import Sink, sink
    from jax_keel.api.sink.program import Control
    from jax_keel.bridge.context import options
    from jax_keel.debug.dump import dump
    from jax_keel.debug.explain import explain
    from jax_keel.debug.extra_pass import extra_pass
    from jax_keel.debug.monitor import monitor
    from jax_keel.debug.probes.observe import Event
    from jax_keel.debug.report import Report
    from jax_keel.debug.summaries import summaries, summary
    from jax_keel.plan.planner import plan_memory

_HOMES = {
    "Event": "debug.probes.observe",
    "Report": "debug.report",
    "explain": "debug.explain",
    "dump": "debug.dump",
    "extra_pass": "debug.extra_pass",
    "monitor": "debug.monitor",
    "summaries": "debug.summaries",
    "summary": "debug.summaries",
    "Control": "api.sink.program",
    "Sink": "api.sink.loop",
    "sink": "api.sink.loop",
    "jit": "api.jit",
    "options": "bridge.context",
    "plan_memory": "plan.planner",
}

__all__ = [
    "Event",
    "Report",
    "explain",
    "dump",
    "extra_pass",
    "monitor",
    "summaries",
    "summary",
    "Control",
    "FallbackWarning",
    "KeelError",
    "Sink",
    "enable",
    "jit",
    "options",
    "plan_memory",
    "sink",
]


def enable(*, as_cpu: bool = False) -> None:
    """Makes Keel the default device, also after JAX has been used. Arrays that exist stay where they are.

    With `as_cpu`, Keel becomes JAX's `cpu` platform instead, so that libraries take the branches that they take on the
    stock CPU. That must come before the first array is made.
    """
    from jax_keel.api import device

    device.enable(as_cpu)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jax_keel' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"jax_keel.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
