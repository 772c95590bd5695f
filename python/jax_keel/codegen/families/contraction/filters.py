"""Recognises a dot as a 3x3 convolution of stride 1 with its channels last, or as the filter gradient of one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax_keel.codegen import index as indexing
from jax_keel.codegen import isa
from jax_keel.codegen.expression import Load
from jax_keel.codegen.families.contraction.problem import Problem
from jax_keel.codegen.index import Atom, Axis, Index
from jax_keel.codegen.lowering import Lowering, operand_places
from jax_keel.ir import dtypes, ops
from jax_keel.machine.target import Target

TAPS = 3


@dataclass(frozen=True)
class Filtering:
    """The left operand is an image, read at `[batch, images, positions + taps, channels]`.

    A convolution sums over taps and channels, and a filter gradient over images and positions.
    """

    # Its columns are the output channels and its depth is the input channels, whatever is summed.
    problem: Problem
    image: Load
    is_gradient: bool
    batch: Sequence[Axis]
    images: Sequence[Axis]
    positions: Sequence[Axis]
    taps: Sequence[Axis]
    summed: Sequence[Axis]


def count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def bind(axes: Sequence[Axis], flat: Index) -> dict[Atom, Index]:
    return dict(zip(axes, indexing.unflatten(flat, [axis.extent for axis in axes]), strict=True))


def recognise(dot: ops.Contraction, lowering: Lowering, target: Target) -> Filtering | None:
    lhs, rhs = dot.operands
    if not dot.allows_winograd or lhs.shape.count(TAPS) < 2:
        return None
    if lhs.dtype is not dot.result.dtype or lhs.dtype not in (dtypes.F32, dtypes.F64):
        return None
    axes = [Axis(extent) for extent in dot.iteration_space()[0]]
    place, rank = tuple(map(indexing.of, axes)), dot.result.rank
    lhs_place, rhs_place = operand_places(dot, place)
    image, other = lowering.element(lhs, lhs_place), lowering.element(rhs, rhs_place)
    if type(image) is not Load or any(image.address.quotients()):
        return None
    summed, kept = ([axis for axis in group if axis.extent > 1] for group in (axes[rank:], axes[:rank]))
    in_lhs, in_rhs = ([axis for axis in kept if indexing.of(axis) in at] for at in (lhs_place, rhs_place))
    batch = [axis for axis in in_lhs if axis in in_rhs]
    free = [axis for axis in in_lhs if axis not in batch]
    outputs = [axis for axis in in_rhs if axis not in batch]
    if len(outputs) != 1:
        return None
    step, address = image.address.stride, indexing.flatten(place[:rank], dot.result.shape)
    dtype, at, row = lhs.dtype, place[:rank], isa.best(target, (lhs.dtype, lhs.dtype), lhs.dtype, depth=1)
    for is_gradient, (window, grid) in enumerate(((summed, free), (free, summed))):
        for *taps, channels in itertools.permutations(window) if len(window) == 3 else ():
            positions = [axis for tap in taps for axis in grid if step(axis) == step(tap)]
            is_window = [tap.extent for tap in taps] == [TAPS, TAPS] and step(taps[0]) > step(taps[1]) > 1
            if is_window and step(channels) == 1 and list(map(step, positions)) == list(map(step, taps)):
                problem = Problem(dtype, Axis(1), Axis(1), outputs[0], channels, image, other, at, address, row)
                images = [axis for axis in grid if axis not in positions]
                return Filtering(problem, image, bool(is_gradient), batch, images, positions, taps, summed)
    return None
