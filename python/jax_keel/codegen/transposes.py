"""The function that turns a block of a matrix round. It knows no shape, so all kernels share it."""

from __future__ import annotations

import functools

from jax_keel.codegen.builder import Builder
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import I64, POINTER, Type
from jax_keel.ir.kernel import Code
from jax_keel.machine.target import Target


def swap_blocks(rows: list[Reg], size: int) -> list[Reg]:
    """Swaps the blocks of a size across their diagonals. Doing so for each power of two transposes a square."""
    b, lanes = rows[0].builder, len(rows)
    picks = [lane - size + lanes if lane & size else lane for lane in range(lanes)]
    return [b.shuffle(rows[at & ~size], [x + (at & size) for x in picks], rows[at | size]) for at in range(lanes)]


def _transposed(b: Builder, vectors: list[Reg]) -> list[Reg]:
    """Shuffles that stay within 16 bytes are the cheap ones, so those squares come first and then move whole."""
    lanes, group = len(vectors), 16 // vectors[0].type.size
    half = group // 2
    for _ in range(group.bit_length() - 1):
        pairs = [row // group * group + row % group // 2 for row in range(lanes)]
        picks = [pair + lane % 2 * lanes for lane, pair in enumerate(pairs)]
        vectors = [
            b.shuffle(vectors[pair], [pick + row % 2 * half for pick in picks], vectors[pair + half])
            for row, pair in enumerate(pairs)
        ]
    while group < lanes:
        vectors = swap_blocks(vectors, group)
        group *= 2
    return vectors


@functools.cache
def transpose(target: Target, type_: Type, side: int = 0) -> Code:
    """`f(source, source_stride, destination, destination_stride, rows, columns)`, of the source's rows and columns.

    It moves whole squares of vectors, so both arrays must have room for the counts rounded up. Their side is a
    whole vector's lanes, or `side` if that is given. It must then be a power of two, and take at least 16 bytes.
    """
    b = Builder(target, (POINTER, I64, POINTER, I64, I64, I64))
    source, source_stride, destination, destination_stride, rows, columns = b.parameters
    lanes = side or target.lanes(type_.size)

    def lines(base: Reg, stride: Reg, first: Reg, offset: Reg) -> list[Reg]:
        pointers = [b.offset(base, type_, first * stride + offset)]
        while len(pointers) < lanes:
            pointers.append(b.offset(pointers[-1], type_, stride))
        return pointers

    with b.loop(0, rows, lanes) as row, b.loop(0, columns, lanes) as column:
        vectors = [b.load(type_, line, lanes) for line in lines(source, source_stride, row.index, column.index)]
        targets = lines(destination, destination_stride, column.index, row.index)
        for vector, line in zip(_transposed(b, vectors), targets, strict=True):
            b.store(vector, line)
    return b.function()
