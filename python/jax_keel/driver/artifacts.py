"""What a compilation yields, as plain data that another process can load, and its place in the disk cache."""

from __future__ import annotations

import dataclasses
import functools
import io
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jaxlib.version
import numpy as np
from jaxlib.mlir import ir, passmanager

from jax_keel import _native
from jax_keel.bridge.request import CALLBACKS_ATTRIBUTE, REQUEST_ATTRIBUTE, Request, callbacks_tag, request
from jax_keel.codegen.llvm import native
from jax_keel.driver import disk_cache, handlers, libraries, serialized
from jax_keel.driver.builds import Builds, Built
from jax_keel.driver.libraries import CHEAP, OPTIMISED, Library
from jax_keel.ir import ops
from jax_keel.machine.target import Target
from jax_keel.plan.emit import emit
from jax_keel.plan.encode import encode
from jax_keel.plan.layout import Layout

# A smaller module is parsed as quickly as a note on it is written.
STAMPED_BYTES = 1 << 14
# A constant of this size is not stored with a program, but taken from the module. It is looked for by its first bytes.
_BORROWED_BYTES, _SOUGHT_BYTES = 1 << 18, 256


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


class Stamp(NamedTuple):
    """A module's very bytes, but for its callbacks' tag. A script that runs again has the same."""

    digest: str
    code: bytes
    tag: str


class Known(NamedTuple):
    """What parsing a module would tell."""

    key: str
    name: str
    request: Request


def stamp(code: bytes, target: Target, packs_ports: bool) -> Stamp:
    tag, view = callbacks_tag(code), memoryview(code)
    at = code.find(tag.encode())
    return Stamp(_digest(target, str(packs_ports), view[:at], view[at + len(tag) :]), code, tag)


def note(stamp: Stamp, key: str, attributes: Mapping[str, Any]) -> None:
    """A module without options of its own gets those of the variables, which may change."""
    if REQUEST_ATTRIBUTE in attributes:
        facts = [key, attributes.get("sym_name", "main"), attributes[REQUEST_ATTRIBUTE]]
        disk_cache.write([f"stamp-{stamp.digest}"], json.dumps(facts).encode())


def recall(stamp: Stamp) -> Known | None:
    if (entry := disk_cache.read(f"stamp-{stamp.digest}")) is None:
        return None
    key, name, options = json.loads(entry)
    return Known(key, name, request({REQUEST_ATTRIBUTE: options, CALLBACKS_ATTRIBUTE: stamp.tag}))


def _digest(target: Target, *parts: str | memoryview) -> str:
    # Chunks, streams and the memory budget are planned for a number of threads.
    return disk_cache.digest(_build_fingerprint(), native.fingerprint(target), str(_native.thread_count()), *parts)


def key(module: ir.Module, asked: Request, target: Target, packs_ports: bool) -> str:
    """Equal for programs that compile to the same. It strips the module of its locations and its callbacks' tag."""
    operation, bytecode = module.operation, io.BytesIO()
    if CALLBACKS_ATTRIBUTE in operation.attributes:
        del operation.attributes[CALLBACKS_ATTRIBUTE]
    strip = passmanager.PassManager.parse("builtin.module(strip-debuginfo)", module.context)
    strip.enable_verifier(False)
    strip.run(operation)
    operation.write_bytecode(bytecode)
    return _digest(target, str(packs_ports), asked.encode(), bytecode.getbuffer())


def _describe(compiled: Compiled, **more: Any) -> bytes:
    fields = {field.name: getattr(compiled, field.name) for field in dataclasses.fields(Compiled)[2:]}
    # What is provisional must come back in its final form, or not at all.
    built = compiled.built
    final = {code.name: CHEAP if code.name in built.negligible else OPTIMISED for code in built.provisional}
    kernels = [(name, final.get(name, home.level)) for name, home in zip(built.names, built.homes, strict=True)]
    return json.dumps({"fields": fields, "kernels": kernels, **more}).encode()


def _restore(description: dict[str, Any], program: bytes, home_of: Callable[[str, int], Library]) -> Compiled:
    kernels = description["kernels"]
    built = Built([name for name, _ in kernels], [home_of(name, level) for name, level in kernels])
    fields = description["fields"]
    return Compiled(program, built, **fields | {"handlers": [ops.Handler(*x) for x in fields["handlers"]]})


def store(key: str, compiled: Compiled, stamp: Stamp | None = None, constants: Sequence[np.ndarray] = ()) -> None:
    """The kernels have entries of their own, which programs share."""
    view, loans = memoryview(compiled.program), _loans(compiled.program, stamp.code, constants) if stamp else []
    ends = [0, *[end for at, _, size in loans for end in (at, at + size)], len(view)]
    pieces = [view[start:stop] for start, stop in zip(ends[::2], ends[1::2], strict=True)]
    if sum(map(len, pieces)) <= disk_cache.LARGEST_ENTRY_BYTES:
        description = _describe(compiled, lender=stamp and stamp.digest, loans=[loan[1:] for loan in loans])
        disk_cache.write([key], serialized.join([description, *map(bytes, pieces)]))


def _loans(program: bytes, code: bytes, constants: Sequence[np.ndarray]) -> list[tuple[int, int, int]]:
    """The large constants that the module holds byte for byte: where in the program, where in it, and their size."""
    loans = [(0, 0, 0)]
    # What a pass has made can be written to.
    for array in [x for x in constants if x.nbytes >= _BORROWED_BYTES and not x.flags.writeable]:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        at, offset, size = loans[-1]
        at = _locate(data, program, at + size)
        if (offset := _locate(data, code, offset + size)) < 0:
            offset = _locate(data, code, 0)
        if min(at, offset) >= 0:
            loans.append((at, offset, len(data)))
    return loans[1:]


def _locate(data: memoryview, within: bytes, start: int) -> int:
    """Negative if it is not found at once. An array may begin with zeros, so it is sought by its first other bytes."""
    skipped = int((np.frombuffer(data, np.uint8)[:_BORROWED_BYTES] != 0).argmax())
    at = within.find(data[skipped : skipped + _SOUGHT_BYTES], start + skipped) - skipped
    return at if at >= 0 and within.startswith(data, at) else -1


def find(key: str, serialized_product: Sequence[bytes], target: Target, stamp: Stamp | None = None) -> Compiled | None:
    found = _adopt(key, serialized_product, target) or _fetch(key, target, stamp)
    # Whether a call is Keel's or the fallback's depends on which FFI targets this process has registered.
    return found if found and all(map(handlers.is_available, found.handlers)) else None


def _fetch(key: str, target: Target, stamp: Stamp | None) -> Compiled | None:
    if (entry := disk_cache.read(key)) is None:
        return None
    (text, first, *others), _ = serialized.split(entry)
    description = json.loads(text)
    pieces: list[bytes | memoryview] = [first]
    for (offset, size), piece in zip(description["loans"], others, strict=True):
        # Other source lines move the constants within the module.
        if not stamp or stamp.digest != description["lender"]:
            return None
        pieces += (memoryview(stamp.code)[offset : offset + size], piece)
    try:
        return _restore(description, b"".join(pieces), lambda name, level: libraries.find(name, target, level))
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
