"""What each axis of a value counts: heads, query rows, keys or a product's depth, however views have arranged them."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jax_keel.ir import ops
from jax_keel.ir.graph import Value


class Role(enum.Enum):
    BATCH = enum.auto()
    ROW = enum.auto()
    KEY = enum.auto()
    DEPTH = enum.auto()


@dataclass(eq=False)
class Digit:
    """One factor of an index. A reshape may split it, for all the values that have it."""

    extent: int
    # None until the first product has told the batch from the rows.
    role: Role | None
    parts: tuple[Digit, ...] = ()


# The digits of each axis, the most significant first. An axis of extent 1 has none.
Layout = Sequence[Sequence[Digit]]


def digits(layout: Iterable[Sequence[Digit]]) -> list[Digit]:
    """Those that have not been split, in the order of memory."""
    return [leaf for axis in layout for digit in axis for leaf in (digits([digit.parts]) if digit.parts else [digit])]


def fresh(extent: int, role: Role | None) -> list[Digit]:
    return [Digit(extent, role)] if extent > 1 else []


def having(role: Role, layout: Layout) -> list[Digit]:
    return [digit for digit in digits(layout) if digit.role is role]


def size(axis: Sequence[Digit]) -> int:
    return math.prod([digit.extent for digit in axis])


def are_alike(first: Layout, second: Layout) -> bool:
    return [digits([axis]) for axis in first] == [digits([axis]) for axis in second]


def reshaped(layout: Layout, shape: Sequence[int]) -> Layout | None:
    """The same digits in axes of these extents, if the borders of the axes allow it."""
    pending, axes = digits(layout)[::-1], []
    if size(pending) != math.prod(shape):
        return None
    for extent in shape:
        axis = []
        while extent > 1:
            digit = pending.pop()
            if extent % digit.extent:
                if digit.extent % extent:
                    return None
                digit.parts = Digit(extent, digit.role), Digit(digit.extent // extent, digit.role)
                digit, rest = digit.parts
                pending.append(rest)
            axis.append(digit)
            extent //= digit.extent
        axes.append(axis)
    return axes


def rearrange(x: Value, layout: Layout, wanted: Layout) -> Value:
    """A view of `x` in another layout of the same digits."""
    have = digits(layout)
    apart = ops.reshape(x, [digit.extent for digit in have])
    return ops.reshape(ops.transpose(apart, list(map(have.index, digits(wanted)))), list(map(size, wanted)))
