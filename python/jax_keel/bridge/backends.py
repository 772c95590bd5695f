"""JAX's table of backends: Keel beside the stock CPU or in its place, and which is the default."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax._src import xla_bridge

from jax_keel.errors import KeelError

PLATFORM = "keel"

_ENABLE_EARLIER = "Call jax_keel.enable(as_cpu=True) earlier, right after importing jax, or set JAX_KEEL_AS_CPU=1."

_stands_in = False
_is_started_by_name = False
# The stock client from before Keel stood in. The processes of a job can tell each other of their devices only once.
_retired: Any = None


def stands_in() -> bool:
    """Whether Keel is the `cpu` platform."""
    return _stands_in


def stand_in() -> None:
    global _stands_in
    _stands_in = True


def is_keel(client: Any) -> bool:
    return PLATFORM in getattr(client, "platform_version", "")


def keel_is_default() -> bool:
    return is_keel(xla_bridge.get_backend())


def is_named() -> bool:
    """Whether the program has asked for the keel platform."""
    return _is_started_by_name or PLATFORM in _listed()


def _listed() -> list[str]:
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    return platforms.split(",") if platforms else []


def running_client() -> Any:
    """Keel's client for the way that is active, under whichever name it was started. None if there is none yet."""
    platform = "cpu" if _stands_in else PLATFORM
    return next((x for x in list(xla_bridge._backends.values()) if x.platform == platform and is_keel(x)), None)


def client(platform: str) -> Any:
    """That platform's client, started now if JAX has left it out."""
    global _is_started_by_name
    if platform not in xla_bridge.backends():
        with xla_bridge._backend_lock:
            if platform not in xla_bridge._backends:
                _is_started_by_name |= platform == PLATFORM
                xla_bridge._backends[platform] = xla_bridge._init_backend(platform)
                xla_bridge._backend_errors.pop(platform, None)
    return xla_bridge._backends[platform]


def stock_client() -> Any:
    """XLA:CPU. While Keel stands in, JAX's table does not hold it."""
    return (_retired or _stock_aside()) if _stands_in else client("cpu")


@functools.cache
def _stock_aside() -> Any:
    return xla_bridge.make_cpu_client()


def start_when_named(canonicalize: Callable[[str], str], platform: str) -> str:
    """JAX passes a platform's name through here before it looks the client up.

    Keel starts unless `jax_platforms` leaves it out. JAX's callbacks need a `cpu`, also under `JAX_PLATFORMS=keel`.
    """
    if platform not in xla_bridge._backends and xla_bridge._backends:
        if platform == PLATFORM and (_stands_in or not _listed()):
            try:
                client(PLATFORM)
            except (RuntimeError, ValueError) as error:
                xla_bridge._backend_errors[PLATFORM] = str(error)
        elif platform == "cpu" and running_client():
            client("cpu")
    return canonicalize(platform)


def lowers_for_keel(keywords: Mapping[str, Any]) -> bool:
    """Given the keywords of a call of `lower_jaxpr_to_module`. An export for the CPU is the same as stock's."""
    platforms, backend = tuple(keywords["platforms"]), keywords["backend"]
    if PLATFORM in platforms:
        return True
    if not _stands_in or platforms != ("cpu",) or keywords["lowering_parameters"].for_export:
        return False
    if backend is not None and not is_keel(backend) and backend.platform_version == "cpu":
        raise KeelError(f"This program uses a stock CPU device from before Keel took its place. {_ENABLE_EARLIER}")
    return True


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


def retire_stock_cpu() -> None:
    """Has JAX start its backends anew, unless that would leave arrays behind."""
    global _retired
    if not xla_bridge.backends_are_initialized():
        return
    from jax.extend.backend import clear_backends

    jax.clear_caches()
    gc.collect()
    if count := sum(len(x.live_arrays()) for x in xla_bridge.backends().values()):
        raise KeelError(f"Keel cannot become the cpu platform now, since JAX holds {count} arrays. {_ENABLE_EARLIER}")
    if jax.process_count() > 1:
        _retired = xla_bridge._backends.get("cpu")
    clear_backends()
