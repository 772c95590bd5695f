"""`Lowered.cost_analysis`, which JAX leaves out for plugins. It describes the module alone, so the stock client can."""

from __future__ import annotations

import functools
from typing import Any

from jax._src.interpreters import pxla
from jaxlib import _jax

from jax_keel.bridge import backends


@functools.cache
def install() -> None:
    stock = pxla.MeshComputation.cost_analysis

    @functools.wraps(stock)
    def cost_analysis(computation: Any) -> dict[str, float]:
        if getattr(computation.compile_args["backend"], "platform", None) != backends.PLATFORM:
            return stock(computation)
        return _jax.hlo_module_cost_analysis(backends.client("cpu"), computation.hlo().as_hlo_module())

    pxla.MeshComputation.cost_analysis = cost_analysis  # type: ignore[assignment,method-assign]
