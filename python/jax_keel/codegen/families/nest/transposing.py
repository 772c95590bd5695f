"""Maps whose operands run across their results: each block of such an operand is first turned round in scratch.

The last block of each axis overlaps the one before it, so there are no partial vectors. Some results are then
written twice, with the same value.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from jax_keel.codegen import access, elements
from jax_keel.codegen import index as indexing
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.expression import Apply, Load, Node, Pick
from jax_keel.codegen.families.nest.body import Body
from jax_keel.codegen.families.nest.loops import Loops
from jax_keel.codegen.index import ZERO, Atom, Axis, Index
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.point import Point, counter, lane_index
from jax_keel.codegen.transposes import transpose
from jax_keel.codegen.types import I64, U64, integer
from jax_keel.ir.kernel import Kernel
from jax_keel.machine.costs import LINE_BYTES
from jax_keel.machine.splitting import round_up
from jax_keel.machine.target import Target

# A block's lines are this long both ways, so that it reads and writes whole cache lines and stays in the first cache.
BLOCK_BYTES = 4 * LINE_BYTES
# Smaller arrays are gathered element by element.
LEAST_ELEMENTS = 1024
# A square of parts of vectors must have so many lines to pay. A larger one than the most would not fit the registers.
LEAST_SIDE, MOST_SIDE = 8, 32


@dataclass
class Crossing:
    """`loads` are dense along `across`, and the results along `along`. Each comes with its address in the loops."""

    across: Axis
    along: Axis
    loads: dict[Load, Index]
    # The side of the squares that are turned round.
    side: int


def _unconditional_loads(roots: list[Node]) -> list[Load]:
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for node in found:
        if type(node) in (Apply, Pick):
            found += [child for child in dict.fromkeys(node.children()) if child not in seen]
            seen.update(node.children())
    return [node for node in found if type(node) is Load]


def find_crossing(body: Body, loops: Loops, target: Target) -> Crossing | None:
    if len(body.stages) > 1 or len(loops.kept) < 2 or body.size < LEAST_ELEMENTS or body.updates:
        return None
    along = loops.kept[-1]
    addresses = {
        load: indexing.substitute(load.address, loops.bindings)
        for load in _unconditional_loads(body.stages[0].values)
        if load.dtype.size <= 8
    }
    for across in reversed(loops.kept[:-1]):
        loads = {
            load: address
            for load, address in addresses.items()
            if address.stride(across) == 1
            and abs(address.stride(along)) > access.SHUFFLE_SPAN
            and all(type(atom) is Axis for atom in address.terms)
        }
        if loads and (side := _side(min(load.dtype.size for load in loads), min(across.extent, along.extent), target)):
            return Crossing(across, along, loads, side)
    return None


def _side(size: int, extent: int, target: Target) -> int:
    """Of the largest square that fits, for elements of a size. It is 0 if they are better moved one by one."""
    whole = min(target.lanes(size), MOST_SIDE)
    side = min(whole, 1 << extent.bit_length() - 1)
    return side if side == whole or (side >= LEAST_SIDE and side * size >= 16) else 0


def _block_length(extent: int, side: int, longest: int) -> int:
    """Whole squares, unless one block takes the whole axis."""
    blocks = -(-extent // longest)
    return extent if blocks == 1 else round_up(-(-extent // blocks), side)


def _whole_squares(length: int, side: int) -> list[tuple[int, int]]:
    """The starts and lengths of stretches that cover a block. A last one overlaps the first."""
    return [(0, length // side * side)] + [(length - side, side)] * (length % side > 0)


def _unpack(b: KernelBuilder, corner: Load, pitch: int, lines: int, length: int, lanes: int) -> Reg:
    """Scratch with a byte for each element of a block, whose lines are `pitch` elements apart in their array."""
    block = b.scratch(lines * length)
    with b.loop(0, lines) as line, b.loop(0, length, lanes) as vector:
        first = b.minimum(vector.index, length - lanes)
        within = counter(line.index, lines) * pitch + counter(first, length - lanes + 1) + lane_index(lanes)
        value = Point(b).register(replace(corner, address=corner.address + within))
        stored = elements.encode(b, corner.dtype, value)
        b.store(stored, b.offset(block, stored.type, line.index * length + first))
    return block


def emit_transposing(body: Body, loops: Loops, crossing: Crossing, target: Target) -> Kernel:
    b = KernelBuilder(target)
    across, along, side = crossing.across, crossing.along, crossing.side
    longest = max(BLOCK_BYTES // max(load.dtype.size for load in crossing.loads), side)
    lengths = {axis: _block_length(axis.extent, side, longest) for axis in (across, along)}
    counts = [-(-axis.extent // lengths.get(axis, 1)) for axis in loops.kept]
    height, width = lengths[across], lengths[along]
    lanes = min(side, target.lanes(4))
    blocks = {load: b.scratch(height * width * load.dtype.size) for load in crossing.loads}

    with b.loop(b.begin, b.end) as chunk:
        corner: dict[Atom, Index] = {}
        for position, axis in enumerate(loops.kept):
            digit = (chunk.index.bitcast(U64) // math.prod(counts[position + 1 :]) % counts[position]).bitcast(I64)
            length = lengths.get(axis, 1)
            first = b.minimum(digit * length, axis.extent - length) if axis.extent % length else digit * length
            corner[axis] = counter(first, axis.extent - length + 1) if counts[position] > 1 else ZERO
        for load, address in crossing.loads.items():
            type_ = integer(8 * load.dtype.size, signed=False)
            origin, pitch = indexing.substitute(address, corner), address.stride(along)
            if load.per_byte > 1:
                source, stride = _unpack(b, replace(load, address=origin), pitch, width, height, side), b.extent(height)
            else:
                source, stride = b.offset(b.buffer(load.buffer), type_, access.evaluate(b, origin)), b.extent(pitch)
            turn = transpose(target, type_, side) if side < target.lanes(type_.size) else transpose(target, type_)
            for (left, columns), (top, rows) in itertools.product(*[_whole_squares(n, side) for n in (width, height)]):
                start = b.offset(source, type_, stride * left + top)
                turned = b.offset(blocks[load], type_, top * width + left)
                b.call(turn, [start, stride, turned, *map(b.extent, (width, columns, rows))])
        with b.loop(0, height) as row, b.loop(0, width, lanes) as vector:
            first = b.minimum(vector.index, width - lanes) if width % lanes else vector.index
            down, right = counter(row.index, height), counter(first, width - lanes + 1) + lane_index(lanes)
            place = corner | {across: corner[across] + down, along: corner[along] + right}
            bindings = {axis: indexing.substitute(index, place) for axis, index in loops.bindings.items()}
            point = Point(b).at(bindings, lanes=lanes)
            for load, block in blocks.items():
                point.known[load] = [point.load(load.dtype, block, height * width, down * width + right)]
            (stage,) = body.stages
            for node in stage.values:
                point.values(node)
            for store in stage.stores:
                point.store(store.dtype, point.value(store.node), b.buffer(store.buffer), store.address)
    return b.kernel(chunks=math.prod(counts), seconds=loops.seconds / 2, flops=loops.flops)
