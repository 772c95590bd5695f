"""Makes several thin products with one matrix in one pass over it, block by block, while each block is in cache.

    f(x @ w) @ x    becomes    sum(f(block @ w) @ block for block in x)

That is a regression's gradient, and a step of least squares or of BiCG. The rows must stay independent from the first
product to the last. A fold over the rows gives a part in each block, and the parts are folded afterwards.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import islice

from jax_keel.ir import ops
from jax_keel.ir.decisions import Declined
from jax_keel.ir.dtypes import F32, F64, I32
from jax_keel.ir.editing import list_new_ops, remove_dead, substitute
from jax_keel.ir.graph import Graph, Op, Value, collect
from jax_keel.machine.costs import TYPICAL_VECTOR_BYTES
from jax_keel.passes.layout.encodings import MOST_COLUMNS
from jax_keel.passes.loops.cutting import Cutter

# A block stays in the second cache. Of a matrix of over MOST_BLOCKS such blocks it need only stay in the third.
BLOCK_BYTES, MOST_BLOCKS, LARGEST_BLOCK_BYTES = 256 << 10, 32, 2 << 20
# A smaller matrix stays in the third cache by itself, and its products run as fast one after the other.
LEAST_BYTES, LEAST_BLOCKS = 16 << 20, 4
# But the kernels of a table that is stored by columns are as fast in blocks, and the threads then meet only once.
LEAST_TABLE_BYTES = 256 << 10
# With fewer rows in a block, the parts would be a second matrix. A block of columns needs twice as many to prefetch.
LEAST_ROWS = 32
# A product with more vectors than this is bound by arithmetic.
MOST_VECTORS = 4
# How far the search for the last product goes.
MAX_SPAN = 256


@dataclass
class _Chain:
    matrix: Value
    # The axis at which each value is cut, and for each op inside that of each operand.
    axes: dict[Value, int]
    cuts: dict[Op, list[int | None]] = field(default_factory=dict)
    # The ops that wait for the whole region, and all values that do.
    after: list[Op] = field(default_factory=list)
    late: set[Value] = field(default_factory=set)


def share_passes(graph: Graph) -> Graph:
    pending = [graph]
    for body in pending:
        # A parallel region has taken the cores already.
        pending += [region for op in body.ops if isinstance(op, (ops.While, ops.Case)) for region in op.regions]
        products: dict[Value, list[ops.Dot]] = {}
        for op in body.ops:
            if isinstance(op, ops.Dot) and (matrix := _matrix_of(op)):
                products.setdefault(matrix, []).append(op)
        for matrix, (first, *others) in products.items():
            # An earlier region may have taken them, or have replaced the matrix.
            if others and first in body.ops and matrix in first.operands:
                _share(body, matrix, first, others)
    return graph


def _matrix_of(dot: ops.Dot) -> Value | None:
    slot = int(dot.operands[1].size > dot.operands[0].size)
    matrix, side = dot.operands[slot], dot.sides[slot]
    if matrix.rank != 2 or side.batch or len(side.contracting) != 1:
        return None
    is_table = matrix.shape[0] <= min(MOST_COLUMNS, matrix.shape[1] // 4)
    if matrix.nbytes < (LEAST_TABLE_BYTES if is_table else LEAST_BYTES):
        return None
    is_thin = dot.operands[1 - slot].size <= MOST_VECTORS * dot.sizes.depth
    # The parts of a narrower sum would be rounded.
    return matrix if is_thin and dot.result.dtype in (F32, F64) else None


def _share(graph: Graph, matrix: Value, first: ops.Dot, others: list[ops.Dot]) -> None:
    start = graph.ops.index(first)
    for axis in (0, 1):
        if not (length := _block_length(matrix, axis)):
            continue
        chain, end = _follow(graph.ops, start, matrix, axis)
        if first in chain.cuts and any(other in chain.cuts for other in others):
            moved = {*chain.cuts, *chain.after}
            graph.ops[start:end] = [op for op in graph.ops[start:end] if op not in moved] + chain.after
            read = {x for op in graph.ops for x in op.operands}.union(graph.results)
            outputs = [x for op in chain.cuts for x in op.results if x in read]
            substitute(graph, dict(zip(outputs, _in_blocks(chain, length, outputs), strict=True)))
            list_new_ops(graph)
            remove_dead(graph)
            return
    Declined("one pass over the matrix", "its rows are too long, or mix between the products").note(first)


def _block_length(matrix: Value, axis: int) -> int | None:
    """Best one that leaves no rest. A block of columns starts at a whole vector, and few blocks come in pairs."""
    extent, least = matrix.shape[axis], LEAST_ROWS * (1 + axis)
    each, unit = matrix.nbytes // extent, TYPICAL_VECTOR_BYTES // matrix.dtype.size if axis else 1
    wanted = max(BLOCK_BYTES // each, min(extent // MOST_BLOCKS, LARGEST_BLOCK_BYTES // each), least)
    if least * each > 2 * LARGEST_BLOCK_BYTES or LEAST_BLOCKS * least > extent:
        return None
    best = max(extent // wanted, LEAST_BLOCKS)
    counts = [n for n in range(max(best * 2 // 3 + 1, LEAST_BLOCKS), 2 * best + 1) if n % 2 == 0 or n > 12]
    count = min(counts, key=lambda count: (extent % (count * unit) > 0, abs(count - best)))
    return max(extent // (count * unit), 1) * unit


def _follow(order: list[Op], start: int, matrix: Value, axis: int) -> tuple[_Chain, int]:
    """Also gives the position after the last op inside."""
    chain, end = _Chain(matrix, {matrix: axis}), start
    waiting: list[Op] = []
    for position, op in enumerate(islice(order, start, start + MAX_SPAN), start):
        if op.has_effect or isinstance(op, ops.Barrier):
            break
        is_product = isinstance(op, ops.Dot) and _matrix_of(op) is matrix
        is_reader = any(x in chain.axes and x is not matrix for x in op.operands)
        if not chain.late.isdisjoint(op.operands) or ((is_product or is_reader) and not _take(chain, op)):
            waiting.append(op)
            chain.late.update(op.results)
        elif is_product or is_reader:
            chain.after, waiting, end = chain.after + waiting, [], position + 1
    return chain, end


def _take(chain: _Chain, op: Op) -> bool:
    """Puts an op inside, if it keeps the rows apart or folds them, and makes nothing of the matrix's size."""
    if not isinstance(op, (ops.Map, ops.StridedView, ops.Fold)) or MOST_VECTORS * op.result.size > chain.matrix.size:
        return False
    known = {slot: chain.axes[x] for slot, x in enumerate(op.operands) if x in chain.axes}
    slot, own = next(iter(known.items()))
    *cuts, axis = op.axis_map().follow(slot, own) or _folded(op, slot, own) or [None]
    if not cuts or any(cuts[slot] != own for slot, own in known.items()):
        return False
    chain.cuts[op] = cuts
    if axis is None:
        chain.late.update(op.results)
    else:
        chain.axes.update(dict.fromkeys(op.results, axis))
    return True


def _folded(op: Op, slot: int, own: int) -> list[int | None] | None:
    """Like `AxisMap.follow`, for an axis that is folded away by a combiner whose parts can be combined in any order."""
    if isinstance(op, ops.Dot) and own in op.sides[slot].contracting and op.result.dtype in (F32, F64):
        return [*[side.contracting[op.sides[slot].contracting.index(own)] for side in op.sides], None]
    if isinstance(op, ops.Reduce) and own in op.dimensions and not op.in_order and op.result.dtype in (F32, F64):
        # Each block starts from the initial value.
        if op.combiner in ("maximum", "minimum") or (op.combiner == "add" and ops.splat_value(op.operands[1]) == 0):
            return [own, None, None]
    return None


def _block(chain: _Chain, outputs: list[Value], length: int) -> tuple[Graph, list[Value]]:
    """A region that takes the first row and then the values that are given with it. A part has a new first axis."""
    cutter = Cutter(Value(I32, ()), length)
    for op, cuts in chain.cuts.items():
        cutter.copy(op, cuts, chain.axes.get(op.result))
    parts = [cutter.inner[x] if x in chain.axes else ops.reshape(cutter.inner[x], (1, *x.shape)) for x in outputs]
    return collect([cutter.offset, *cutter.inputs.values()], parts), list(cutter.inputs)


def _in_blocks(chain: _Chain, length: int, outputs: list[Value]) -> list[Value]:
    count, rest = divmod(chain.matrix.shape[chain.axes[chain.matrix]], length)
    block, inputs = _block(chain, outputs, length)
    region = ops.build(
        [x.type for x in block.parameters],
        lambda number, *given: block.copy_into([], [ops.Multiply.of(number, ops.index(length)), *given]),
    )
    axes = tuple([chain.axes.get(x, 0) for x in outputs])
    types = [
        (part.dtype, tuple([n * (count if k == axis else 1) for k, n in enumerate(part.shape)]))
        for part, axis in zip(block.results, axes, strict=True)
    ]
    wholes = ops.Parallel(inputs, types, [region], next(iter(chain.cuts)).source, count=count, axes=axes).results
    if rest:
        block, inputs = _block(chain, outputs, rest)
        lasts = block.copy_into([], [ops.index(count * length), *inputs])
        wholes = [ops.concatenate(pair, axis) for *pair, axis in zip(wholes, lasts, axes, strict=True)]
    return [whole if x in chain.axes else _fold_parts(x.producer, whole) for x, whole in zip(outputs, wholes)]


def _fold_parts(fold: Op, parts: Value) -> Value:
    assert isinstance(fold, ops.Fold) and fold.combiner
    return ops.reduce(parts, (0,), fold.combiner, fold.operands[1] if isinstance(fold, ops.Reduce) else None)
