"""Makes `fork` wait for the compilations of other threads.

A child has no such thread, so it would never get what one holds: LLVM's locks, a module that is half imported, or the
cycle collector.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

_changed = threading.Condition()
_compiling: set[int] = set()
_forking: set[int] = set()


@contextlib.contextmanager
def held_off() -> Iterator[None]:
    """A fork that already waits goes first, so a stream of compilations cannot starve it."""
    thread = threading.get_ident()
    if thread in _compiling:
        yield
        return
    try:
        with _changed:
            _changed.wait_for(lambda: not _forking - {thread})
            _compiling.add(thread)
        yield
    finally:
        _leave(_compiling)


def _leave(threads: set[int]) -> None:
    with _changed:
        threads.discard(threading.get_ident())
        _changed.notify_all()


def _await_compilations() -> None:
    """Of two threads that fork in the middle of compilations, neither waits for the other."""
    with _changed:
        _forking.add(threading.get_ident())
        _changed.notify_all()
        _changed.wait_for(lambda: _compiling <= _forking)


def _forget_other_threads() -> None:
    global _changed
    _changed = threading.Condition()
    _compiling.intersection_update({threading.get_ident()})
    _forking.clear()


os.register_at_fork(
    before=_await_compilations, after_in_parent=lambda: _leave(_forking), after_in_child=_forget_other_threads
)
