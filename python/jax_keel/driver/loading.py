"""Binds a compiled program to this process: to its kernels' addresses, its handlers and its source lines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jax_keel import _native
from jax_keel.bridge.request import Request
from jax_keel.driver import artifacts, handlers, optimiser, serialized
from jax_keel.driver.artifacts import Compiled
from jax_keel.ir.graph import Source
from jax_keel.ir.stablehlo.printing import plain_text
from jax_keel.ir.stablehlo.sources import SourceTable
from jax_keel.plan import executable
from jax_keel.plan.executable import Executable

# A larger program is mostly constants. The StableHLO and the runtime each hold those already.
_KEPT_PROGRAM_BYTES = 16 << 20

# Python does not wait for a thread that an exit handler has started.
_native.call_at_shutdown(optimiser.wait)


@dataclass(frozen=True)
class Origin:
    """The module as it arrived."""

    code: Callable[[], bytes]
    name: str
    request: Request
    sources: SourceTable
    # None if what it compiles to may not be stored.
    key: str | None


class _Sites(Sequence[str]):
    """Such as "dot_general at model.py:41". Lines come from the module at hand, so they are right after an edit."""

    def __init__(self, sites: Sequence[tuple[str, Sequence[int] | None]], sources: SourceTable) -> None:
        self._sites, self._sources = sites, sources

    def __len__(self) -> int:
        return len(self._sites)

    def __getitem__(self, site: Any) -> Any:
        label, path = self._sites[site]
        source = Source() if path is None else self._sources[path]
        return f"{label} at {source} ({source.scope})" if source.scope else f"{label} at {source}"


def bind(product: Compiled, request: Request, sources: SourceTable) -> _native.Program:
    bound = [handlers.resolve(handler, request) for handler in product.handlers]
    built = product.built
    program = executable.load(product.program, built.addresses, bound, _Sites(product.sites, sources), built)
    if built.provisional:
        optimiser.improve(built, program.key)
    return program


def load(product: Compiled, origin: Origin) -> Executable:
    code, key, program = origin.code, origin.key, bind(product, origin.request, origin.sources)
    kept = product if len(product.program) <= _KEPT_PROGRAM_BYTES else None

    def serialize() -> bytes:
        if product.built.provisional:
            optimiser.wait()
        # Where the optimiser could not run, the product lacks its final code.
        is_whole = not product.built.provisional
        return serialized.pack(code(), artifacts.export(key, kept) if key and kept and is_whole else ())

    cost: dict[str, float] = {"flops": product.flops, "bytes accessed": product.bytes_accessed}
    size, fingerprint = product.built.code_bytes, key or str(program.key)
    return Executable(program, origin.name, serialize, cost, size, lambda: plain_text(code()), fingerprint)
