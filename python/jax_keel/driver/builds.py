"""Kernels to addresses. What no cache holds is built in batches, on other threads while the session goes on.

Most of a program's code takes little of its time. A first launch waits for optimised code only where that time is
spent. The rest is interpreted, or starts on cheap code if the interpreter refuses it. `optimiser` replaces both, but
for cheap code that is negligible.
"""

from __future__ import annotations

import contextlib
import math
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from jax_keel import _native
from jax_keel.codegen.llvm import native
from jax_keel.driver import libraries
from jax_keel.driver.interpretation import INTERPRETED, Interpretation
from jax_keel.driver.libraries import CHEAP, OPTIMISED, Library
from jax_keel.ir.kernel import Code, Kernel
from jax_keel.machine.costs import UNKNOWN_TRIPS
from jax_keel.machine.target import Target

# A batch has at most about this many characters of text: some 40 ms of LLVM's time, against 1 ms for each batch.
# A thread is started for a part of one.
_BATCH_CHARACTERS = {OPTIMISED: 24_000, CHEAP: 64_000}
_LEAST_PART = 1 / 16
_MOST_THREADS = 8
# A worker needs the GIL four times a batch. By default it would wait 5 ms each time, beside the passes.
_SWITCH_SECONDS = 0.0003
# Cheap code builds in a third of the time and runs up to four times slower. Together, the kernels that stay cheap may
# stand for this share of a program's estimated time, or for this time, which a launch's own cost hides.
_CHEAP_SHARE = 0.004
_CHEAP_SECONDS = 0.2e-6
_MOST_CHEAP_SECONDS = 10e-6
# A kernel is optimised from the start if a launch spends this long in it for each character. The interpreter would
# lose in one launch what it had saved. A function costs LLVM as much as these many characters besides.
_HOT_SECONDS = 300e-9
_FUNCTION_CHARACTERS = 2000
# A loop of unknown length counts as this many trips. A guess that is too high would cost dearly.
_LOOP_HEAT = 2
# With fewer kernels still to be written, as in an eager op, a launch would stand idle for most of a build.
_FEW_KERNELS = 4
# A program interprets no more text than `optimiser` can replace in about half a second.
_MOST_INTERPRETED_CHARACTERS = 500_000
# How much more a launch gains from optimised code where it replaces the interpreter than where it replaces cheap code.
_INTERPRETED_URGENCY = 4
# The part of a kernel's time that is taken to be spent in the procedures that it calls, such as a product's tiles.
_PROCEDURES_SHARE = 0.8


@dataclass
class Built:
    """The addresses are valid as long as this lives."""

    names: list[str]
    # The library that holds each of them.
    homes: list[Library]
    # The functions whose code only bridges the wait for `optimiser`, the most urgent first.
    provisional: list[Code] = field(default_factory=list)
    # Those for which cheap code will do.
    negligible: Collection[str] = ()
    # A launch may still be inside these.
    replaced: list[Library] = field(default_factory=list)
    # The first launch is likely to spend long in provisional code.
    is_urgent: bool = False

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
    codes: list[Code]
    outcome: bytes | Exception | None = None


class Builds:
    """The builds of one program: `start` each kernel as it is scheduled, then `finish`."""

    def __init__(self, target: Target, anticipate: Callable[[Code, Target], None] = lambda *_: None) -> None:
        """`anticipate` is told of functions that are likely to be hot, but that a launch will not wait for."""
        self.target, self._anticipate = target, anticipate
        # With one core, optimising later would only take the time from the program.
        self._may_defer = _cores() > 1
        # The least time that a launch spends in each function.
        self._seconds: dict[str, float] = {}
        # The time that it is likely to spend there.
        self._likely_seconds: defaultdict[str, float] = defaultdict(float)
        # These will serve larger shapes too, so none of them is negligible.
        self._generic: set[str] = set()
        self._levels: dict[str, int] = {}
        self._homes: dict[str, Library] = {}
        self._interpretations: dict[str, Interpretation] = {}
        self._interpreted_characters = 0
        self._anticipated: list[Code] = []
        self._workers: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._waiting: dict[int, deque[Code]] = {OPTIMISED: deque(), CHEAP: deque()}
        self._batches: list[_Batch] = []
        # The batches' worth of text that waits, and the most that a thread takes of it.
        self._backlog, self._portion = 0.0, 1.0

    def start(self, kernel: Kernel, runs: float = 1, likely_runs: float = 0, to_come: int = 0) -> None:
        """A launch runs it at least `runs` times. `to_come` more kernels will be written meanwhile."""
        code = kernel.code
        if kernel.extents:
            self._generic.add(code.name)
        procedures = [callee for callee in code.callees if callee.is_procedure]
        shares = [(callee, _PROCEDURES_SHARE / len(procedures)) for callee in procedures]
        weight = _weight(kernel, runs, likely_runs, to_come)
        for function, share in [*shares, (code, 1 - _PROCEDURES_SHARE if procedures else 1)]:
            self._seconds[function.name] = self._seconds.get(function.name, 0.0) + kernel.seconds * runs * share
            self._likely_seconds[function.name] += kernel.seconds * max(runs, likely_runs) * share
            if self._may_defer:
                is_hot = weight > 0 and self._heat(function) * weight >= _HOT_SECONDS
                self._request(function, OPTIMISED if is_hot else INTERPRETED)
        is_interpreted = code.name in self._interpretations and self._levels[code.name] == INTERPRETED
        if is_interpreted and to_come >= _FEW_KERNELS and self._is_likely_hot(code):
            self._anticipate(code, self.target)
            self._anticipated.append(code)
        self._portion = 1 if to_come else self._even_portion()
        self._start_workers(int(self._backlog / _LEAST_PART))

    def _even_portion(self) -> float:
        """Where a first call waits, small portions let all threads end together. Each costs every later load a link."""
        return min(max(self._backlog / (2 * _cores()), _LEAST_PART), 1)

    def _heat(self, code: Code) -> float:
        return self._seconds.get(code.name, math.inf) / _characters(code)

    def _is_likely_hot(self, code: Code) -> bool:
        return self._likely_seconds[code.name] >= _HOT_SECONDS * _characters(code)

    def finish(
        self, codes: Sequence[Code], seconds: Mapping[str, float] | None = None, negligible: Collection[str] = ()
    ) -> Built:
        """`seconds` is the most time that a launch spends in each function, by name.

        Without it nothing is provisional, and all but the `negligible` functions are optimised.
        """
        negligible = _negligible_names(codes, seconds) - self._generic if seconds else negligible
        for code in sorted(codes, key=lambda code: code.name in negligible):
            if not (seconds and code.name in self._levels):
                self._request(code, CHEAP if code.name in negligible else OPTIMISED)
        self._portion = self._even_portion() if seconds else 1
        self._start_workers(int(self._backlog / self._portion) - 1)
        self._work()
        for worker in self._workers:
            worker.join()
        for code in self._anticipated:
            self._is_found(code, OPTIMISED)
        self._link({code.name for code in with_callees([code for code in codes if code.name in negligible])})
        homes = {code.name: self._homes[code.name] for code in codes}
        final = {code.name: CHEAP if code.name in negligible else OPTIMISED for code in codes}
        provisional = [x for x in codes if homes[x.name].level < final[x.name]]

        def urgency(code: Code) -> float:
            trips = UNKNOWN_TRIPS if seconds and seconds[code.name] == math.inf else 1
            return self._heat(code) * trips * (_INTERPRETED_URGENCY if homes[code.name].level == INTERPRETED else 1)

        provisional.sort(key=urgency, reverse=True)
        names = [code.name for code in codes]
        is_urgent = any(map(self._is_likely_hot, with_callees(provisional)))
        return Built(names, [homes[name] for name in names], provisional, negligible, is_urgent=is_urgent)

    def _link(self, lasting: set[str]) -> None:
        """`lasting` are the functions whose cheap code a later process may want."""
        # A function comes after those that it calls, and an optimised one never calls a cheap one.
        for batch in sorted(self._batches, key=lambda batch: -batch.level):
            if not isinstance(batch.outcome, bytes):
                raise batch.outcome or AssertionError("a batch was never built")
            is_final = batch.level == OPTIMISED or any(code.name in lasting for code in batch.codes)
            library = libraries.add(batch.outcome, self.target, batch.level, self._homes.__getitem__, store=is_final)
            for name in library.addresses:
                if name not in self._homes or self._homes[name].level < library.level:
                    self._homes[name] = library
        self._homes = self._interpretations | self._homes
        for interpretation in self._interpretations.values():
            interpretation.link(self._homes.__getitem__)

    def _request(self, code: Code, level: int) -> None:
        if self._levels.get(code.name, -math.inf) >= level:
            return
        self._levels[code.name] = level
        if self._is_found(code, level):
            return
        if level == INTERPRETED:
            return self._interpret(code)
        for callee in code.callees:
            self._request(callee, level)
        with self._lock:
            self._waiting[level].append(code)
            self._backlog += len(code.definition) / _BATCH_CHARACTERS[level]

    def _interpret(self, code: Code) -> None:
        if self._interpreted_characters + len(code.definition) <= _MOST_INTERPRETED_CHARACTERS:
            with contextlib.suppress(LookupError):
                self._interpretations[code.name] = Interpretation(code, self.target)
        if code.name not in self._interpretations:
            return self._request(code, CHEAP)
        self._interpreted_characters += len(code.definition)
        for callee in with_callees(code.callees):
            if callee.is_procedure:
                self._request(callee, INTERPRETED)

    def _is_found(self, code: Code, level: int) -> bool:
        try:
            self._homes[code.name] = libraries.find(code.name, self.target, level)
        except LookupError:
            return False
        return True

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

    def _take_batch(self) -> _Batch | None:
        with self._lock:
            for level, waiting in self._waiting.items():
                batch, size = _Batch(level, []), 0.0
                while waiting and size < self._portion:
                    batch.codes.append(waiting.popleft())
                    size += len(batch.codes[-1].definition) / _BATCH_CHARACTERS[level]
                if batch.codes:
                    self._backlog -= size
                    self._batches.append(batch)
                    return batch
        return None

    def _work(self) -> None:
        while batch := self._take_batch():
            try:
                batch.outcome = native.object_code(batch.codes, self.target, batch.level)
            except Exception as error:
                batch.outcome = error


@contextlib.contextmanager
def prompt_switches() -> Iterator[None]:
    """For the time in which workers run beside Python. Of threads that overlap, the first decides when it ends."""
    before = sys.getswitchinterval()
    if is_first := before > 2 * _SWITCH_SECONDS:
        sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        if is_first:
            # Python rounds down to whole microseconds.
            sys.setswitchinterval(before + 1e-7)


def _weight(kernel: Kernel, runs: float, likely_runs: float, to_come: int) -> float:
    """How much of the time that a launch surely spends in a kernel counts towards waiting for its optimised code."""
    # A loop within a loop is mostly a short search, and better code takes over between two of them.
    if kernel.seconds == math.inf and likely_runs >= UNKNOWN_TRIPS:
        return 0
    # It also takes over between two grains, so the launch can begin instead of standing idle.
    if max(runs, likely_runs) <= 1 and to_come < _FEW_KERNELS:
        return kernel.grain / max(kernel.chunks, 1)
    return _LOOP_HEAT if likely_runs > runs else 1


def _characters(code: Code) -> int:
    return len(code.definition) + _FUNCTION_CHARACTERS


def _cores() -> int:
    return min(_native.thread_count(), _MOST_THREADS)


def _negligible_names(codes: Sequence[Code], seconds: Mapping[str, float]) -> set[str]:
    """The functions with the most text for the least running time, as far as the allowance goes."""
    allowance = max(_CHEAP_SECONDS, _CHEAP_SHARE * sum(x for x in seconds.values() if x < math.inf))
    cheap = set()
    for code in sorted(codes, key=lambda code: seconds[code.name] / len(code.definition)):
        if seconds[code.name] <= min(allowance, _MOST_CHEAP_SECONDS):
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
