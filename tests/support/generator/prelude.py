"""The names that a generated program's source can use: `from support.generator.prelude import *` runs one."""

import jax  # noqa: F401
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.interpreters import mlir
from jax.experimental.sparse import BCSR
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from ml_dtypes import bfloat16  # noqa: F401
from numpy import float16, float32, float64, inf, nan  # noqa: F401

from numpy import int8, int16, int32, int64, uint8, uint16, uint32, uint64  # noqa: F401  # isort: skip


def data(kind, shape, dtype, seed, extent=0):
    """Kinds of index lie along an axis of this `extent`."""
    rng, dtype = np.random.default_rng(seed), jnp.dtype(dtype)
    if kind == "indices":
        return rng.integers(0 if dtype.kind == "u" else -2, extent + 2, shape).astype(dtype)
    if kind == "distinct indices":
        return np.resize(rng.permutation(extent), shape).astype(dtype)
    if kind == "codes":
        return rng.integers(1 << jax.dtypes.itemsize_bits(dtype), size=shape, dtype=uint8).view(dtype)
    if dtype.kind == "c":
        return (data(kind, shape, "float32", seed) + 1j * data("whole", shape, "float32", seed + 1)).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < rng.choice([0.1, 0.5, 0.9]))
    if dtype.kind in "iu":
        numbers = rng.integers(0 if dtype.kind == "u" else -3, 4, shape).astype(dtype)
        edges = [np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max // 2 + 1, 8 * dtype.itemsize]
        if kind == "real":
            numbers = rng.integers(*edges[:2], shape, dtype, endpoint=True)
    else:
        numbers = rng.standard_normal(shape) if kind == "real" else rng.integers(-3, 4, shape).astype(float)
        edges = [nan, inf, -inf, -0.0, -0.0, -0.0]
    if kind == "special":
        share = rng.choice([0.3, 2 / max(np.size(numbers), 4)])
        numbers = np.where(rng.random(shape) < share, rng.choice(np.array(edges, numbers.dtype), shape), numbers)
    elif kind == "zeros":
        numbers = numbers * (rng.random(shape) < 0.2)
    return np.asarray(numbers).astype(dtype)


def fit(x, shape, dtype):
    """As many of the elements as the shape holds, repeated if need be."""
    flat, size = lax.reshape(x, (x.size,)), int(np.prod(shape))
    if x.size < size:
        flat = lax.reshape(lax.broadcast(flat, (copies := -(-size // x.size),)), (copies * x.size,))
    return lax.convert_element_type(lax.reshape(lax.slice(flat, (0,), (size,)), shape), dtype)


def sparse_rows(values, rows, columns):
    """A matrix with these entries, in rows of uneven length."""
    rng = np.random.default_rng(values.size)
    starts = np.sort(np.concatenate([[0, values.size], rng.integers(values.size, size=rows - 1)])).astype(int32)
    return BCSR((values, rng.integers(columns, size=values.size, dtype=int32), starts), shape=(rows, columns))


def first_nonzero(x, y):
    """Associative, with 0 as its identity, but not commutative."""
    return lax.select(x != 0, x, y)


def reflected(a):
    """The adjoint of the matrix's own Q, times its square."""
    factors, taus = jnp.linalg.qr(a, "raw")
    return lax.linalg.ormqr(factors.mT, taus, a * a, transpose=True)


def dominant(a):
    """A square matrix whose diagonal outweighs the rest, so that it is far from singular."""
    return lax.clamp(a.dtype.type(-1), a, a.dtype.type(1)) + np.eye(a.shape[-1], dtype=a.dtype) * (2 * a.shape[-1])


_text = Primitive("stablehlo_text")
_text.def_abstract_eval(lambda *_, text, shape, dtype: jax.core.ShapedArray(shape, jnp.dtype(dtype)))


def _lower_text(ctx, *operands, text, shape, dtype):
    result = ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(dtype))
    types = {f"T{n}": x.type for n, x in enumerate(operands)} | {"R": result, "E": result.element_type}
    parameters = ", ".join(f"%x{n}: {x.type}" for n, x in enumerate(operands))
    for name, type_ in types.items():
        text = text.replace(f"${name}", str(type_))
    module = ir.Module.parse(f"func.func @main({parameters}) -> {result} {{ {text}\n return %r : {result} }}")
    callee = mlir.merge_mlir_modules(ctx.module_context.module, "text", module, ctx.module_context.symbol_table)
    return ir.Operation.create("func.call", [result], operands, {"callee": ir.FlatSymbolRefAttr.get(callee)}).results


mlir.register_lowering(_text, _lower_text)


def stablehlo(text, shape, dtype, *operands):
    """Ops that JAX never writes. They read %x0, %x1, ... of types $T0, $T1, ..., and give %r of type $R, made of $E."""
    return _text.bind(*operands, text=text, shape=shape, dtype=jnp.dtype(dtype))
