"""Kernels to addresses. What no cache holds is built in batches, on other threads while the session goes on."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from jax_keel import _native
from jax_keel.codegen.llvm import native
from jax_keel.driver import libraries
from jax_keel.driver.libraries import CHEAP, OPTIMISED, Library
from jax_keel.ir.kernel import Code, Kernel
from jax_keel.machine.target import Target

# A batch is closed at this many characters of text: about 15 ms of LLVM's time, against 1 ms for each batch.
_BATCH_CHARACTERS = {OPTIMISED: 12_000, CHEAP: 60_000}
_MOST_THREADS = 8
# Cheap code builds about twice as fast and runs up to six times slower. Together, a program's cheap kernels
# may stand for this share of its estimated time, or for this time, which a launch's own cost hides.
_CHEAP_SHARE = 0.004
_CHEAP_SECONDS = 0.2e-6
# A kernel that takes this long is optimised whatever else the program does, so its build can start at once.
_HEAVY_SECONDS = 10e-6
# A program within both starts on cheap code, which costs a launch less than it saves the build, and is replaced within
# about 50 ms.
_PROVISIONAL_SECONDS = 300e-6
_PROVISIONAL_CHARACTERS = 32_000


@dataclass
class Built:
    """The addresses are valid as long as this lives."""

    names: list[str]
    # The library that holds each of them.
    homes: list[Library]
    # The functions whose cheap code only bridges the wait for `optimiser`, and what it has replaced.
    provisional: list[Code] = field(default_factory=list)
    replaced: list[Library] = field(default_factory=list)

    @property
    def addresses(self) -> list[int]:
        return [home.addresses[name] for name, home in zip(self.names, self.homes, strict=True)]

    @property
    def libraries(self) -> list[Library]:
        return libraries.with_callees(self.homes)

    @property
    def code_bytes(self) -> int:
        return sum(len(library.image) for library in self.libraries)


@dataclass
class _Batch:
    level: int
    codes: list[Code] = field(default_factory=list)
    characters: int = 0
    outcome: bytes | Exception | None = None


class Builds:
    """The builds of one program: `start` each kernel as it is scheduled, then `finish`."""

    def __init__(self, target: Target) -> None:
        self.target = target
        # Generic kernels will serve larger shapes too, so none of them is negligible.
        self.is_generic = False
        self._seconds, self._characters = 0.0, 0
        self._heavy: deque[Code] = deque()
        self._levels: dict[str, int] = {}
        self._homes: dict[str, Library] = {}
        self._open = {level: _Batch(level) for level in (OPTIMISED, CHEAP)}
        self._closed: list[_Batch] = []
        self._waiting: deque[_Batch] = deque()
        self._workers: list[threading.Thread] = []

    def start(self, kernel: Kernel) -> None:
        self._seconds += kernel.seconds
        self._characters += sum(len(code.definition) for code in with_callees([kernel.code]))
        if kernel.seconds >= _HEAVY_SECONDS:
            self._heavy.append(kernel.code)
        while self._heavy and not self._may_be_provisional(self._seconds):
            self._request(self._heavy.popleft(), OPTIMISED)

    def _may_be_provisional(self, seconds: float) -> bool:
        # With one core, optimising later would only take the time from the next op.
        return seconds < _PROVISIONAL_SECONDS and self._characters < _PROVISIONAL_CHARACTERS and _cores() > 1

    def finish(self, codes: Sequence[Code], seconds: Mapping[str, float] | None = None) -> Built:
        """`seconds` is the time that a launch spends in each function, by name. Without it all are optimised."""
        is_provisional, cheap = False, set()
        if seconds and (is_provisional := self._may_be_provisional(sum(seconds.values()))):
            cheap = set(seconds)
        elif seconds and not self.is_generic:
            cheap = _negligible_names(codes, seconds)
        for code in sorted(codes, key=lambda code: code.name in cheap):
            self._request(code, CHEAP if code.name in cheap else OPTIMISED)
        for batch in list(self._open.values()):
            if batch.codes:
                self._close(batch)
        self._start_workers(len(self._waiting) - 1)
        self._work()
        for worker in self._workers:
            worker.join()
        # A function comes after those that it calls, and an optimised one never calls a cheap one.
        for batch in sorted(self._closed, key=lambda batch: -batch.level):
            if not isinstance(batch.outcome, bytes):
                raise batch.outcome or AssertionError("a batch was never built")
            is_final = batch.level == OPTIMISED or not is_provisional
            library = libraries.add(batch.outcome, self.target, batch.level, self._homes.__getitem__, store=is_final)
            self._homes.update(dict.fromkeys(library.addresses, library))
        provisional = [code for code in codes if is_provisional and self._homes[code.name].level == CHEAP]
        return Built([code.name for code in codes], [self._homes[code.name] for code in codes], provisional)

    def _request(self, code: Code, level: int) -> None:
        if self._levels.get(code.name, -1) >= level:
            return
        self._levels[code.name] = level
        with contextlib.suppress(LookupError):
            self._homes[code.name] = libraries.find(code.name, self.target, level)
            return
        for callee in code.callees:
            self._request(callee, level)
        batch = self._open[level]
        batch.codes.append(code)
        batch.characters += len(code.definition)
        if batch.characters >= _BATCH_CHARACTERS[level]:
            self._close(batch)
            self._start_workers(len(self._waiting))

    def _close(self, batch: _Batch) -> None:
        self._open[batch.level] = _Batch(batch.level)
        self._closed.append(batch)
        self._waiting.append(batch)

    def _start_workers(self, wanted: int) -> None:
        """A worker ends when nothing waits, so that none is left over at a fork or at exit."""
        if wanted > 0:
            self._workers = [worker for worker in self._workers if worker.is_alive()]
            for _ in range(min(wanted, _cores() - 1 - len(self._workers))):
                worker = threading.Thread(target=self._work, name="keel-build")
                # Where no thread can be had, `finish` does the work.
                with contextlib.suppress(RuntimeError):
                    worker.start()
                    self._workers.append(worker)

    def _work(self) -> None:
        while True:
            try:
                batch = self._waiting.popleft()
            except IndexError:
                return
            try:
                batch.outcome = native.object_code(batch.codes, self.target, batch.level)
            except Exception as error:
                batch.outcome = error


def _cores() -> int:
    return min(_native.thread_count(), _MOST_THREADS)


def _negligible_names(codes: Sequence[Code], seconds: Mapping[str, float]) -> set[str]:
    """The functions with the most text for the least running time, as far as the allowance goes."""
    allowance = max(_CHEAP_SECONDS, _CHEAP_SHARE * sum(x for x in seconds.values() if x < float("inf")))
    cheap = set()
    for code in sorted(codes, key=lambda code: seconds[code.name] / len(code.definition)):
        if seconds[code.name] <= min(allowance, _HEAVY_SECONDS):
            allowance -= seconds[code.name]
            cheap.add(code.name)
    return cheap


def with_callees(codes: Iterable[Code]) -> list[Code]:
    """Each function once, after those that it calls."""
    return list({each.name: each for code in codes for each in (*with_callees(code.callees), code)}.values())


def object_code(codes: Iterable[Code], target: Target) -> bytes:
    """An ELF object with `codes` and all that they call, for any target."""
    return native.object_code(with_callees(codes), target)


def assembly(codes: Iterable[Code], target: Target) -> str:
    return native.assembly(with_callees(codes), target)


def build(kernels: Sequence[Kernel], target: Target) -> Built:
    """Builds optimised code for all of them."""
    return Builds(target).finish([kernel.code for kernel in kernels])
