"""A user's own pass over the StableHLO."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from jaxlib.mlir import ir

from jax_keel.bridge import context


def extra_pass(function: Callable[[ir.Module], object]) -> contextlib.AbstractContextManager[None]:
    """Within it, `function(module)` edits in place each module that this thread lowers for Keel.

    Nested passes run outermost first. Compiled programs are reused for as long as the function is the same object.
    """
    if not callable(function):
        raise TypeError(f"extra_pass takes a function of one module, but got {function!r}.")
    return _adding(_Pass(function))


class _Pass:
    """Equal if the functions are, or are one object that cannot be hashed."""

    def __init__(self, function: Callable[[ir.Module], object]) -> None:
        self.function = function
        self.__qualname__ = getattr(function, "__qualname__", None) or repr(function)

    def __call__(self, module: ir.Module) -> None:
        returned = self.function(module)
        if isinstance(returned, ir.Module) and returned is not module:
            raise TypeError("it returned another module, but must edit the one that it is given")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Pass) and self.function == other.function

    def __hash__(self) -> int:
        return hash(self.__qualname__)


@contextlib.contextmanager
def _adding(function: _Pass) -> Iterator[None]:
    with context.changed(extra_passes=(*context.current().extra_passes, function)):
        yield
