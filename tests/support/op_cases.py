"""Instances of each op that a kernel can hold, for a given element type and shape.

A case is `make(new, dtype, shape)`. It asks `new` for its operands, and gives the op or one of its results. `shape` has
three axes, and a result should have it if it can. The op must treat each position along the first axis alike, so that
a batch can run along it. A map that has no attributes needs no entry.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_keel.errors import KeelError
from jax_keel.ir import dtypes, ops, regions, verifier
from jax_keel.ir.dtypes import BF16, BOOL, C64, F32, I32, U8, U32, Kind
from jax_keel.ir.graph import Op, Source, Value
from support.maps import map_kernel

# One of each kind, and a float that is computed in a wider type.
DTYPES = (BOOL, I32, U8, F32, BF16, C64)


def numbers(random, dtype, shape):
    """Half are small and positive, so that each function meets its domain and each shift keeps some bits."""
    is_tame = random.random(shape) < 0.5
    if dtype is BOOL:
        return is_tame
    if dtype.is_integer:
        return np.where(is_tame, random.integers(0, 8, shape), random.integers(-300, 300, shape))
    real = np.where(is_tame, random.uniform(0.1, 0.9, shape), random.uniform(-3, 3, shape))
    return real + 1j * random.uniform(-1, 1, shape) if dtype.is_complex else real


def everywhere(random, dtype, shape):
    return np.ones(shape)


def _starts(random, dtype, shape):
    """Some are out of range."""
    return random.integers(-1, 5, shape) if shape else np.array(1)


def _definite(random, dtype, shape):
    noise = random.uniform(-0.3, 0.3, shape)
    return noise + noise.swapaxes(-1, -2) + 4 * np.eye(shape[-1])


def _pivoted(random, dtype, shape):
    return np.roll(_definite(random, dtype, shape), 1, -2)


class Inputs:
    """Hands out parameters. Those of one description are one, so that cases share them."""

    def __init__(self):
        self.parameters = {}

    def __call__(self, dtype, shape, slot=0, fill=numbers):
        return self.parameters.setdefault((dtype, tuple(shape), slot, fill), Value(dtype, tuple(shape)))

    def arrays(self):
        random = np.random.default_rng(0)
        return [np.asarray(fill(random, dtype, shape)).astype(dtype.numpy) for dtype, shape, _, fill in self.parameters]


def _plain_map(kind, new, dtype, shape):
    return kind([new(dtype, shape, slot) for slot in range(kind.arity)])


def _compare(direction, total_order, new, dtype, shape):
    if dtype.is_float or not total_order:
        return ops.compare(direction, new(dtype, shape), new(dtype, shape, 1), total_order=total_order)


def _convert(to, new, dtype, shape):
    return None if to is dtype else ops.convert(new(dtype, shape), to)


def _bitcast(new, dtype, shape):
    if dtype is not BOOL and not dtype.is_complex:
        return ops.bitcast_convert(new(dtype, shape), dtypes.integer(dtype.bits, signed=dtype.kind is not Kind.SIGNED))


def _reduce_precision(new, dtype, shape):
    return ops.ReducePrecision([new(dtype, shape)], exponent_bits=3, mantissa_bits=2) if dtype.is_float else None


def _longer(shape, more):
    return (*shape[:2], shape[2] + more)


def _swapped(shape):
    return shape[0], shape[2], shape[1]


def _pad(new, dtype, shape):
    inner = (shape[2] + 1) // 2
    x = new(dtype, (shape[0], shape[1] + 1, inner))
    return ops.pad(x, new(dtype, ()), (0, -1, 1), (0, 0, shape[2] - 2 * inner), (0, 0, 1))


def _corner(new):
    return [ops.index(0), new(I32, (), 0, _starts), new(I32, (), 1, _starts)]


def _gather(new, dtype, shape):
    x, indices = new(dtype, (shape[0], 4, shape[2])), new(I32, shape[:2], 0, _starts)
    axes = dict(offset_dims=[2], collapsed_slice_dims=[1], start_index_map=[1])
    batch = dict(operand_batching_dims=[0], start_indices_batching_dims=[0])
    return ops.gather(x, indices, slice_sizes=(1, 1, shape[2]), index_vector_dim=2, **axes, **batch)


# Each row of the updates goes to a row of its own member of the batch.
BY_ROWS = dict(
    update_window_dims=(2,),
    inserted_window_dims=(1,),
    scatter_dims_to_operand_dims=(1,),
    index_vector_dim=2,
    input_batching_dims=(0,),
    scatter_indices_batching_dims=(0,),
)


def _for(dtype, combiner):
    return regions.LOGICAL.get(combiner, combiner) if dtype is BOOL else combiner


def _scatter(combiner, new, dtype, shape):
    operands = new(dtype, shape), new(I32, (shape[0], 3), 0, _starts), new(dtype, (shape[0], 3, shape[2]), 1)
    return ops.scatter(*operands, _for(dtype, combiner), **BY_ROWS)


def _reduce(combiner, steps, new, dtype, shape):
    return ops.reduce(new(dtype, (*shape, steps)), [3], _for(dtype, combiner), new(dtype, ()))


def _cumulative(combiner, reverse, new, dtype, shape):
    combiner = _for(dtype, combiner)
    region = ops.combiner_region(combiner, dtype)
    return ops.Cumulative([new(dtype, shape)], None, [region], dimension=2, reverse=reverse, combiner=combiner)


def _sort(new, dtype, shape):
    comparator = ops.build([(dtype, ())] * 2, functools.partial(ops.compare, "GT"))
    return ops.Sort([new(dtype, shape)], None, [comparator], dimension=2)


def _dot(depth, new, dtype, shape):
    x, y = new(dtype, (*shape[:2], depth)), new(dtype, (shape[0], depth, shape[2]), 1)
    return ops.dot_general(x, y, ([2], [1]), ([0], [0]))


def _square(new, dtype, shape, fill):
    return new(dtype, (shape[0], shape[2], shape[2]), 0, fill)


def _solve(new, dtype, shape):
    flags = dict(left_side=False, lower=True, unit_diagonal=False, transpose_a="TRANSPOSE")
    return ops.TriangularSolve([_square(new, dtype, shape, _definite), new(dtype, shape)], **flags)


def repeat(trips, carries, invariants, step):
    """`step` takes the carries and the invariants. The loop's first result is its counter."""
    operands = [ops.index(0), *carries, *invariants]
    types = [x.type for x in operands]
    condition = ops.build(types, lambda i, *_: ops.compare("LT", i, ops.index(trips)))
    body = ops.build(types, lambda i, *rest: [ops.Add.of(i, ops.index(1)), *step(*rest)])
    return ops.While(operands, None, [condition, body], trip_count=trips)


def _while(new, dtype, shape):
    return repeat(3, [new(dtype, shape)], [new(dtype, shape, 1)], lambda x, y: [ops.Add.of(ops.reverse(x, [2]), y)])


def _case(new, dtype, shape):
    branches = [ops.build([(dtype, shape)] * 2, kind.of) for kind in (ops.Add, ops.Multiply, ops.Subtract)]
    return ops.Case([new(I32, (), 0, _starts), new(dtype, shape), new(dtype, shape, 1)], None, branches)


def _each(function, *variants):
    return [functools.partial(function, *variant) for variant in variants]


_MAKERS = {
    ops.Compare: _each(_compare, *[(x, False) for x in ("EQ", "NE", "LT", "LE", "GT", "GE")], ("LT", True)),
    ops.Select: [lambda new, t, shape: ops.select(new(BOOL, shape, 2), new(t, shape), new(t, shape, 1))],
    ops.Convert: _each(_convert, *[(dtype,) for dtype in DTYPES]),
    ops.BitcastConvert: [_bitcast],
    ops.ReducePrecision: [_reduce_precision],
    ops.Complex: [lambda new, t, shape: _plain_map(ops.Complex, new, t, shape) if t is F32 else None],
    ops.NextAfter: [lambda new, t, shape: _plain_map(ops.NextAfter, new, t, shape) if t is F32 else None],
    ops.Threefry2x32: [lambda new, t, shape: _plain_map(ops.Threefry2x32, new, U32, shape) if t is U8 else None],
    ops.Constant: [lambda new, t, shape: ops.constant(2, t), lambda new, t, shape: ops.constant([[2, 0, 7]], t)],
    ops.Iota: [lambda new, t, shape: None if t is BOOL else ops.iota(t, shape, 2)],
    ops.Reshape: [lambda new, t, shape: ops.reshape(new(t, _swapped(shape) + (1,)), shape)],
    ops.Transpose: [lambda new, t, shape: ops.transpose(new(t, _swapped(shape)), (0, 2, 1))],
    ops.Pack: [lambda new, t, shape: ops.pack(new(t, _swapped(shape)), ops.Encoding((0, 2, 1)))],
    ops.BroadcastInDim: [lambda new, t, shape: ops.broadcast_in_dim(new(t, shape[:2]), shape, (0, 1))],
    ops.Slice: [lambda new, t, shape: ops.slice_axis(new(t, _longer(shape, shape[2])), 2, 1, 2 * shape[2], 2)],
    ops.Reverse: [lambda new, t, shape: ops.reverse(new(t, shape), (1, 2))],
    ops.Windows: [
        lambda new, t, shape: ops.windows(new(t, (shape[0], shape[1] + 2 * shape[2] - 2)), [1], shape[2:], [1], [2])
    ],
    ops.Pad: [_pad],
    ops.Concatenate: [lambda new, t, shape: ops.concatenate([new(t, (*shape[:2], n)) for n in (1, shape[2] - 1)], 2)],
    ops.DynamicSlice: [lambda new, t, shape: ops.dynamic_slice(new(t, _longer(shape, 2)), _corner(new), shape)],
    ops.DynamicUpdateSlice: [
        lambda new, t, shape: ops.dynamic_update_slice(new(t, shape), new(t, _longer(shape, -1), 1), _corner(new))
    ],
    ops.Gather: [_gather],
    ops.Scatter: _each(_scatter, ("add",), ("assign",)),
    ops.Reduce: _each(_reduce, ("maximum", 3), ("add", 5)),
    ops.Cumulative: _each(_cumulative, ("add", False), ("minimum", True)),
    ops.Sort: [_sort],
    ops.Dot: _each(_dot, (3,)),
    # Selection turns these dots into contractions.
    ops.Contraction: _each(_dot, (3,), (37,)),
    ops.FactorLU: [lambda new, t, shape: ops.FactorLU([_square(new, t, shape, _pivoted)])],
    ops.FactorCholesky: [lambda new, t, shape: ops.FactorCholesky([_square(new, t, shape, _definite)], lower=True)],
    ops.TriangularSolve: [_solve],
    ops.While: [_while],
    ops.Case: [_case],
    ops.Barrier: [lambda new, t, shape: ops.Barrier([new(t, shape)])],
}

# Every op that the verifier lets into some kernel.
KINDS = [x for x in vars(ops).values() if isinstance(x, type) and issubclass(x, verifier._IN_REGISTERS) and x.name]


class Case(NamedTuple):
    label: str
    kind: type[Op]
    dtype: dtypes.DType
    make: Callable

    def build(self, new, shape):
        """The op, marked so that `is_in` finds its copies. None if it does not take the type."""
        made = self.make(new, self.dtype, shape)
        op = made.producer if isinstance(made, Value) else made
        if op is not None:
            op.source = Source(self.label)
        return op

    def is_in(self, graph):
        return any(type(op) is self.kind and op.source == Source(self.label) for op in graph.walk())


def _is_defined(case):
    op = case.build(Inputs(), (2, 2, 3))
    if op is None or not op.is_valid():
        return False
    try:
        # Only the table of meanings knows which types a plain map takes.
        return case.kind in _MAKERS or bool(map_kernel([op], 1, 1))
    except KeelError:
        return False


@functools.cache
def cases(kind, dtype):
    is_plain = issubclass(kind, ops.Map) and not kind.fields
    makers = _MAKERS.get(kind, _each(_plain_map, (kind,)) if is_plain else [])
    listed = [Case(f"{kind.__name__} case {n} of {dtype}", kind, dtype, make) for n, make in enumerate(makers)]
    return list(filter(_is_defined, listed))
