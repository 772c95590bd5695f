"""The keel device: registers the PJRT plugin and hands it the session.

JAX imports this module in every process, so it loads the compiler only when the first program arrives.
"""

from __future__ import annotations

import functools
import json
from dataclasses import astuple, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from jax_keel import bridge, collector, config
from jax_keel.errors import KeelError
from jax_keel.placement import Placement, read_placement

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


@dataclass(frozen=True)
class Loaded:
    """What plugin/module.cc makes a PJRT executable of."""

    executable: Executable
    placement: Placement
    signature: Signature

    def serialize(self) -> bytes:
        """Two parts for the device, and then what the session writes."""
        from jax_keel import serialized

        sides = astuple(self.signature)
        signature = json.dumps([sides[:2], [[sharding.hex() for sharding in side] for side in sides[2:]]])
        return serialized.join([self.placement.options, signature.encode()]) + self.executable.serialize()


def initialize() -> None:
    """The `jax_plugins` entry point."""
    from jax_keel.bridge import plugin

    try:
        bridge.install()
    except KeelError as error:
        plugin.register(functools.partial(_refuse, str(error)))
    else:
        plugin.register(_make_client)


def _refuse(reason: str) -> None:
    raise KeelError(reason)


def _make_client() -> Any:
    config.check_variable_names()
    settings = config.settings()

    from jaxlib.mlir.dialects import stablehlo

    from jax_keel import _native
    from jax_keel.bridge import plugin

    if plugin.process_count() > 1:
        raise KeelError(
            "The keel device serves one process, but jax.distributed has started several. Leave the stock CPU as the "
            "platform and call jax_keel.jit inside shard_map: Keel then computes, and Gloo carries the collectives."
        )
    version = [int(part) for part in stablehlo.get_current_version().split(".")]
    devices = settings.devices or plugin.wanted_cpu_devices()
    return plugin.make_client(_native.connect(_compile, _deserialize, version), {"devices": devices})


# The first call also imports the compiler.
@collector.paused()
def _compile(code: bytes, options: bytes) -> Loaded:
    from jax_keel import session
    from jax_keel.bridge import lowering

    bridge.warn_if_untested()
    lowering.discount_context_use(len(code))
    placement = read_placement(options)
    signature = _memories(code)
    if (partitions := len(placement.devices) // placement.replicas) > 1:
        from jax_keel.passes.spmd import partition_module

        if placement.replicas > 1:
            raise KeelError(
                "Keel runs replicas or partitions, not both at once. Use shard_map over a mesh of two axes."
            )
        local = partition_module(code, partitions)
        shardings = [[tiling.encode() for tiling in side] for side in (local.arguments, local.results)]
        code, signature = local.code, replace(signature, argument_shardings=shardings[0], result_shardings=shardings[1])
    return Loaded(session.compile_module(code), placement, signature)


def _memories(code: bytes) -> Signature:
    if _MEMORY_KIND.encode() not in code:
        return Signature()
    from jax_keel.graph import mlir
    from jax_keel.passes.spmd.modules import main_of, port_attributes

    with mlir.opened(code) as module:
        sides = [port_attributes(main_of(module), side, _MEMORY_KIND) for side in ("arg", "res")]
        arguments, results = (["device" if kind is None else kind.value for kind in side] for side in sides)
    return Signature(arguments, results)


def _deserialize(data: bytes, options: bytes) -> Loaded:
    from jax_keel import serialized, session

    parts, _ = serialized.split(data)
    executable = session.deserialize(data[len(serialized.join(parts)) :])
    if len(parts) != 2:
        raise KeelError("The serialised executable does not say which devices it is for. Compile the function again.")
    memories, shardings = json.loads(parts[1])
    signature = Signature(*memories, *[[*map(bytes.fromhex, side)] for side in shardings])
    return Loaded(executable, read_placement(options or parts[0]), signature)
