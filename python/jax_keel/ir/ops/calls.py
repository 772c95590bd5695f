"""Calls of handlers through the XLA FFI: native functions, Python callbacks and stock XLA:CPU."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from jax_keel.ir.axes import Axes
from jax_keel.ir.graph import Op, Source


class Handler(NamedTuple):
    """What a program imports, and a process binds when it loads the program."""

    kind: Literal["ffi", "callback", "probe", "fallback"]
    # An FFI target; or the kinds of the ops of a fallback segment.
    name: str = ""
    # Of a callback or a probe, in the request.
    number: int = 0
    # A fallback segment's StableHLO module.
    text: str = ""


class HandlerCall(Op):
    # The handler's attributes: see plan/program.py. A string for a handler that is not of the typed FFI.
    backend_config: Any = {}
    # (result, operand) pairs that must share memory.
    updates: tuple[tuple[int, int], ...] = ()
    # Those that may.
    reuses: tuple[tuple[int, int], ...] = ()
    # On one core, where Keel knows the handler.
    seconds: float | None = None
    can_fail: bool = True
    # It runs on the communication stream, and whoever reads its results waits for it.
    background: bool = False

    @property
    def handler(self) -> Handler:
        raise NotImplementedError


class CustomCall(HandlerCall, name="custom_call"):
    call_target_name: str
    # Only of a handler that is not of the typed FFI.
    api_version: int | None = None
    called_computations: tuple[str, ...] = ()
    # Axes from minor to major. After `unify`, buffers are row-major.
    operand_layouts: tuple[Axes, ...] | None = None
    result_layouts: tuple[Axes, ...] | None = None

    @property
    def handler(self) -> Handler:
        return Handler("ffi", self.call_target_name)

    @property
    def label(self) -> str:
        return self.call_target_name


class PythonCall(HandlerCall):
    """It holds the interpreter's lock, so it stays off the other streams."""

    is_stablehlo = False


class Callback(PythonCall, name="callback"):
    number: int

    @property
    def handler(self) -> Handler:
        return Handler("callback", number=self.number)


class Probe(PythonCall, name="probe"):
    """A debug mode's own callback."""

    number: int

    @property
    def handler(self) -> Handler:
        return Handler("probe", number=self.number)


class Fallback(PythonCall, name="fallback"):
    """Ops that stock XLA:CPU runs."""

    text: str
    # For each op: what it is, where it was written, and why Keel cannot run it.
    reasons: tuple[tuple[str, Source | None, str], ...]

    @property
    def handler(self) -> Handler:
        return Handler("fallback", " ".join(dict.fromkeys(kind for kind, _, _ in self.reasons)), text=self.text)


def is_call_of(op: Op, target: str) -> bool:
    return isinstance(op, CustomCall) and op.call_target_name == target
