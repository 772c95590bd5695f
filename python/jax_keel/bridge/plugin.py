"""Registers the PJRT plugin with JAX."""

from collections.abc import Callable
from typing import Any

from jax._src import distributed, xla_bridge
from jax._src.lib import _profiler, xla_client

from jax_keel.bridge import is_tested
from jax_keel.bridge.backends import PLATFORM

# Below the stock CPU's, so that installing Keel changes no default.
_PRIORITY = -100


def register(factory: Callable[[], Any]) -> None:
    """If the factory raises, JAX goes on without Keel, unless it was asked for by name."""
    xla_bridge.register_backend_factory(PLATFORM, factory, priority=_PRIORITY, fail_quietly=True)


def make_client(api: object, options: dict[str, int]) -> Any:
    if not xla_client.pjrt_plugin_loaded(PLATFORM):
        xla_client.load_pjrt_plugin_with_c_api(PLATFORM, api)
        # A jaxlib that dislikes our profiler's table crashes in every trace, those of stock programs too.
        if is_tested():
            _profiler.register_plugin_profiler(api)
    return xla_bridge.make_pjrt_c_api_client(PLATFORM, options)


def process_count() -> int:
    return int(distributed.global_state.num_processes or 1)
