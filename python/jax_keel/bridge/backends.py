"""JAX's table of backends: the stock CPU client beside Keel's, and which is the default."""

from __future__ import annotations

from typing import Any

import jax
from jax._src import xla_bridge

PLATFORM = "keel"


def client(platform: str) -> Any:
    """That platform's client, started now if `JAX_PLATFORMS` left it out."""
    if platform not in xla_bridge.backends():
        with xla_bridge._backend_lock:
            if platform not in xla_bridge._backends:
                xla_bridge._backends[platform] = xla_bridge._init_backend(platform)
                xla_bridge._backend_errors.pop(platform, None)
    return xla_bridge._backends[platform]


def keep_cpu_backend() -> None:
    """JAX's callbacks and Keel's fallback need the stock client, also under `JAX_PLATFORMS=keel`."""
    platforms = (jax.config.jax_platforms or "").split(",")  # type: ignore[attr-defined]
    if PLATFORM in platforms and "cpu" not in platforms:
        jax.config.update("jax_platforms", ",".join((*platforms, "cpu")))


def is_registered() -> bool:
    """Whether JAX has found the plugin through its entry point, or been given it."""
    xla_bridge._discover_and_register_pjrt_plugins()
    return PLATFORM in xla_bridge._backend_factories


def make_default() -> None:
    keel = client(PLATFORM)
    if xla_bridge._default_backend is not keel:
        xla_bridge._default_backend = keel
        # Functions that were already jitted remember the old default.
        xla_bridge.get_backend.cache_clear()
        jax.clear_caches()
