"""Registers the PJRT plugin with JAX."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax._src import xla_bridge
from jaxlib import _profiler, xla_client
from jaxlib.mlir import ir

from jax_keel.bridge import backends, hooks, is_tested, job
from jax_keel.bridge.backends import PLATFORM
from jax_keel.driver import forks
from jax_keel.errors import KeelError

# Below the stock CPU's, so that installing Keel changes no default.
_PRIORITY = -100
_COMPILES_ON_CALLER_SINCE = (0, 12)

# Lasts while jaxlib compiles a module for one device, and gives the module that jaxlib gets in its place.
Preview = Callable[[ir.Module], AbstractContextManager[ir.Module]]


def register(factory: Callable[[], Any]) -> None:
    """If the factory raises, JAX goes on without Keel, unless it was asked for by name."""
    # The program may have registered the library by its path.
    if PLATFORM not in xla_bridge._backend_factories:
        xla_bridge.register_backend_factory(PLATFORM, factory, priority=_PRIORITY, fail_quietly=True)


def register_as_cpu(factory: Callable[[], Any]) -> None:
    """For whenever JAX next starts its backends. If the factory raises, so does JAX."""
    xla_bridge._backend_factories["cpu"] = dataclasses.replace(xla_bridge._backend_factories["cpu"], factory=factory)


def make_client(api: object) -> Any:
    if not xla_client.pjrt_plugin_loaded(PLATFORM):
        xla_client.load_pjrt_plugin_with_c_api(PLATFORM, api)
        # A jaxlib that dislikes our profiler's table crashes in every trace, those of stock programs too.
        if is_tested():
            _profiler.register_plugin_profiler(api)
    if not xla_client.pjrt_plugin_initialized(PLATFORM):
        xla_client.initialize_pjrt_plugin(PLATFORM)
    # It gets no distributed client: in a job, the stock client is the one that talks to the coordinator.
    return xla_client.make_c_api_client(PLATFORM, {"as_cpu": int(backends.stands_in())} | job.client_options())


def guard_compilations(preview: Preview) -> None:
    """Shows Keel each module before jaxlib converts it, if JAX compiles on its caller's thread.

    If not, a compilation in a child of fork would wait for ever for threads of jaxlib's that it does not have.
    """
    path = "jax._src.compiler:backend_compile_and_load"
    if jax.__version_info__ < _COMPILES_ON_CALLER_SINCE:
        os.register_at_fork(after_in_child=lambda: hooks.wrap(path, _refuse_to_compile))
    else:
        hooks.wrap(path, functools.partial(_compile, preview))


def _compile(preview: Preview, stock: Callable[..., Any], backend: Any, *arguments: Any, **keywords: Any) -> Any:
    """Before and after the session, jaxlib takes locks of its own without the GIL, as when it parses a layout."""
    if not backends.is_keel(backend):
        return stock(backend, *arguments, **keywords)
    with forks.held_off():
        match arguments:
            case (ir.Module() as module, devices, *others) if len(devices) == 1:
                with preview(module) as given:
                    return stock(backend, given, devices, *others, **keywords)
        return stock(backend, *arguments, **keywords)


def _refuse_to_compile(stock: Callable[..., Any], backend: Any, *arguments: Any, **keywords: Any) -> Any:
    if backends.is_keel(backend):
        raise KeelError(
            f"jax {jax.__version__} cannot compile in a forked process. Call the function once before forking, "
            "start processes with the 'spawn' method, or upgrade to jax 0.12."
        )
    return stock(backend, *arguments, **keywords)


def wanted_cpu_devices() -> int:
    """How many devices the program has asked the stock CPU for, by either of JAX's ways."""
    count = getattr(jax.config, "jax_num_cpu_devices", -1)
    flags = re.findall(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return count if count > 0 else max(int(flags[-1]), 1) if flags else 1
