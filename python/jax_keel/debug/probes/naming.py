"""What to call an op before a user: by the JAX function that the program called, and by where it did so."""

from __future__ import annotations

import ast
import functools
import linecache
import sys

import jax
import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.graph import Frame, Op, Source, Value


def called(source: Source) -> str:
    """Such as "cholesky", for any op of `jnp.linalg.cholesky(a)`. Empty for an operator.

    JAX keeps its own frames out of a module, so the name is read from the text of the call, if that is at hand.
    """
    name = _callee(source.frames[0]) if source.frames else None
    return source.primitive.rpartition(":")[2].lstrip("_") if name is None else name


@functools.lru_cache(maxsize=4096)
def _callee(frame: Frame) -> str | None:
    lines = [linecache.getline(frame.file, number).encode() for number in range(frame.line, frame.end_line + 1)]
    if not lines or not all(lines):
        return None
    text = b"".join([*lines[:-1], lines[-1][: frame.end_column]])[frame.column :]
    try:
        node = ast.parse(b"(" + text + b")", mode="eval").body
    except (SyntaxError, ValueError):
        # A statement such as `x += y`, or the tail of a chain of methods.
        return None
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name if _is_jax_function(name) else None
    return ""


def _is_jax_function(name: str) -> bool:
    """Any other name is a variable of the program's, which holds one."""
    modules = [module for key, module in list(sys.modules.items()) if key.startswith("jax.") and "._" not in key]
    return name in ("get", "set") or hasattr(jax.Array, name) or any(name in vars(x) for x in modules if x)


def name_of(label: str, source: Source) -> str:
    """An op that is all of the function, as "exponential" is of `exp`, keeps its own name."""
    name = called(source)
    return label if label.startswith(name) else name


def place_of(source: Source) -> str:
    """The user's line, and the innermost function of a library between that and the op."""
    return f"{source} ({source.library})" if source.library else str(source)


def stack_of(source: Source) -> tuple[str, ...]:
    """Outermost first, as Python prints one."""
    return tuple([f'File "{frame.file}", line {frame.line}, in {frame.function}' for frame in reversed(source.frames)])


def call_site(op: Op) -> Frame | None:
    """Equal for all the ops that one call of a JAX function stands for."""
    return op.source.frames[0] if op.source and op.source.frames else None


def literal(x: Value) -> np.ndarray | None:
    """The scalar constant that a value is, perhaps converted and spread."""
    x = x.behind(ops.BroadcastInDim, ops.Convert)
    return x.producer.value if isinstance(x.producer, ops.Constant) and x.size == 1 else None


def call_inputs(op: Op) -> tuple[list[Value], list[Op]]:
    """What the call that `op` belongs to computes it from, and the call's ops on the way.

    A literal counts only if it is a NaN that fills an array, such as one that is then written into.
    """
    site = call_site(op)
    inputs: dict[Value, None] = {}
    inside, pending = {op: None}, [(x, op) for x in reversed(op.operands)]
    while pending:
        x, reader = pending.pop()
        if (known := literal(x)) is not None:
            if np.isnan(known).any() and not isinstance(reader, (ops.Map, ops.BroadcastInDim)):
                inputs[x] = None
        elif site is None or isinstance(x.producer, ops.Constant) or call_site(x.producer) != site:
            inputs[x] = None
        elif x.producer not in inside:
            inside[x.producer] = None
            pending += [(operand, x.producer) for operand in reversed(x.producer.operands)]
    return list(inputs), list(inside)
