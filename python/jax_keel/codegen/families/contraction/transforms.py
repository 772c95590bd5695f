"""The changes of basis of Winograd's F(2x2, 3x3), as shared functions.

With them a 2x2 patch of outputs takes 16 products for each pair of channels, where the definition takes 36:

    outputs = TO_OUTPUTS(FROM_FILTER(filter) * FROM_IMAGE(4x4 inputs))

The coefficients are only 0, 1 and 1/2, so rounding errors stay about as large as those of the plain sum.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from jax_keel.codegen.builder import Builder
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import I64, POINTER, Type
from jax_keel.ir.kernel import Code
from jax_keel.machine.target import Target

Matrix = tuple[tuple[float, ...], ...]

FROM_IMAGE: Matrix = ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1))
FROM_FILTER: Matrix = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
TO_OUTPUTS: Matrix = ((1, 1, 1, 0), (0, 1, -1, -1))
# A filter gradient runs the same trilinear form towards the filter.
FROM_OUTPUTS: Matrix = tuple(zip(*TO_OUTPUTS, strict=True))
TO_FILTER: Matrix = tuple(zip(*FROM_FILTER, strict=True))


def _combination(coefficients: Sequence[float], values: Sequence[Reg]) -> Reg:
    parts = []
    for scale in sorted({abs(coefficient) for coefficient in coefficients if coefficient}):
        terms = [(c < 0, value) for c, value in zip(coefficients, values, strict=True) if abs(c) == scale]
        (is_negative, total), *others = sorted(terms, key=lambda term: term[0])
        total = -total if is_negative else total
        for is_negative, value in others:
            total = total - value if is_negative else total + value
        parts.append(total if scale == 1 else total * scale)
    return functools.reduce(Reg.__add__, parts)


@functools.cache
def transform(target: Target, type_: Type, matrix: Matrix) -> Code:
    """`f(source, row_stride, column_stride, destination, count)`: `matrix @ square @ matrix.T`

    It does so for `count` neighbouring squares, which fill whole vectors. A result's elements lie `count` apart in
    row-major order, and may overwrite the source's. The transforms that end a sum store one more vector after the
    results, which is all zeros if the results are finite.
    """
    b = Builder(target, (POINTER, I64, I64, POINTER, I64))
    source, row_stride, column_stride, destination, count = b.parameters
    lanes, size = target.lanes(type_.size), len(matrix[0])
    checks = matrix in (TO_OUTPUTS, TO_FILTER)

    def walk(start: Reg, step: Reg, length: int) -> list[Reg]:
        return list(itertools.accumulate(range(length - 1), lambda at, _: b.offset(at, type_, step), initial=start))

    with b.loop(0, count, lanes, carried=[b.splat(b.constant(type_, 0), lanes)] * checks) as loop:
        halves = []
        for row in walk(b.offset(source, type_, loop.index), row_stride, size):
            values = [b.load(type_, at, lanes) for at in walk(row, column_stride, size)]
            halves.append([_combination(coefficients, values) for coefficients in matrix])
        targets = iter(walk(b.offset(destination, type_, loop.index), count, len(matrix) ** 2))
        results = []
        for coefficients, column in itertools.product(matrix, zip(*halves, strict=True)):
            results.append(_combination(coefficients, column))
            b.store(results[-1], next(targets))
        loop.next = [functools.reduce(Reg.__add__, results) * 0 + carried for carried in loop.carried]
    if checks:
        b.store(loop.results[0], b.offset(destination, type_, count * len(matrix) ** 2))
    return b.function()
