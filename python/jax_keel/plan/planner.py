"""Offsets for buffers of known lifetimes. The search itself is xla_ffi/runtime/planner.cc."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Iterable

from jax_keel import _native
from jax_keel.errors import KeelError
from jax_keel.machine.splitting import round_up
from jax_keel.machine.target import ALIGNMENT
from jax_keel.plan.layout import Buffer, Layout
from jax_keel.plan.program import Space

# Times and the sum of all sizes stay below this, so that the planner's 64-bit sums cannot overflow.
_LIMIT = 1 << 62


def plan_memory(buffers: Iterable[tuple[int, int, int]], *, seconds: float = 0) -> list[int]:
    """Gives each buffer an offset, so that buffers that are live together do not overlap and the arena is small.

    A buffer is `(lower, upper, size)`, and is live from time `lower` up to, but not including, `upper`. Offsets are
    sums of sizes, so sizes that are multiples of an alignment give aligned offsets.

    By default the effort is fixed and the answer always the same. With `seconds`, the search goes on for that long,
    or until the arena is no larger than the most bytes that are live at once.
    """
    if not isinstance(seconds, numbers.Real) or not 0 <= float(seconds) < math.inf:
        raise ValueError(f"seconds is {seconds!r}, but must be a finite number that is not negative.")
    blocks = [_checked(position, buffer) for position, buffer in enumerate(buffers)]
    if sum(size for _, _, size in blocks) >= _LIMIT:
        raise ValueError("The buffers' sizes must add up to less than 2**62.")
    return _native.plan_memory(blocks, [], float(seconds))[1]


def _checked(position: int, buffer: tuple[int, int, int]) -> tuple[int, int, int]:
    try:
        lower, upper, size = map(operator.index, buffer)
    except (TypeError, ValueError):
        raise TypeError(f"Buffer {position} is {buffer!r}, but must be three integers: (lower, upper, size).") from None
    if not -_LIMIT < lower <= upper < _LIMIT or size < 0:
        raise ValueError(f"Buffer {position} is {buffer!r}, but needs -2**62 < lower <= upper < 2**62 and size >= 0.")
    return lower, upper, size


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


def place(layout: Layout) -> None:
    """Gives every temporary its address, in the arena or in a result that has not been written yet."""
    _check_sizes(layout.buffers)
    grouped = {buffer for group in layout.groups for buffer in group.members}
    units = [[buffer] for buffer in layout.buffers if buffer not in grouped]
    blocks = [_block(buffer) for (buffer,) in units]
    for group in layout.groups:
        _, offsets, size, _ = _native.plan_memory(list(map(_block, group.members)), [], 0.0)
        for buffer, offset in zip(group.members, offsets, strict=True):
            buffer.offset = offset
        units.append(group.members)
        blocks.append((group.first, group.last + 1, size))
    usable = [vacancy for vacancy in layout.vacancies if vacancy.buffer.size >= ALIGNMENT]
    vacancies = [(vacancy.first, vacancy.last + 1, vacancy.buffer.size) for vacancy in usable]
    homes, offsets, layout.arena_bytes, layout.live_bytes = _native.plan_memory(blocks, vacancies, 0.0)
    for members, home, offset in zip(units, homes, offsets, strict=True):
        for buffer in members:
            buffer.offset += offset
            if home >= 0:
                buffer.space, buffer.index = Space.RESULT, usable[home].buffer.index


def place_apart(buffers: list[Buffer], depth: int) -> int:
    """Gives them their addresses in the arena of a parallel region's worker, and gives that arena's size."""
    _check_sizes(buffers)
    _, offsets, size, _ = _native.plan_memory(list(map(_block, buffers)), [], 0.0)
    for buffer, offset in zip(buffers, offsets, strict=True):
        buffer.space, buffer.index, buffer.offset = Space.WORKER, depth, offset
    # Cores fetch lines in pairs, so two workers must not write the same pair.
    return size + ALIGNMENT


def _check_sizes(buffers: list[Buffer]) -> None:
    if sum([buffer.size for buffer in buffers]) >= _LIMIT // 2:
        largest = max(buffers, key=lambda buffer: buffer.size)
        raise KeelError(f"RESOURCE_EXHAUSTED: {largest.op} needs {largest.size} bytes. Use smaller arrays.")


def _block(buffer: Buffer) -> tuple[int, int, int]:
    return buffer.first, buffer.last + 1, aligned(buffer.size)
