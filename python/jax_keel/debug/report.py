"""What `explain` returns, and its form as text."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Stage(NamedTuple):
    name: str
    ops_before: int
    ops_after: int
    seconds: float


@dataclass
class Kernel:
    """One task of the program: a generated kernel, a handler's call or a copy. Its figures are for one call."""

    site: int
    name: str
    family: str
    ops: tuple[str, ...]
    sources: tuple[str, ...]
    scopes: tuple[str, ...]
    results: tuple[str, ...]
    stream: int
    # The sites of the kernels on other streams that it waits for.
    waits: tuple[int, ...]
    # The trip count of each loop round it; None where that is not known.
    loops: tuple[int | None, ...]
    flops: int
    bytes: int
    precision: tuple[str, ...]
    estimated_seconds: float
    # After `profile`: when it first ran, the time of all its calls, and their number.
    start: float | None = None
    seconds: float | None = None
    calls: int | None = None


class Fallback(NamedTuple):
    op: str
    source: str
    reason: str
    segment: int


class Allocation(NamedTuple):
    """A temporary. Its times are positions in the program, and both are included."""

    # The result whose buffer it borrows until that is written, or None if it is in the arena.
    result: int | None
    offset: int
    size: int
    first: int
    last: int
    maker: str


class Timing(NamedTuple):
    site: int
    stream: int
    start: float
    seconds: float
    calls: int


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # The columns that hold figures.
    numeric: range


@dataclass(repr=False)
class Report:
    """Prints as text, and shows as a page in a notebook."""

    name: str
    stages: list[Stage]
    kernels: list[Kernel]
    fallbacks: list[Fallback]
    allocations: list[Allocation]
    # The arena and the workers' scratch; the arena alone; and the most bytes in use at once, which bounds it below.
    scratch_bytes: int
    arena_bytes: int
    live_bytes: int
    recomputed_bytes: int
    swapped_bytes: int
    flops: int
    _run: Callable[[], list[Timing]] = field(compare=False)

    def profile(self) -> Report:
        """Runs the function on the arguments that `explain` got, and adds each kernel's time. Returns this report."""
        timings = {timing.site: timing[2:] for timing in self._run()}
        for kernel in self.kernels:
            kernel.start, kernel.seconds, kernel.calls = timings.get(kernel.site, (None, 0.0, 0))
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page that needs no other file and no network."""
        from jax_keel.debug.page import page

        Path(path).write_text(page(self), encoding="utf-8", errors="replace")

    def _repr_html_(self) -> str:
        from jax_keel.debug.page import fragment

        return fragment(self)

    def __repr__(self) -> str:
        lines = [f"{self.name}: {headline(self)}"]
        for title, header, rows, numeric in tables(self):
            cells = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in (header, *rows)]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            lines += ["", title]
            for row in cells:
                padded = (x.rjust(widths[n]) if n in numeric else x.ljust(widths[n]) for n, x in enumerate(row))
                lines.append(("  " + "  ".join(padded)).rstrip())
        return "\n".join(lines)


def is_profiled(report: Report) -> bool:
    return any(kernel.calls is not None for kernel in report.kernels)


def size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.1f} {unit}"


def _amount(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.4g}{('', 'k', 'M', 'G', 'T', 'P')[power]}"


def headline(report: Report) -> str:
    facts = [
        f"{report.stages[0].ops_after} ops became {len(report.kernels)} kernel{'s' * (len(report.kernels) != 1)}",
        f"{_amount(report.flops)} FLOPs",
        f"{size(report.scratch_bytes)} of scratch",
        f"compiled in {duration(sum(stage.seconds for stage in report.stages))}",
    ]
    if is_profiled(report):
        facts.append(f"{duration(sum(kernel.seconds or 0 for kernel in report.kernels))} in kernels")
    return ", ".join(facts)


def _kernel_row(kernel: Kernel, profiled: bool) -> list[str]:
    counts = Counter(kernel.ops).most_common()
    ops = [name if count == 1 else f"{count} {name}" for name, count in counts[:4]] + ["..."] * (len(counts) > 4)
    results = ", ".join(kernel.results[:2]) + (f" and {len(kernel.results) - 2} more" if kernel.results[2:] else "")
    trips = " x ".join("?" if count is None else str(count) for count in kernel.loops)
    timed = [duration(kernel.seconds or 0), str(kernel.calls)] if profiled else []
    figures = [str(kernel.stream), trips, _amount(kernel.flops), size(kernel.bytes), *timed]
    texts = (kernel.sources, kernel.scopes, ops, kernel.precision)
    return [f"{kernel.site} {kernel.name}", *figures, results, *map(", ".join, texts)]


def tables(report: Report) -> list[Table]:
    profiled = is_profiled(report)
    figures = ["stream", "trips", "FLOPs", "bytes", *(["time", "calls"] if profiled else [])]
    header = ["kernel", *figures, "results", "source", "scope", "ops", "precision"]
    memory = {
        "scratch": report.scratch_bytes,
        "of which the arena": report.arena_bytes,
        "lower bound (live bytes)": report.live_bytes,
        "recomputed": report.recomputed_bytes,
        "swapped": report.swapped_bytes,
    }
    stages = [(x.name, str(x.ops_before), str(x.ops_after), duration(x.seconds)) for x in report.stages]
    found = [
        Table("Stages", ("stage", "ops before", "ops after", "time"), stages, range(1, 4)),
        Table("Memory", ("what", "bytes"), [(name, size(count)) for name, count in memory.items()], range(1, 2)),
        Table("Kernels", header, [_kernel_row(x, profiled) for x in report.kernels], range(1, 1 + len(figures))),
    ]
    if report.fallbacks:
        rows = [(str(x.segment), x.op, x.source, x.reason) for x in report.fallbacks]
        found.append(Table("Fallback to stock XLA:CPU", ("segment", "op", "source", "why"), rows, range(1)))
    return found
