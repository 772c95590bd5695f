"""The kernel cache. A built function is shared, in memory and on disk, by every program that uses it."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable

from jax_keel.codegen.llvm import elf, native
from jax_keel.driver import disk_cache
from jax_keel.machine.target import Target

# LLVM's levels. Optimised code serves a request for either.
CHEAP, OPTIMISED = 0, 2

# A library lives as long as a program uses it, or while it is among this many that were last asked for.
_RECENT_LIBRARIES = 256

_lock = threading.RLock()
_live: weakref.WeakValueDictionary[tuple[str, int, str], Library] = weakref.WeakValueDictionary()
_recent: OrderedDict[Library, None] = OrderedDict()


class Library:
    """One batch of functions in executable memory. It keeps alive the libraries that it calls."""

    def __init__(self, image: bytes, target: Target, level: int, home_of: Callable[[str], Library]) -> None:
        code = elf.Object(image)
        exports, needed = list(code.defined), code.needed
        self.image, self.target, self.level = image, target, level
        self.callees = {name: home_of(name) for name in needed if name.startswith("keel_")}
        imports = {x: self.callees[x].addresses[x] if x in self.callees else native.system_symbol(x) for x in needed}
        with _lock:
            self._linked = code.place(imports) or native.Linked(image, exports, imports, target)
            self.addresses: dict[str, int] = self._linked.addresses
            for name in exports:
                _live.setdefault((target.name, level, name), self)
            _touch(self)


def _touch(library: Library) -> None:
    _recent[library] = None
    _recent.move_to_end(library)
    if len(_recent) > _RECENT_LIBRARIES:
        _recent.popitem(last=False)


def _key(name: str, target: Target, level: int) -> str:
    return f"{native.fingerprint(target)[:16]}-{level}-{name}"


def find(name: str, target: Target, level: int, callers: tuple[str, ...] = ()) -> Library:
    """A library that holds the function, built at `level` or better. Raises LookupError if there is none."""
    levels = (OPTIMISED,) if level == OPTIMISED else (OPTIMISED, CHEAP)
    with _lock:
        for each in levels:
            if library := _live.get((target.name, each, name)):
                _touch(library)
                return library
    # Processes that race can leave batches on disk that need each other.
    for each in levels if name not in callers else ():
        if image := disk_cache.read(_key(name, target, each)):
            with contextlib.suppress(LookupError):
                home_of = functools.partial(find, target=target, level=each, callers=(*callers, name))
                return Library(image, target, each, home_of)
    raise LookupError(name)


def add(image: bytes, target: Target, level: int, home_of: Callable[[str], Library], *, store: bool) -> Library:
    """Links newly built code, and may store it for later processes."""
    library = Library(image, target, level, home_of)
    if store:
        disk_cache.write([_key(name, target, level) for name in library.addresses], image)
    return library


def with_callees(libraries: Iterable[Library]) -> list[Library]:
    """Each library once, after those that it calls."""
    found: dict[Library, None] = {}

    def visit(library: Library) -> None:
        if library not in found:
            for callee in library.callees.values():
                visit(callee)
            found[library] = None

    for library in libraries:
        visit(library)
    return list(found)


def forget() -> None:
    """Frees the code that no program uses."""
    with _lock:
        _recent.clear()
