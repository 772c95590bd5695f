"""The arithmetic and the traffic of one task. Algorithms count as the textbook's, whatever a handler does."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from jax_keel.ir import dtypes, ops
from jax_keel.ir.graph import Graph, Op, Uses, Value
from jax_keel.plan.layout import Step

# The mean trips of loops of unknown length, by `loop_key`.
Trips = Mapping[object, float]

# For a real matrix whose longer side is m and whose shorter is n, after Golub and Van Loan's "Matrix Computations".
# A pair is without and with the vectors. The keys are Keel's names and LAPACK's.
_FACTORISATIONS = {
    "cholesky potrf": lambda m, n: n**3 / 3,
    "lu getrf": lambda m, n: m * n * n - n**3 / 3,
    "qr geqrf geqp3": lambda m, n: 2 * m * n * n - 2 * n**3 / 3,
    "sytrd hetrd": lambda m, n: 4 * n**3 / 3,
    "gehrd": lambda m, n: 10 * n**3 / 3,
    "eigenvalues syevd heevd": lambda m, n: (4 * n**3 / 3, 9 * n**3),
    "singular_values gesdd gesvd": lambda m, n: (4 * m * n * n - 4 * n**3 / 3, 6 * m * n * n + 20 * n**3),
    "geev gees": lambda m, n: (10 * n**3, 25 * n**3),
}
# For each element of the result.
_APPLICATIONS = {
    "triangular_solve trsm": lambda m, n: n,
    "multiply_by_q orgqr ungqr ormqr unmqr": lambda m, n: 4 * n - 2 * n * n / m,
    "gtsv": lambda m, n: 8,
}
_ROUTINE = re.compile(r"(?:lapack_[sdcz]|keel_|factor_)?(\w+?)(?:_ffi)?")
_WINDOWS = (ops.Gather, ops.DynamicSlice, ops.Slice)


def loop_key(loop: Op) -> object:
    """Equal for one loop of a module in all its compilations."""
    return getattr(loop.source, "path", None)


def flops(step: Step, trips: Trips) -> int:
    """A loop of unknown length that `trips` lacks counts once."""
    op = step.op
    if step.is_copy:
        return 0
    if isinstance(op, ops.RegisterFusion):
        return round(_graph_flops(op.regions[0], trips))
    return op.kernel.flops if isinstance(op, ops.Fusion) else round(_routine_flops(op))


def _graph_flops(graph: Graph, trips: Trips) -> float:
    total = 0.0
    for op in graph.ops:
        if isinstance(op, ops.Control):
            runs = op.trips_or(trips.get(loop_key(op), 1)) if isinstance(op, ops.While) else 1
            total += runs * max([_graph_flops(region, trips) for region in op.regions])
        else:
            total += _routine_flops(op) if isinstance(op, ops.LinearAlgebra) else op.flops
    return total


def _routine_flops(op: Op) -> float:
    """Zero for a handler that Keel does not know."""
    match = _ROUTINE.fullmatch(op.label)
    if not match or not op.operands or not op.results or not op.operand.size:
        return 0
    name, given, config = match[1], op.operand, getattr(op, "backend_config", {})
    if name == "fft":
        return _fft_flops(op)
    scale = 4 if given.dtype.is_complex else 1
    if name == "csr_product":
        return scale * 2 * given.size * op.result.size / op.result.shape[0]
    m, n = max(given.shape[-2:], default=1), min(given.shape[-2:], default=1)
    for names, each in _APPLICATIONS.items():
        if name in names.split():
            return scale * each(m, n) * (op.operands[-1] if name == "gtsv" else op.result).size
    for names, formula in _FACTORISATIONS.items():
        if name in names.split():
            count = formula(m, n)
            if isinstance(count, tuple):
                modes = [config[key] for key in ("mode", "compute_left", "compute_right") if key in config]
                count = count[any(mode != ord("N") for mode in modes)]
            return scale * count * given.size / (m * n)
    return 0


def _fft_flops(call: Op) -> float:
    """5 N log2 N for each transform, and half of that if it is of real numbers."""
    assert isinstance(call, ops.CustomCall)
    whole = max(call.operand, call.result, key=lambda x: x.size)
    levels = sum([math.log2(whole.shape[axis]) for axis in call.backend_config["axes"]])
    return (5 if whole.dtype.is_complex else 2.5) * whole.size * levels


def is_double(step: Step) -> bool:
    """Whether it works mostly on 64-bit floats, of which a vector holds half as many."""
    largest = max((x.value for x in (*step.inputs, *step.outputs)), key=lambda x: x.nbytes, default=None)
    return largest is not None and dtypes.component(largest.dtype) is dtypes.F64


def bytes_moved(step: Step) -> int:
    """Of an array that a kernel indexes into, only what it takes or puts counts."""
    op = step.op
    if step.is_copy or not isinstance(op, ops.Fusion):
        return sum([place.value.nbytes for place in (*step.inputs, *step.outputs)])
    if op.family == "blank":
        return 0
    region = op.regions[0]
    uses = region.uses()
    return sum([_bytes_read(x, uses) for x in region.parameters]) + sum(map(_bytes_written, region.results))


def _bytes_read(x: Value, uses: Uses) -> int:
    total = x.nbytes if uses.is_returned(x) else 0
    for reader in set(uses[x]):
        if isinstance(reader, (ops.Reshape, ops.Transpose)):
            total += _bytes_read(reader.result, uses)
        elif isinstance(reader, ops.Unpack):
            total += -(-_bytes_read(reader.result, uses) // reader.result.dtype.per_byte)
        elif reader.operand is not x or x in reader.operands[1:]:
            return x.nbytes
        elif isinstance(reader, _WINDOWS):
            total += reader.result.nbytes
        elif isinstance(reader, ops.Scatter):
            total += reader.operands[-1].nbytes
        elif not isinstance(reader, ops.DynamicUpdateSlice):
            return x.nbytes
    return min(total, x.nbytes)


def _bytes_written(x: Value) -> int:
    op = x.producer
    part = (
        op.operands[1]
        if isinstance(op, ops.DynamicUpdateSlice)
        else op.operands[-1]
        if isinstance(op, ops.Scatter)
        else x
    )
    return min(part.nbytes, x.nbytes)
