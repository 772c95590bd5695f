"""Gives a function's StableHLO to those who compile it themselves: `jit`, `sink` and `explain`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax._src import pjit
from jax._src.interpreters import mlir
from jaxlib import _jax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax_keel import bridge
from jax_keel.bridge.backends import PLATFORM


def serialize(module: ir.Module) -> bytes:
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


def flat_arguments(function: Callable[..., Any], lowered: Any, *arguments: Any, **keywords: Any) -> list[Any]:
    """What the code from `lower` takes after its tokens: the leaves that are neither static nor unused."""
    jitted: Any = function if hasattr(function, "trace") else jax.jit(function)
    _, leaves = pjit._infer_params(jitted._fun, jitted._jit_info, arguments, keywords)
    return [leaves[position] for position in sorted(lowered._lowering.compile_args["kept_var_idx"])]
