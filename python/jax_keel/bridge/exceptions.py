"""Lets Keel's own exceptions be caught by their class after they have crossed PJRT.

Only a message crosses, and jaxlib makes a `JaxRuntimeError` of it. Where that message is of one of Keel's exceptions,
the error is made as a subclass of both classes, so either `except` clause catches it.
"""

from __future__ import annotations

import collections
import sys
import traceback
from types import FrameType
from typing import Any

from jax._src import api
from jax.errors import JaxRuntimeError

from jax_keel.bridge import hooks
from jax_keel.errors import KeelError


class _Announced(JaxRuntimeError):
    def __init__(self, *_: Any) -> None:
        """Keeps the message that it was made with."""
        super().__init__(*self.args)


class DeviceKeelError(_Announced, KeelError):
    pass


class DeviceFloatingPointError(_Announced, FloatingPointError):
    pass


# An error crosses at once, so only as many wait here as there are threads that fail at the same moment.
_announced: collections.deque[tuple[str, type[_Announced]]] = collections.deque(maxlen=16)


def keep(error: BaseException) -> str:
    """The message with which an exception crosses. Until one of Keel's own does, JAX's class is left alone."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_ours = bool(frames) and frames[-1].f_globals.get("__name__", "").startswith("jax_keel.")
    if not (is_ours and isinstance(error, KeelError | FloatingPointError)):
        return f"{type(error).__name__}: {error}\n\n{''.join(traceback.format_exception(error)).rstrip()}"
    hooks.wrap("jax.errors:JaxRuntimeError.__new__", _new)
    _announced.appendleft((str(error), DeviceKeelError if isinstance(error, KeelError) else DeviceFloatingPointError))
    return str(error)


def raise_in_caller(error: Exception) -> None:
    """For a host call at the end of a launch: has the jitted function that the launch serves raise `error`.

    Once it has been called before, such a function turns a failed launch into a ValueError. There the launch is left
    to succeed, and the hook that JAX calls after it raises the error.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith((__name__, "jax_keel.debug.probes.")):
        frame = frame.f_back
    if frame is None or frame.f_code.co_qualname == "ExecuteReplicated.__call__":
        raise error

    def hook(*_: Any) -> None:
        api._post_hook_state.set_local(before)
        raise error

    # Each device of the launch comes here.
    if getattr(api._post_hook_state.value, "__code__", None) is not hook.__code__:
        before = api._post_hook_state.swap_local(hook)


def expect_failures(keepalive: list[Any]) -> None:
    """For a lowering whose launches may end early with one of Keel's exceptions.

    It is called as one with effects is, by the path on which a failure keeps its class.
    """
    keepalive.append(_Announced)
    hooks.wrap("jax._src.interpreters.pxla:ExecuteReplicated.__init__", _mark_as_effectful)


def _mark_as_effectful(stock: Any, call: Any, *arguments: Any, **keywords: Any) -> None:
    stock(call, *arguments, **keywords)
    call.has_unordered_effects |= any(x is _Announced for x in call.keepalive or ())


def _new(_: Any, cls: type[JaxRuntimeError], *arguments: Any, **keywords: Any) -> JaxRuntimeError:
    if cls is JaxRuntimeError and arguments and isinstance(arguments[0], str):
        for message, announced in list(_announced):
            if message and message in arguments[0]:
                return RuntimeError.__new__(announced, message)
    return RuntimeError.__new__(cls, *arguments)
