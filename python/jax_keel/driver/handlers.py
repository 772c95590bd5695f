"""Binds the names in a program's table of handlers: native ones, FFI targets, callbacks, probes and fallbacks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_keel import _native
from jax_keel.bridge import context, ffi_targets
from jax_keel.bridge.request import Request
from jax_keel.errors import KeelError
from jax_keel.ir.ops import Handler
from jax_keel.passes.canonical.partition import report_fallback
from jax_keel.plan.executable import Users

# The one handler of Keel's own whose state outlasts a launch.
_DRAW = "keel_draw"
# Its arrays are views of the launch's memory, and valid only during the call.
HostCall = Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], None]


def is_known(target: str) -> bool:
    return target.startswith("keel_") or _find(target) is not None


def is_available(handler: Handler) -> bool:
    """Whether a stored program can use it. Which ops fall back depends on the FFI targets that a process has."""
    return handler.kind == "callback" or (handler.kind == "ffi" and is_known(handler.name))


def resolve(wanted: Handler, request: Request) -> Any:
    """What `plan.executable.load` takes for a handler."""
    kind, name, number, text = wanted
    if kind == "callback":
        return Users(_callback(number, request))
    if kind == "probe":
        return request.probes[number]
    if kind == "fallback":
        return Users(_fallback(name, text, request=request))
    if (handler := _find(name)) is None:
        raise KeelError(f'The program calls the FFI target {name!r}. Register it for "cpu" or "keel" before loading.')
    ffi_targets.prepare(name)
    if name.startswith("lapack_") and ffi_targets.is_jaxlibs(name):
        return _native.split_over_batch(handler)
    return handler if name != _DRAW and (_own(name) or ffi_targets.is_jaxlibs(name)) else Users(handler)


def _find(name: str) -> Any:
    return _own(name) or ffi_targets.find(name)


def _own(name: str) -> Any:
    with contextlib.suppress(LookupError, RuntimeError, ValueError):
        return _native.handler(name) if name.startswith("keel_") else None


def _callback(index: int, request: Request) -> HostCall:
    if index >= len(request.callbacks):
        raise KeelError(
            "The program calls a Python callback that this process does not have. "
            "A program with callbacks runs only in the process that lowered it; lower the function again."
        )
    function = request.callbacks[index]

    def call(inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        # Copies, because a callback may keep what it is given.
        arguments = [np.array(x) for x in inputs]
        # It may run on the caller's thread, but gets arrays of one device, which are on no mesh of the caller's.
        with contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else context.without_mesh():
            values = function(*arguments)
        for output, value in zip(outputs, values, strict=True):
            output[...] = value

    return call


def _fallback(kinds: str, text: str, *, request: Request) -> HostCall:
    from jax_keel.bridge.stock import compile_on_stock

    for kind in kinds.split():
        report_fallback(kind, request.options)
    try:
        run = compile_on_stock(text, request.callbacks)
    except RuntimeError as error:
        raise KeelError(f"Neither Keel nor stock XLA:CPU can run {kinds}. Stock says: {error}") from None

    def call(inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        for output, value in zip([x for x in outputs if x.size], [x for x in run(inputs) if x.size], strict=True):
            output[...] = value

    return call
