"""The keel device: registers the PJRT plugin and hands it the session.

JAX imports this module in every process, so it loads the compiler only when the first program arrives.
"""

from __future__ import annotations

import functools
import json
from dataclasses import astuple, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from jax_keel import bridge, config
from jax_keel.bridge.placement import Placement, has_compiler_options, read_placement
from jax_keel.driver import collector
from jax_keel.errors import KeelError

if TYPE_CHECKING:
    from jax_keel.plan.executable import Executable

_MEMORY_KIND = "mhlo.memory_kind"


@dataclass(frozen=True)
class Signature:
    """Where arguments and results live. No shardings means one device, and no memories the default kind."""

    argument_memories: list[str] = field(default_factory=list)
    result_memories: list[str] = field(default_factory=list)
    argument_shardings: list[bytes] = field(default_factory=list)
    result_shardings: list[bytes] = field(default_factory=list)
    # Axes from minor to major. An empty or missing one is row-major.
    argument_layouts: list[list[int]] = field(default_factory=list)
    result_layouts: list[list[int]] = field(default_factory=list)


@dataclass(frozen=True)
class Loaded:
    """What plugin/module.cc makes a PJRT executable of."""

    executable: Executable
    placement: Placement
    signature: Signature

    def serialize(self) -> bytes:
        """Two parts for the device, and then what the session writes."""
        from jax_keel.driver import serialized

        sides = astuple(self.signature)
        signature = json.dumps([sides[:2], [[sharding.hex() for sharding in side] for side in sides[2:4]], *sides[4:]])
        return serialized.join([self.placement.options, signature.encode()]) + self.executable.serialize()


def initialize() -> None:
    """The `jax_plugins` entry point. JAX only logs what this raises, so errors are left for the factories to raise."""
    from jax_keel.bridge import plugin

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
    from jax_keel.bridge import backends

    if not backends.is_registered():
        initialize()
    if not (as_cpu or backends.stands_in()):
        backends.make_default()
    elif not backends.stands_in():
        backends.retire_stock_cpu()
        _stand_in()


def _stand_in() -> None:
    from jax_keel.bridge import backends, plugin

    backends.stand_in()
    plugin.register_as_cpu(_share_client)


def _make_client_if_named() -> Any:
    """JAX starts every backend that it knows, but this one waits until it is asked for."""
    from jax_keel.bridge import backends

    if not backends.is_named():
        raise KeelError("Keel has not been asked for.")
    return _share_client()


def _share_client() -> Any:
    """One client serves all the names under which JAX knows Keel."""
    from jax_keel.bridge import backends

    return backends.running_client() or _make_client()


def _make_client() -> Any:
    connect()
    from jax_keel import _native
    from jax_keel.bridge import plugin

    client = plugin.make_client(_api())
    # A NumPy view of an array does not hold jaxlib's client, but reads it when it is released.
    _native.keep_for_ever(client)
    return client


def connect() -> int:
    """Hands the plugin the session, and gives the number of devices. The plugin calls it for each new client."""
    config.check_variable_names()
    settings = config.settings()
    bridge.install()
    from jax_keel.bridge import backends, dlpack, plugin, transformations

    if plugin.process_count() > 1:
        raise KeelError(
            "The keel device serves one process, but jax.distributed has started several. Leave the stock CPU as the "
            "platform and call jax_keel.jit inside shard_map: Keel then computes, and Gloo carries the collectives."
        )
    dlpack.install()
    if backends.stands_in():
        transformations.install()
    _api()
    return settings.devices or plugin.wanted_cpu_devices()


@functools.cache
def _api() -> object:
    from jaxlib.mlir.dialects import stablehlo

    from jax_keel import _native
    from jax_keel.bridge import plugin

    plugin.guard_forks()
    return _native.connect(_compile, _deserialize, [int(part) for part in stablehlo.get_current_version().split(".")])


# The first call also imports the compiler.
@collector.paused()
def _compile(code: bytes, options: bytes) -> Loaded:
    from jax_keel.bridge import lowering, transformations
    from jax_keel.driver import session

    bridge.warn_if_untested()
    lowering.discount_context_use(len(code))
    if has_compiler_options(options):
        from jax_keel.bridge.stock import check_compiler_options

        check_compiler_options(options)
    placement = read_placement(options)
    signature = _signature(code)
    if (partitions := len(placement.devices) // placement.replicas) > 1:
        from jax_keel.passes.distributed.spmd import partition_module

        if placement.replicas > 1:
            raise KeelError(
                "Keel runs replicas or partitions, not both at once. Use shard_map over a mesh of two axes."
            )
        local = partition_module(code, partitions)
        shardings = [
            [tiling.proto().SerializeToString() for tiling in side] for side in (local.arguments, local.results)
        ]
        code, signature = local.code, replace(signature, argument_shardings=shardings[0], result_shardings=shardings[1])
    if transformations.registered:
        from jax_keel.passes.distributed.spmd.printing import through_hlo

        code = through_hlo(code, transformations.transform)
    if any(layouts := signature.argument_layouts + signature.result_layouts):
        from jax_keel.passes.layout.ports import store_ports

        code = store_ports(code, layouts)
    return Loaded(session.compile_module(code), placement, signature)


def _signature(code: bytes) -> Signature:
    """The memories and the layouts that the module asks for."""
    if _MEMORY_KIND.encode() not in code and b"mhlo.layout_mode" not in code:
        return Signature()
    from jax_keel.ir.stablehlo import mlir
    from jax_keel.passes.distributed.spmd.modules import main_of, port_attributes
    from jax_keel.passes.layout.ports import port_layouts

    with mlir.opened(code) as module:
        sides = [port_attributes(main_of(module), side, _MEMORY_KIND) for side in ("arg", "res")]
        arguments, results = (["device" if kind is None else kind.value for kind in side] for side in sides)
        return Signature(arguments, results, [], [], *port_layouts(main_of(module)))


def _deserialize(data: bytes, options: bytes) -> Loaded:
    from jax_keel.driver import serialized, session

    parts, _ = serialized.split(data)
    executable = session.deserialize(data[len(serialized.join(parts)) :])
    if len(parts) != 2:
        raise KeelError("The serialised executable does not say which devices it is for. Compile the function again.")
    memories, shardings, *layouts = json.loads(parts[1])
    signature = Signature(*memories, *[[*map(bytes.fromhex, side)] for side in shardings], *layouts)
    return Loaded(executable, read_placement(options or parts[0]), signature)
