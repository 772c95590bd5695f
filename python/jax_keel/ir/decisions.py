"""Why a pass did not do what it might have. `explain` shows these."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from jax_keel.ir.graph import Op


@dataclass(frozen=True)
class Declined:
    """A choice that was considered and not taken. A rule may return one in place of None."""

    choice: str
    reason: str

    def note(self, op: Op) -> None:
        if (log := _log.get()) is not None:
            log.append((op, self))


_log: ContextVar[list[tuple[Op, Declined]] | None] = ContextVar("declined", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[tuple[Op, Declined]]]:
    """What is declined within it, in this thread."""
    log: list[tuple[Op, Declined]] = []
    token = _log.set(log)
    try:
        yield log
    finally:
        _log.reset(token)
