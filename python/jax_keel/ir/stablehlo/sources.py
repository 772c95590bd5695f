"""Finds the user's line and scope in MLIR locations, but only once somebody asks."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from jaxlib.mlir import ir

from jax_keel.ir.graph import Source

# What JAX adds to the name stack by itself: calls, and the parts of control flow.
_MACHINERY = re.compile(r"(?:^|(?<=/))(?:p?jit\([^/]*\)|while/(?:body|cond)|cond/branch_\d+_fun|closed_call)/")
_TRANSFORM_OF_CALL = re.compile(r"(?:^|(?<=/))(?:\w+\()+(?:p?jit\([^/()]*)?\)+/")


class SourceTable:
    """The source of each op of a module, by the op's number. Reading locations would double the reader's time."""

    def __init__(self, find: Callable[[], list[Source]]) -> None:
        self._find = find
        self._sources: list[Source] | None = None

    def __getitem__(self, path: Sequence[int]) -> Source:
        """The path has the numbers of the calls that lead to an op, and then its own."""
        if self._sources is None:
            self._sources = self._find()
        return functools.reduce(_within, [self._sources[number] for number in path], Source())


class LazySource(Source):
    """An entry of a table. Paths follow from a module's ops alone, so a cache may store them."""

    __slots__ = ("path", "table")
    __setattr__ = object.__setattr__
    __delattr__ = object.__delattr__
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, table: SourceTable, path: tuple[int, ...]) -> None:
        self.table = table
        self.path = path

    file: Any = property(lambda self: self.table[self.path].file)
    line: Any = property(lambda self: self.table[self.path].line)
    scope: Any = property(lambda self: self.table[self.path].scope)

    def __reduce__(self) -> tuple:
        return Source, (self.file, self.line, self.scope)


def called_from(caller: Source, own: Source | None) -> Source:
    """The source of an op of a function, in one call of it."""
    if own is None:
        return caller
    if isinstance(caller, LazySource) and isinstance(own, LazySource):
        return LazySource(own.table, caller.path + own.path)
    return _within(caller, own)


def _within(caller: Source, own: Source) -> Source:
    """An op in a library's function has no line of the user's, and takes that of the call."""
    place = own if own.file and not (caller.file and _is_library(own.file)) else caller
    return Source(place.file, place.line, "/".join(filter(None, (caller.scope, own.scope))))


def _is_library(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def parse_location(location: Any) -> Source:
    """JAX writes `"primitive:"("name/stack/primitive"(frames))`, with the innermost frame first."""
    scope = ""
    while isinstance(location, ir.NameLoc):
        name, location = location.name_str, location.child_loc
        if not name.endswith(":"):
            scope = _TRANSFORM_OF_CALL.sub("", _MACHINERY.sub("", name)).rpartition("/")[0]
            break
    first = None
    pending = [location]
    while pending:
        location = pending.pop()
        if isinstance(location, ir.CallSiteLoc):
            pending += (location.caller, location.callee)
        elif isinstance(location, ir.NameLoc):
            pending.append(location.child_loc)
        elif isinstance(location, ir.FusedLoc):
            pending += reversed(location.locations)
        elif isinstance(location, ir.FileLineColLoc):
            found = Source(location.filename, location.start_line, scope)
            if not _is_library(found.file):
                return found
            first = first or found
    return first or Source(scope=scope)
