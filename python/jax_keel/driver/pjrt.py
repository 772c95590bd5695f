"""Answers the plugin's two requests: to compile a module, and to load a serialised executable."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import NamedTuple

from jaxlib.mlir import ir

from jax_keel import bridge
from jax_keel.bridge import job, lowering, stored_layouts, tracing, transformations
from jax_keel.bridge.placement import Placement, has_compiler_options, read_placement
from jax_keel.driver import serialized, session
from jax_keel.driver.artifacts import Stamp
from jax_keel.errors import KeelError
from jax_keel.ir.stablehlo import mlir
from jax_keel.ir.stablehlo.modules import bytecode, has_more_ops, hollow, main_of, port_attributes
from jax_keel.passes.layout.ports import port_layouts
from jax_keel.plan.executable import Executable

_MEMORY_KIND = "mhlo.memory_kind"
# jaxlib converts a module of up to this many ops about as quickly as a hollow one.
_EAGER_OPS = 24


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
        sides = astuple(self.signature)
        signature = json.dumps([sides[:2], [[sharding.hex() for sharding in side] for side in sides[2:4]], *sides[4:]])
        return serialized.join([self.placement.options, signature.encode()]) + self.executable.serialize()


class _Preview(NamedTuple):
    """What is known of the module that jaxlib is about to hand over."""

    stamp: Stamp | None = None
    # If there is one, that module is hollow.
    loader: Callable[[], Executable] | None = None


# jaxlib calls the plugin on the thread that called it.
_previews = threading.local()


@contextlib.contextmanager
def preview(module: ir.Module) -> Iterator[ir.Module]:
    """Looks the module up as JAX made it, since jaxlib takes longer to convert it than Keel takes to load a program.

    For one that is found, jaxlib gets a hollow module. The real one is converted if its text or its lines are wanted.
    """
    stamp = None
    # The stages before `read` must have nothing to do.
    if has_more_ops(module, _EAGER_OPS) and not transformations.registered:
        stamp = None if _has_port_attributes(code := bytecode(module)) else session.stamp_of(code, packs_ports=True)
    loader = session.recall(stamp, partial(tracing.serialize, stamp.code)) if stamp else None
    _previews.coming = _Preview(stamp, loader)
    try:
        yield hollow(module) if loader else module
    finally:
        vars(_previews).clear()


def compile(code: bytes, options: bytes) -> Loaded:
    stamp, loader = vars(_previews).pop("coming", _Preview())
    bridge.warn_if_untested()
    lowering.discount_context_use(len(stamp.code if stamp else code))
    if has_compiler_options(options):
        from jax_keel.bridge.stock import check_compiler_options

        check_compiler_options(options)
    placement = read_placement(options)
    if loader:
        return Loaded(loader(), placement, Signature())
    signature = _signature(code)
    partitions = len(placement.devices) // placement.replicas
    if partitions > 1 and placement.replicas > 1:
        raise KeelError("Keel runs replicas or partitions, not both at once. Use shard_map over a mesh of two axes.")
    layouts = signature.argument_layouts + signature.result_layouts
    local = session.localise(session.Bytecode(code, partitions, layouts, job.processes_of(placement.devices)))
    if local.split:
        arguments, results = (
            [tiling.proto().SerializeToString() for tiling in side]
            for side in (local.split.arguments, local.split.results)
        )
        signature = replace(signature, argument_shardings=arguments, result_shardings=results)
    executable = session.compile_module(local.code, stamp=stamp if local.code is code else None, packs_ports=True)
    return Loaded(executable, placement, signature)


def _has_port_attributes(code: bytes) -> bool:
    return _MEMORY_KIND.encode() in code or b"mhlo.layout_mode" in code


def _signature(code: bytes) -> Signature:
    """The memories and the layouts that the module asks for."""
    if not _has_port_attributes(code):
        return Signature()
    with mlir.opened(code) as module:
        sides = [port_attributes(main_of(module), side, _MEMORY_KIND) for side in ("arg", "res")]
        arguments, results = (["device" if kind is None else kind.value for kind in side] for side in sides)
        return Signature(arguments, results, [], [], *port_layouts(main_of(module)))


def deserialize(data: bytes, options: bytes) -> Loaded:
    stored_layouts.install()
    parts, _ = serialized.split(data)
    placement = read_placement(options or parts[0]) if len(parts) == 2 else None
    processes = job.processes_of(placement.devices) if placement else ()
    executable = session.deserialize(data[len(serialized.join(parts)) :], processes, packs_ports=True)
    if placement is None:
        raise KeelError("The serialised executable does not say which devices it is for. Compile the function again.")
    memories, shardings, *layouts = json.loads(parts[1])
    signature = Signature(*memories, *[[*map(bytes.fromhex, side)] for side in shardings], *layouts)
    return Loaded(executable, placement, signature)
