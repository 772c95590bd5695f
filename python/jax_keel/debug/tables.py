"""A report as a headline and tables of text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jax_keel.debug.report import Kernel, Report

# A profile lists this many functions, and so many kernels of each.
_FUNCTIONS, _KERNELS_EACH = 12, 3
# What the other columns leave of a line.
_LABEL_WIDTH, _FRAME_WIDTH = 70, 110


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


def _counted(names: Sequence[str]) -> str:
    counts = Counter(names).most_common()
    return ", ".join(
        [name if count == 1 else f"{count} {name}" for name, count in counts[:4]] + ["..."] * (len(counts) > 4)
    )


def _some(texts: Sequence[str], most: int) -> str:
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if texts[most:] else "")


def _clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width // 2 - 2]}...{text[width // 2 + 1 - width :]}"


def _kernel_row(kernel: Kernel, profiled: bool) -> list[str]:
    trips = " x ".join("?" if count is None else str(count) for count in kernel.loops)
    timed = [duration(kernel.seconds or 0), str(kernel.calls)] if profiled else []
    figures = [str(kernel.stream), trips, _amount(kernel.flops), size(kernel.bytes), *timed]
    places = _some(kernel.sources, 4), _some(kernel.libraries, 2), _some(kernel.scopes, 2)
    what = _some(kernel.called, 6), _counted(kernel.ops), ", ".join(kernel.precision)
    return [f"{kernel.site} {kernel.name}", *figures, _some(kernel.results, 2), *places, *what]


def _seconds(kernels: Sequence[Kernel]) -> float:
    return sum([kernel.seconds or 0.0 for kernel in kernels])


def _time_row(label: str, kernels: Sequence[Kernel], total: float) -> list[str]:
    """Of several kernels, the limit is that which most of their time is spent under."""
    seconds, limit = _seconds(kernels), ""
    if rated := [kernel for kernel in kernels if kernel.bound]:
        bound = max(("FLOPs", "bytes"), key=lambda bound: _seconds([x for x in rated if x.bound == bound]))
        limit = f"{sum([(x.utilisation or 0) * (x.seconds or 0) for x in rated]) / seconds:.0%} of {bound}"
    calls, flops = sum([x.calls or 0 for x in kernels]), sum([x.flops * (x.calls or 0) for x in kernels])
    return [
        _clipped(label, _LABEL_WIDTH),
        duration(seconds),
        f"{seconds / total:.1%}",
        _amount(calls),
        _amount(flops),
        limit,
    ]


def _time_table(kernels: Sequence[Kernel]) -> Table:
    """The kernels are sorted by their time."""
    by_function: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        if kernel.calls:
            by_function.setdefault(kernel.function, []).append(kernel)
    groups, total, rows = sorted(by_function.values(), key=_seconds, reverse=True), _seconds(kernels) or 1.0, []
    for group in groups[:_FUNCTIONS]:
        rows.append(_time_row(group[0].function, group, total))
        for kernel in group[:_KERNELS_EACH]:
            label = f"  {kernel.site} {', '.join(kernel.called[:3]) or kernel.name}"
            rows.append(_time_row(" at ".join([label, *kernel.sources[:1]]), [kernel], total))
        if others := group[_KERNELS_EACH:]:
            rows.append(_time_row(f"  {len(others)} more", others, total))
    if rest := groups[_FUNCTIONS:]:
        rows.append(_time_row(f"{len(rest)} more", [kernel for group in rest for kernel in group], total))
    return Table(
        "Where the time goes",
        ("function, and its kernels", "time", "share", "calls", "FLOPs", "limit"),
        rows,
        range(1, 6),
    )


def tables(report: Report) -> list[Table]:
    """A profile starts with its times."""
    profiled = is_profiled(report)
    kernels = sorted(report.kernels, key=lambda kernel: -(kernel.seconds or 0))
    figures = ["stream", "trips", "FLOPs", "bytes", *(["time", "calls"] if profiled else [])]
    header = ["kernel", *figures, "results", "source", "library", "scope", "called", "ops", "precision"]
    memory = {
        "scratch": report.scratch_bytes,
        "of which the arena": report.arena_bytes,
        "lower bound (live bytes)": report.live_bytes,
        "recomputed": report.recomputed_bytes,
        "swapped": report.swapped_bytes,
    }
    stages = [(x.name, str(x.ops_before), str(x.ops_after), duration(x.seconds)) for x in report.stages]
    found = [
        *([_time_table(kernels)] if profiled else []),
        Table("Stages", ("stage", "ops before", "ops after", "time"), stages, range(1, 4)),
        Table("Memory", ("what", "bytes"), [(name, size(count)) for name, count in memory.items()], range(1, 2)),
        Table("Kernels", header, [_kernel_row(x, profiled) for x in kernels], range(1, 1 + len(figures))),
    ]
    if report._shows_stacks:
        rows = [("" if n else str(x.site), frame) for x in kernels for n, frame in enumerate(x.stack)]
        found.append(Table("Stacks", ("kernel", "frame"), [(x, _clipped(y, _FRAME_WIDTH)) for x, y in rows], range(1)))
    if report.fallbacks:
        segments = [(str(x.segment), x.op, x.source, x.reason) for x in report.fallbacks]
        found.append(Table("Fallback to stock XLA:CPU", ("segment", "op", "source", "why"), segments, range(1)))
    if report.declined:
        found.append(Table("Declined", ("op", "source", "choice", "why"), report.declined, range(0)))
    return found
