"""Between neighbouring complex numbers in memory and a register for each of their two parts.

A CPU with vectors of 32 bytes shuffles quickly only within their halves. So there the numbers move 16 bytes at a time,
and the loads and stores themselves put each piece into the half in which it is needed.
"""

from __future__ import annotations

from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.elements import Complex
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import F32, F64, Type

_HALF_BYTES = 16


def _piece_lanes(b: KernelBuilder, type_: Type, lanes: int) -> int:
    """The reals in a piece, or 0 if the numbers move as one vector."""
    fills_vectors = lanes.bit_count() == 1 and lanes * type_.size >= 2 * _HALF_BYTES
    return _HALF_BYTES // type_.size if b.target.vector_bytes == 2 * _HALF_BYTES and fills_vectors else 0


def _joined(b: KernelBuilder, pieces: list[Reg]) -> Reg:
    while len(pieces) > 1:
        pieces = [b.shuffle(x, range(2 * x.lanes), y) for x, y in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def load_pairs(b: KernelBuilder, type_: Type, pointer: Reg, lanes: int, fixed: bool) -> list[Reg]:
    """The real and the imaginary parts of so many numbers."""
    if not (width := _piece_lanes(b, type_, lanes)):
        both = b.load(type_, pointer, 2 * lanes, fixed=fixed)
        return [b.shuffle(both, range(part, 2 * lanes, 2)) for part in (0, 1)]
    pieces = [b.load(type_, b.offset(pointer, type_, at), width, fixed=fixed) for at in range(0, 2 * lanes, width)]
    even, odd = _joined(b, pieces[::2]), _joined(b, pieces[1::2])
    reals = [side + at + k for at in range(0, lanes, width) for side in (0, lanes) for k in range(0, width, 2)]
    return [b.shuffle(even, [lane + part for lane in reals], odd) for part in (0, 1)]


def gather_pairs(b: KernelBuilder, type_: Type, pointers: list[Reg], fixed: bool) -> list[Reg]:
    """The same of numbers that lie apart. Each is one load."""
    lanes = len(pointers)
    if type_ is F32:
        both = b.pack([b.load(F64, pointer, fixed=fixed) for pointer in pointers]).bitcast(F32)
        return [b.shuffle(both, range(part, 2 * lanes, 2)) for part in (0, 1)]
    pieces = [b.load(type_, pointer, 2, fixed=fixed) for pointer in pointers]
    pieces += pieces[-1:] * ((1 << (lanes - 1).bit_length()) - lanes)
    even, odd = _joined(b, pieces[::2]), _joined(b, pieces[1::2])
    reals = [lane // 2 * 2 + lane % 2 * even.lanes for lane in range(lanes)]
    return [b.shuffle(even, [lane + part for lane in reals], odd) for part in (0, 1)]


def store_pairs(b: KernelBuilder, parts: Complex, pointer: Reg, lanes: int, mask: Reg | None) -> None:
    real, imag = (b.splat(part, lanes) for part in parts)
    order = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    is_fill = parts.real.lanes == parts.imag.lanes == 1
    if is_fill or mask is not None or not (width := _piece_lanes(b, real.type, lanes)):
        doubled = None if mask is None else b.shuffle(mask, [lane // 2 for lane in range(2 * lanes)])
        b.store(b.shuffle(real, order, imag), pointer, doubled)
        return
    sides = [b.shuffle(real, [x for k, x in enumerate(order) if k // width % 2 == side], imag) for side in (0, 1)]
    for piece in range(2 * lanes // width):
        first = piece // 2 * width
        b.store(b.shuffle(sides[piece % 2], range(first, first + width)), b.offset(pointer, real.type, piece * width))
