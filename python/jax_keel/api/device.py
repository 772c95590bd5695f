"""The keel device: registers the PJRT plugin and hands it the session.

JAX imports this module in every process, so it loads the compiler only when the first program arrives.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax_keel import bridge, config
from jax_keel.bridge import backends, borrowing, dlpack, hooks, job, plugin, transformations
from jax_keel.driver import collector
from jax_keel.errors import KeelError

if TYPE_CHECKING:
    from jax_keel.driver.pjrt import Loaded


def initialize() -> None:
    """The `jax_plugins` entry point. JAX only logs what this raises, so errors are left for the factories to raise."""
    try:
        bridge.listen()
    except KeelError:
        # Nothing is there to hear that the platform is named later, so the reason is given now.
        plugin.register(bridge.listen)
    else:
        plugin.register(_make_client_if_named)
    try:
        if config.as_cpu():
            _stand_in()
    except ValueError:
        plugin.register_as_cpu(config.as_cpu)


def enable(as_cpu: bool) -> None:
    config.check_variable_names()
    as_cpu = config.settings().as_cpu or as_cpu
    bridge.install()
    if not backends.is_registered():
        initialize()
    if not (as_cpu or backends.stands_in()):
        backends.make_default()
    elif not backends.stands_in():
        backends.retire_stock_cpu()
        _stand_in()


def _stand_in() -> None:
    backends.stand_in()
    plugin.register_as_cpu(_share_client)


def _make_client_if_named() -> Any:
    """JAX starts every backend that it knows, but this one waits until it is asked for."""
    if not backends.is_named():
        raise KeelError("Keel has not been asked for.")
    return _share_client()


def _share_client() -> Any:
    """One client serves all the names under which JAX knows Keel."""
    return backends.running_client() or _make_client()


def _make_client() -> Any:
    connect()
    from jax_keel import _native

    client = plugin.make_client(_api())
    # A NumPy view of an array does not hold jaxlib's client, but reads it when it is released.
    _native.keep_for_ever(client)
    if job.has_several_processes():
        from jax_keel.bridge import wire

        # A courier may still wait in it when the process ends.
        _native.keep_for_ever(backends.stock_client())
        _native.call_at_shutdown(wire.stop_couriers)
        hooks.wrap("jax._src.distributed:State.shutdown", functools.partial(wire.leave, _native.await_queued_effects))
    return client


def connect() -> int:
    """Hands the plugin the session, and gives the number of devices. The plugin calls it for each new client."""
    config.check_variable_names()
    settings = config.settings()
    bridge.install()
    job.join()
    dlpack.install()
    borrowing.install()
    if backends.stands_in():
        transformations.install()
    _api()
    return settings.devices or plugin.wanted_cpu_devices()


@functools.cache
def _api() -> object:
    from jax_keel import _native

    plugin.guard_compilations(_preview)
    return _native.connect(_compile, _deserialize, [int(part) for part in stablehlo.get_current_version().split(".")])


@contextlib.contextmanager
def _preview(module: ir.Module) -> Iterator[ir.Module]:
    # The first call also imports the compiler.
    with collector.paused():
        from jax_keel.driver import pjrt

        with pjrt.preview(module) as given:
            yield given


@collector.paused()
def _compile(code: bytes, options: bytes) -> Loaded:
    from jax_keel.driver import pjrt

    return pjrt.compile(code, options)


def _deserialize(data: bytes, options: bytes) -> Loaded:
    from jax_keel.driver import pjrt

    return pjrt.deserialize(data, options)
