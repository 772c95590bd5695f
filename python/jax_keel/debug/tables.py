"""A report as a headline and tables of text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jax_keel.debug.report import Kernel, Report


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # The columns that hold figures.
    numeric: range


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
    if report.declined:
        found.append(Table("Declined", ("op", "source", "choice", "why"), report.declined, range(0)))
    return found
