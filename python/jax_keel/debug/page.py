"""A report as HTML with inline SVG. It has no scripts, and every name of the user's passes through `escape`."""

from __future__ import annotations

import itertools
import math
import zlib
from collections import defaultdict
from html import escape
from typing import TYPE_CHECKING

from jax_keel.debug.tables import Table, duration, headline, is_profiled, size, tables

if TYPE_CHECKING:
    from jax_keel.debug.report import Kernel, Report

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 960, 84, 16, 10, 28
_PLAN_HEIGHT, _LANE_HEIGHT = 240, 26
_COLOURS = ("#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#ee8833", "#999999")
# Scoped, and taking its colours from the text's, since a notebook shows it inside a page of its own.
_STYLE = """
.keel { font: 14px/1.45 system-ui, sans-serif; max-width: 1200px }
.keel h2 { margin: 0; font-size: 20px; overflow-wrap: anywhere }
.keel h3 { margin: 22px 0 4px; font-size: 15px }
.keel p { margin: 2px 0 6px; opacity: .75 }
.keel .tables { display: flex; flex-wrap: wrap; gap: 0 48px }
.keel .scroll { overflow-x: auto }
.keel table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; margin: 0 }
.keel th, .keel td { padding: 3px 14px 3px 0; text-align: left; vertical-align: top; border-bottom: 1px solid #8884 }
.keel .figure { text-align: right; white-space: nowrap }
.keel td:first-child { white-space: pre }
.keel svg { width: 100%; height: auto; display: block }
.keel svg text { font-size: 11px; fill: currentColor }
.keel svg rect { stroke: #0009; stroke-width: .5 }
.keel svg rect:hover { stroke: currentColor; stroke-width: 1.5 }
.keel svg line { stroke: currentColor; stroke-opacity: .5 }
"""


def page(report: Report) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
        f'<title>{escape(report.name)}</title></head><body style="margin: 24px">{fragment(report)}</body></html>\n'
    )


def fragment(report: Report) -> str:
    listed = list(map(_table, tables(report)))
    times = listed.pop(0) if is_profiled(report) else ""
    stages, memory, *others = listed
    return (
        f'<div class="keel"><style>{_STYLE}</style><h2>{escape(report.name)}</h2><p>{escape(headline(report))}</p>'
        f'{times}<div class="tables">{stages}{memory}</div>'
        f"{_memory_plan(report)}{_timeline(report)}{''.join(others)}</div>"
    )


def _table(table: Table) -> str:
    shown = [n for n in range(len(table.header)) if any(row[n] for row in table.rows)]
    classes = {n: ' class="figure"' if n in table.numeric else "" for n in shown}
    rows = [
        "<tr>" + "".join(f"<{tag}{classes[n]}>{escape(row[n])}</{tag}>" for n in shown) + "</tr>"
        for tag, row in (("th", table.header), *(("td", row) for row in table.rows))
    ]
    return f'<div class="scroll"><h3>{table.title}</h3><table>{"".join(rows)}</table></div>'


def _box(x: float, y: float, width: float, height: float, kind: str, tip: str) -> str:
    """`x` and `width` are fractions of the chart's width."""
    span, colour = _WIDTH - _LEFT - _RIGHT, _COLOURS[zlib.crc32(kind.encode(errors="replace")) % len(_COLOURS)]
    place = f'x="{_LEFT + x * span:.2f}" y="{_TOP + y:.2f}" width="{max(width * span, 0.6):.2f}"'
    return f'<rect {place} height="{max(height, 0.6):.2f}" fill="{colour}"><title>{escape(tip)}</title></rect>'


def _chart(title: str, note: str, height: int, marks: list[str], rows: dict[float, str], ends: tuple[str, str]) -> str:
    bottom, right = _TOP + height, _WIDTH - _RIGHT
    axes = [
        f'<line x1="{_LEFT}" y1="{bottom}" x2="{right}" y2="{bottom}"/>',
        f'<line x1="{_LEFT}" y1="{_TOP}" x2="{_LEFT}" y2="{bottom}"/>',
        f'<text x="{_LEFT}" y="{bottom + 16}">{ends[0]}</text>',
        f'<text x="{right}" y="{bottom + 16}" text-anchor="end">{ends[1]}</text>',
        *[f'<text x="{_LEFT - 8}" y="{_TOP + y + 4:.1f}" text-anchor="end">{text}</text>' for y, text in rows.items()],
    ]
    frame = f'<svg viewBox="0 0 {_WIDTH} {bottom + _BOTTOM}" role="img" aria-label="{title}">'
    return f"<h3>{title}</h3><p>{note}</p>{frame}{''.join(marks + axes)}</svg>"


def _memory_plan(report: Report) -> str:
    if not report.allocations:
        return _chart("Memory plan", "The program has no temporaries.", _LANE_HEIGHT, [], {}, ("start", "end"))
    # The arena is at the bottom, and the borrowed part of each result is stacked on it.
    heights: dict[int | None, int] = {None: report.arena_bytes}
    for x in report.allocations:
        heights[x.result] = max(heights.get(x.result, 0), x.offset + x.size)
    floors = dict(zip(heights, itertools.accumulate(heights.values(), initial=0), strict=False))
    top, steps = max(sum(heights.values()), 1), max(x.last for x in report.allocations) + 1

    def level(offset: int) -> float:
        return _PLAN_HEIGHT * (1 - offset / top)

    marks = [
        _box(
            x.first / steps,
            level(floors[x.result] + x.offset + x.size),
            (x.last + 1 - x.first) / steps,
            x.size / top * _PLAN_HEIGHT,
            x.maker.partition(" ")[0],
            f"{x.maker}: {size(x.size)} at {x.offset} in {'the arena' if x.result is None else f'result {x.result}'}",
        )
        for x in report.allocations
    ]
    for offset, dashes in ((report.live_bytes, "5 4"), (report.arena_bytes, "none")):
        y = f"{_TOP + level(offset):.1f}"
        marks.append(f'<line x1="{_LEFT}" y1="{y}" x2="{_WIDTH - _RIGHT}" y2="{y}" stroke-dasharray="{dashes}"/>')
    rows = {level(top * quarter // 4): size(top * quarter // 4) for quarter in range(5)}
    note = "Each temporary by lifetime and offset. The solid line ends the arena; the dashed one is its lower bound."
    note += " Those above borrow the buffers of results that are not yet written." * (len(heights) > 1)
    return _chart("Memory plan", note, _PLAN_HEIGHT, marks, rows, ("start", "end"))


def _bars(report: Report) -> list[tuple[Kernel, float, float]]:
    """Each kernel with its start and length. The calls of one in a loop are drawn as one, after those before it."""
    profiled = is_profiled(report)
    free: defaultdict[int, float] = defaultdict(float)
    ends: dict[int, float] = {}
    bars = []
    for kernel in report.kernels:
        if profiled and kernel.start is None:
            continue
        estimate = kernel.estimated_seconds * math.prod(trips or 1 for trips in kernel.loops)
        length = kernel.seconds or (estimate if math.isfinite(estimate) else 1e-3)
        start = max([free[kernel.stream], kernel.start or 0.0, *[ends.get(site, 0.0) for site in kernel.waits]])
        free[kernel.stream] = ends[kernel.site] = start + length
        bars.append((kernel, start, length))
    return bars


def _timeline(report: Report) -> str:
    bars = _bars(report)
    end = max((start + length for _, start, length in bars), default=0) or 1e-9
    streams = sorted({kernel.stream for kernel, _, _ in bars}) or [0]
    marks = [
        _box(
            start / end,
            streams.index(kernel.stream) * _LANE_HEIGHT,
            length / end,
            _LANE_HEIGHT - 4,
            kernel.name,
            f"{kernel.site} {kernel.name} at {', '.join(kernel.sources) or 'an unknown line'}: {duration(length)}",
        )
        for kernel, start, length in bars
    ]
    rows = {(lane + 0.42) * _LANE_HEIGHT: f"stream {stream}" for lane, stream in enumerate(streams)}
    note = "Measured." if is_profiled(report) else "Estimated for one core; report.profile() measures it."
    note += " All calls of a kernel in a loop make one bar." * any(kernel.loops for kernel in report.kernels)
    return _chart("Stream timeline", note, _LANE_HEIGHT * len(streams), marks, rows, ("0", duration(end)))
