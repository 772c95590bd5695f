"""Kernels to addresses. A function is built once, in a batch with others, and shared by every program that uses it."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jax_keel.codegen import native
from jax_keel.codegen.kernel import Code, Kernel
from jax_keel.target import Target

_RECENT_LIBRARIES = 256


class Library:
    """One batch of functions in executable memory. It keeps alive the libraries that it calls."""

    def __init__(self, image: bytes, target: Target) -> None:
        exports, needed = native.symbols(image)
        self.callees = {name: _libraries[target.name, name] for name in needed if name.startswith("keel_")}
        imports = {x: self.callees[x].addresses[x] if x in self.callees else native.system_symbol(x) for x in needed}
        self._linked = native.Linked(image, exports, imports, target)
        self.addresses = self._linked.addresses
        self.image = image


@dataclass(frozen=True)
class Built:
    """The addresses are valid as long as this lives."""

    addresses: list[int]
    libraries: list[Library]

    @property
    def code_bytes(self) -> int:
        return sum(len(library.image) for library in self.libraries)


_lock = threading.RLock()
_libraries: weakref.WeakValueDictionary[tuple[str, str], Library] = weakref.WeakValueDictionary()
_recent: deque[Library] = deque(maxlen=_RECENT_LIBRARIES)


def with_callees(codes: Iterable[Code]) -> list[Code]:
    """Each function once, after those that it calls."""
    found: dict[str, Code] = {}

    def visit(code: Code) -> None:
        if code.name not in found:
            for callee in code.callees:
                visit(callee)
            found[code.name] = code

    for code in codes:
        visit(code)
    return list(found.values())


def object_code(codes: Iterable[Code], target: Target) -> bytes:
    """An ELF object with `codes` and all that they call, for any target."""
    return native.object_code(with_callees(codes), target)


def assembly(codes: Iterable[Code], target: Target) -> str:
    return native.assembly(with_callees(codes), target)


def build(kernels: Sequence[Kernel], target: Target) -> Built:
    with _lock:
        codes = with_callees(kernel.code for kernel in kernels)
        homes = {code.name: home for code in codes if (home := _libraries.get((target.name, code.name)))}
        if missing := [code for code in codes if code.name not in homes]:
            library = Library(native.object_code(missing, target), target)
            _recent.append(library)
            for name in library.addresses:
                homes[name] = _libraries[target.name, name] = library
    addresses = [homes[kernel.code.name].addresses[kernel.code.name] for kernel in kernels]
    return Built(addresses, list(dict.fromkeys(homes.values())))
