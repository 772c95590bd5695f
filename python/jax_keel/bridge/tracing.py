"""Gives a function's StableHLO to those who compile it themselves: `jit`, `sink` and `explain`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import core, pjit
from jax._src.interpreters import mlir
from jaxlib import _jax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax_keel import bridge
from jax_keel.bridge.backends import PLATFORM
from jax_keel.errors import KeelError


def serialize(module: ir.Module | bytes) -> bytes:
    """The module as jaxlib hands it to a plugin: CHLO expanded, as a portable artifact."""
    return _jax.mlir.serialize_portable_artifact(module, stablehlo.get_current_version(), True)


def lower(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[bytes, Any]:
    """The code that Keel's device would be given for this call, whatever the default device.

    Constants that the function closes over are in the code, not among its arguments.
    The second result is JAX's `Lowered`, which keeps the code's callbacks alive.
    """
    bridge.install()
    jitted: Any = function if hasattr(function, "trace") else jax.jit(function)
    lowered = jitted.trace(*arguments, **keywords).lower(
        lowering_platforms=(PLATFORM,), _private_parameters=mlir.LoweringParameters(hoist_constants_as_args=False)
    )
    return serialize(lowered.compiler_ir()), lowered


def unwrap_library_jit(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[Any, list[Any]] | None:
    """For a library's wrapper of `jax.jit`, such as `eqx.filter_jit` or `nnx.jit`: the call that it makes of that.

    It gives a jitted function, with the same donation, and its arguments. For any other function it gives None.
    """
    if not hasattr(function, "lower") or hasattr(function, "_jit_info"):
        return None
    leaves, tree = jax.tree.flatten((arguments, keywords))
    arrays = {at: x for at, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)}

    def call(traced: dict[int, Any]) -> None:
        arguments, keywords = tree.unflatten([traced.get(at, leaf) for at, leaf in enumerate(leaves)])
        function(*arguments, **keywords)

    closed = jax.make_jaxpr(call)(arrays)
    jaxpr = closed.jaxpr
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *arrays.values()), strict=True))
    calls = [equation for equation in jaxpr.eqns if equation.primitive is pjit.jit_p]
    if len(calls) != 1 or not all(isinstance(x, core.Literal) or x in known for x in calls[0].invars):
        raise KeelError(
            f"A {type(function).__name__} is not one call of jax.jit. Pass a jitted function that calls it."
        )
    parameters = calls[0].params

    def inner(*operands: Any) -> Any:
        return pjit.jit_p.bind(*operands, **parameters)

    inner.__name__ = parameters["name"]
    donated = [at for at, is_donated in enumerate(parameters["donated_invars"]) if is_donated]
    operands = [x.val if isinstance(x, core.Literal) else known[x] for x in calls[0].invars]
    return jax.jit(inner, donate_argnums=donated), operands


def flat_arguments(function: Callable[..., Any], lowered: Any, *arguments: Any, **keywords: Any) -> list[Any]:
    """What the code from `lower` takes after its tokens: the leaves that are neither static nor unused."""
    jitted: Any = function if hasattr(function, "trace") else jax.jit(function)
    _, leaves = pjit._infer_params(jitted._fun, jitted._jit_info, arguments, keywords)
    return [leaves[position] for position in sorted(lowered._lowering.compile_args["kept_var_idx"])]
