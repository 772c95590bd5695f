"""`Lowered.cost_analysis`, which JAX leaves out for plugins. It describes the module alone, so the stock client can."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxlib import _jax

from jax_keel.bridge import backends, hooks


def install() -> None:
    hooks.wrap("jax._src.interpreters.pxla:MeshComputation.cost_analysis", _cost_analysis)


def _cost_analysis(stock: Callable[[Any], dict[str, float]], computation: Any) -> dict[str, float]:
    if not backends.is_keel(computation.compile_args["backend"]):
        return stock(computation)
    return _jax.hlo_module_cost_analysis(backends.stock_client(), computation.hlo().as_hlo_module())
