"""Replaces a loaded program's provisional code with optimised code, on a thread that lives while it has work.

So a first call waits for a cheap build or none, and neither later calls nor an eager op's other shapes pay for that.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import warnings

from jax_keel import _native
from jax_keel.codegen.schedule import import_families
from jax_keel.driver import forks
from jax_keel.driver.builds import Builds, Built
from jax_keel.ir.kernel import Code
from jax_keel.machine.target import Target

# Unless a launch needs it urgently it waits this long, so that the caller gets its result first and a run of eager ops
# makes one batch.
_GATHER_SECONDS = 0.02
# It swaps in what it has after about this much text, or 0.1 s, so that the hottest kernels do not wait for the others.
_ROUND_CHARACTERS = 48_000
# For a program that is not loaded yet it takes less at once, so as to be free soon after that happens.
_EARLY_CHARACTERS = 12_000

_lock = threading.Lock()
_waiting: list[tuple[Built, int]] = []
_early: list[tuple[Code, Target]] = []
_thread: threading.Thread | None = None
_has_warned = False


def improve(built: Built, program_key: int) -> None:
    """The program must keep `built` alive."""
    with _lock:
        _waiting.append((built, program_key))
        # The program lists what is left of these, in a better order.
        _early.clear()
        _start()


def anticipate(code: Code, target: Target) -> None:
    """Builds it into the kernel cache while its program is still being compiled, if there is time."""
    with _lock:
        _early.append((code, target))
        _start()


def _start() -> None:
    global _thread
    if _thread is None:
        # A daemon could be inside LLVM while the process exits.
        thread = threading.Thread(target=_work, name="keel-optimise", daemon=False)
        # No thread can start while the interpreter shuts down.
        with contextlib.suppress(RuntimeError):
            thread.start()
            _thread = thread


def wait() -> None:
    if thread := _thread:
        thread.join()


def _work() -> None:
    global _thread
    while True:
        if not _early and not any(built.is_urgent for built, _ in _waiting):
            time.sleep(_GATHER_SECONDS)
        with _lock:
            jobs, _waiting[:] = _waiting[:], []
            early = [] if jobs else _take_early()
        try:
            with forks.held_off():
                if early:
                    Builds(early[0][1]).finish([code for code, _ in early])
                _replace(jobs)
                # The next program then finds them there.
                if jobs and threading.main_thread().is_alive():
                    import_families()
        except Exception as error:
            _warn_once(error)
        with _lock:
            if not _waiting and not _early:
                _thread = None
                return


def _take_early() -> list[tuple[Code, Target]]:
    """The first few, for one target."""
    taken, characters = _early[:0], 0
    while _early and characters < _EARLY_CHARACTERS and (not taken or _early[0][1] == taken[0][1]):
        taken.append(_early.pop(0))
        characters += len(taken[-1][0].definition)
    return taken


def _warn_once(error: Exception) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        # A filter may turn it into an error, which must not end this thread.
        with contextlib.suppress(Warning):
            warnings.warn(
                "Keel could not optimise some kernels. Results stay right, but may take several times as long. "
                f"The cause: {type(error).__name__}: {error}",
                RuntimeWarning,
                stacklevel=1,
            )


def _replace(jobs: list[tuple[Built, int]]) -> None:
    waiting = [code for built, _ in jobs for code in built.provisional]
    # What one program can neglect, another may not.
    weighty = {code.name for built, _ in jobs for code in built.provisional if code.name not in built.negligible}
    negligible = {code.name for code in waiting} - weighty
    for codes in _rounds(waiting):
        better = Builds(jobs[0][0].homes[0].target).finish(codes, negligible=negligible)
        homes = dict(zip(better.names, better.homes, strict=True))
        for built, program_key in jobs:
            built.replaced += [home for name, home in zip(built.names, built.homes, strict=True) if name in homes]
            built.homes = [homes.get(name, home) for name, home in zip(built.names, built.homes, strict=True)]
            _native.replace_kernels(program_key, built.addresses)
            built.provisional = [code for code in built.provisional if code.name not in homes]


def _rounds(codes: list[Code]) -> list[list[Code]]:
    rounds: dict[int, list[Code]] = {}
    characters = 0
    for code in codes:
        rounds.setdefault(characters // _ROUND_CHARACTERS, []).append(code)
        characters += len(code.definition)
    return list(rounds.values())


def _forget_parent() -> None:
    global _lock, _thread
    _lock, _thread = threading.Lock(), None


os.register_at_fork(before=wait, after_in_child=_forget_parent)
