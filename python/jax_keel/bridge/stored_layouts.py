"""JAX pickles an executable's layouts beside it. Those from Keel 0.1.0 give each sub-byte element a byte.

Keel compiles such an executable again, for packed arrays, which JAX would refuse for their layout.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax_keel.bridge import backends, hooks
from jax_keel.ir import dtypes


def install() -> None:
    hooks.wrap("jax._src.interpreters.pxla:UnloadedMeshExecutable.load", _load)


def _load(stock: Callable[[Any], Any], unloaded: Any) -> Any:
    if backends.is_keel(unloaded.backend):
        unloaded.xla_in_layouts = list(map(_packed, unloaded.xla_in_layouts, unloaded.input_avals))
        unloaded.dispatch_in_layouts = list(map(_packed, unloaded.dispatch_in_layouts, unloaded.input_avals))
        unloaded.xla_out_layouts = list(map(_packed, unloaded.xla_out_layouts, unloaded.output_avals))
    return stock(unloaded)


def _packed(layout: Any, aval: Any) -> Any:
    dtype = dtypes.ALL.get(str(getattr(aval, "dtype", "")))
    if layout is None or dtype is None or dtype.per_byte == 1:
        return layout
    return type(layout)(layout.major_to_minor, layout.tiling, dtype.bits)
