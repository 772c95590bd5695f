"""What a compilation yields, as plain data that another process can load, and its place in the disk cache."""

from __future__ import annotations

import dataclasses
import functools
import io
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jaxlib.version
from jaxlib.mlir import ir, passmanager

from jax_keel import _native
from jax_keel.bridge.request import CALLBACKS_ATTRIBUTE, Request
from jax_keel.codegen.llvm import native
from jax_keel.driver import disk_cache, handlers, libraries, serialized
from jax_keel.driver.builds import Builds, Built
from jax_keel.driver.libraries import OPTIMISED, Library
from jax_keel.ir import ops
from jax_keel.machine.target import Target
from jax_keel.plan.emit import emit
from jax_keel.plan.encode import encode
from jax_keel.plan.layout import Layout


@dataclass(frozen=True)
class Compiled:
    """Free of addresses, source lines and callbacks, but for `built`, which is stored as its functions' names."""

    program: bytes
    built: Built
    handlers: list[ops.Handler]
    # For each task: what to call it, and its entry in the module's table of sources, if any.
    sites: list[tuple[str, Sequence[int] | None]]
    flops: int
    bytes_accessed: int


def assemble(layout: Layout, builds: Builds) -> Compiled:
    emitted = emit(layout)
    program = encode(emitted.program)
    sites = [(op.label, getattr(op.source, "path", None)) for op in emitted.sites]
    built = builds.finish(emitted.kernels, _kernel_seconds(layout))
    return Compiled(program, built, emitted.program.handlers, sites, emitted.flops, emitted.bytes_accessed)


def _kernel_seconds(layout: Layout) -> dict[str, float]:
    """The time that a launch spends in each kernel. A loop of unknown length may run for ever."""
    seconds: defaultdict[str, float] = defaultdict(float)
    pending = [(layout.steps, 1.0)]
    for steps, runs in pending:
        for step in steps:
            if step.regions:
                pending += [(region, runs * max(step.runs_or(math.inf), 1)) for region in step.regions]
            elif isinstance(step.op, ops.Fusion) and not step.is_copy:
                seconds[step.op.kernel.code.name] += runs * max(step.seconds, 1e-9)
    return seconds


@functools.cache
def _build_fingerprint() -> str:
    """Of Keel's sources, so that a checkout which is being edited never meets what its past self compiled."""
    sources = []
    for folder, _, names in os.walk(os.path.dirname(os.path.dirname(__file__))):
        for name in names:
            if name.endswith(".py"):
                with open(f"{folder}/{name}", "rb", buffering=0) as file:
                    sources.append(file.read())
    return disk_cache.digest(jaxlib.version.__version__, *sorted(sources))


def key(module: ir.Module, request: Request, target: Target) -> str:
    """Equal for programs that compile to the same. It strips the module of its locations and its callbacks' tag."""
    operation, bytecode = module.operation, io.BytesIO()
    if CALLBACKS_ATTRIBUTE in operation.attributes:
        del operation.attributes[CALLBACKS_ATTRIBUTE]
    strip = passmanager.PassManager.parse("builtin.module(strip-debuginfo)", module.context)
    strip.enable_verifier(False)
    strip.run(operation)
    operation.write_bytecode(bytecode)
    # Streams and the memory budget are planned for a number of threads.
    settings = f"{request.encode()} {_native.thread_count()}"
    return disk_cache.digest(_build_fingerprint(), native.fingerprint(target), settings, bytecode.getbuffer())


def _describe(compiled: Compiled, **more: Any) -> bytes:
    fields = {field.name: getattr(compiled, field.name) for field in dataclasses.fields(Compiled)[2:]}
    # What is provisional must come back optimised, or not at all.
    built, provisional = compiled.built, {code.name for code in compiled.built.provisional}
    homes = zip(built.names, built.homes, strict=True)
    kernels = [(name, OPTIMISED if name in provisional else home.level) for name, home in homes]
    return json.dumps({"fields": fields, "kernels": kernels, **more}).encode()


def _restore(description: dict[str, Any], program: bytes, home_of: Callable[[str, int], Library]) -> Compiled:
    kernels = description["kernels"]
    built = Built([name for name, _ in kernels], [home_of(name, level) for name, level in kernels])
    fields = description["fields"]
    return Compiled(program, built, **fields | {"handlers": [ops.Handler(*x) for x in fields["handlers"]]})


def store(key: str, compiled: Compiled) -> None:
    """The kernels have entries of their own, which programs share."""
    if len(compiled.program) <= disk_cache.LARGEST_ENTRY_BYTES:
        disk_cache.write([key], serialized.join([_describe(compiled), compiled.program]))


def find(key: str, serialized_product: Sequence[bytes], target: Target) -> Compiled | None:
    found = _adopt(key, serialized_product, target) or _fetch(key, target)
    # Whether a call is Keel's or the fallback's depends on which FFI targets this process has registered.
    return found if found and all(map(handlers.is_available, found.handlers)) else None


def _fetch(key: str, target: Target) -> Compiled | None:
    if (entry := disk_cache.read(key)) is None:
        return None
    (description, program), _ = serialized.split(entry)
    try:
        return _restore(json.loads(description), program, lambda name, level: libraries.find(name, target, level))
    except LookupError:
        return None


def export(key: str, compiled: Compiled) -> list[bytes]:
    """The product in a serialised executable, which needs no cache."""
    needed = compiled.built.libraries
    description = _describe(compiled, levels=[library.level for library in needed])
    return [key.encode(), description, compiled.program, *[library.image for library in needed]]


def _adopt(key: str, product: Sequence[bytes], target: Target) -> Compiled | None:
    """The inverse of `export`. None if another build of Keel, or one for another CPU, made the product."""
    if not product or product[0] != key.encode():
        return None
    description = json.loads(product[1])
    homes: dict[str, Library] = {}
    for image, level in zip(product[3:], description["levels"], strict=True):
        library = Library(image, target, level, homes.__getitem__)
        homes.update((name, library) for name in library.addresses if name not in homes or homes[name].level < level)
    return _restore(description, product[2], lambda name, _: homes[name])
