"""Has the tiles fetch the right operand's next block from memory while they multiply this one.

A block is some runs of bytes, a fixed distance apart. A cursor in worker scratch goes through their cache lines, a few
for each group of steps, since lines that are all asked for at once hold up the tiles' own loads.

A block that lies in panels needs no groups. Each tile then has a *trail* in its own panel of the next block, which it
fetches and moves on by a few bytes at every step. That costs nothing beside the arithmetic.
"""

from __future__ import annotations

from typing import NamedTuple

from jax_keel.codegen.builder import Builder
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import I8, I64
from jax_keel.machine.costs import LINE_BYTES

# Each group interrupts the tile's loop, so it fetches at least so many lines, and the groups end with the last line.
GROUP_STEPS, LEAST_GROUP_LINES = 32, 6
# Weights are fetched into the second cache. Requests for the first would hold the buffers that all other loads need.
LEVEL = 2


class Runs(NamedTuple):
    first: Reg
    number: Reg
    # In bytes.
    length: Reg
    distance: Reg


class _Cursor(NamedTuple):
    line: Reg
    left_in_run: Reg
    left_in_all: Reg
    run_lines: Reg
    gap_bytes: Reg
    group_lines: Reg
    trail: Reg
    trail_step: Reg


CURSOR_BYTES = 8 * len(_Cursor._fields)


def _store(b: Builder, cursor: Reg, fields: tuple[Reg, ...]) -> None:
    for position, field in enumerate(fields):
        b.store(field, b.offset(cursor, I64, position))


def _field(b: Builder, cursor: Reg, name: str) -> Reg:
    return b.offset(cursor, I64, _Cursor._fields.index(name))


def aim(b: Builder, cursor: Reg, runs: Runs, groups: int, trail: Reg, trail_step: Reg) -> None:
    """The runs will have been fetched after so many groups of steps. A trail that is not needed has no step."""
    run_lines = (runs.length + (LINE_BYTES - 1)) // LINE_BYTES
    lines, gap = run_lines * runs.number, runs.distance - run_lines * LINE_BYTES
    group_lines = b.maximum((lines + (groups - 1)) // groups, LEAST_GROUP_LINES)
    _store(b, cursor, _Cursor(runs.first, run_lines, lines, run_lines, gap, group_lines, trail, trail_step))


def group_steps(b: Builder, cursor: Reg, depth: Reg) -> Reg:
    """For a tile that is about to begin."""
    return b.select(b.load(I64, _field(b, cursor, "left_in_all")) > 0, GROUP_STEPS, depth)


def take_trail(b: Builder, cursor: Reg, depth: Reg) -> tuple[Reg, Reg]:
    """For a strip that is about to begin: where its trail starts in the first panel, and the bytes of a step."""
    start, step = b.load(cursor.type, _field(b, cursor, "trail")), b.load(I64, _field(b, cursor, "trail_step"))
    b.store(b.offset(start, I8, step * depth), _field(b, cursor, "trail"))
    return start, step


def advance(b: Builder, cursor: Reg) -> None:
    """Fetches one group's lines."""
    at = _Cursor(*[b.load(cursor.type if x == "line" else I64, _field(b, cursor, x)) for x in _Cursor._fields])
    count = b.minimum(at.group_lines, at.left_in_all)
    with b.loop(0, count, carried=[at.line, at.left_in_run], may_be_empty=True) as loop:
        line, left = loop.carried
        b.prefetch(line, LEVEL)
        step = b.select(left.eq(1), at.gap_bytes + LINE_BYTES, LINE_BYTES)
        loop.next = [b.offset(line, I8, step), b.select(left.eq(1), at.run_lines, left - 1)]
    _store(b, cursor, (*loop.results, at.left_in_all - count))
