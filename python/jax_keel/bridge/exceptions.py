"""Lets Keel's own exceptions be caught by their class after they have crossed PJRT.

Only a message crosses, and jaxlib makes a `JaxRuntimeError` of it. Where that message is of an exception that was
announced here, the error is made as a subclass of both classes, so either `except` clause catches it.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from jax.errors import JaxRuntimeError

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


def announce(error: KeelError | FloatingPointError) -> Exception:
    """For an error that is about to be raised into the runtime. Until the first one, JAX's class is left alone."""
    JaxRuntimeError.__new__ = staticmethod(_new)  # type: ignore[assignment]
    _announced.appendleft((str(error), DeviceKeelError if isinstance(error, KeelError) else DeviceFloatingPointError))
    return error


@contextlib.contextmanager
def announcing() -> Iterator[None]:
    try:
        yield
    except KeelError as error:
        announce(error)
        raise


def _new(cls: type[JaxRuntimeError], *arguments: Any, **keywords: Any) -> JaxRuntimeError:
    if cls is JaxRuntimeError and arguments and isinstance(arguments[0], str):
        for message, announced in list(_announced):
            if message and message in arguments[0]:
                return RuntimeError.__new__(announced, message)
    return RuntimeError.__new__(cls, *arguments)
