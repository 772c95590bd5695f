"""Finds the user's line, the scope and the stack in MLIR locations, but only once somebody asks."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from jaxlib.mlir import ir

from jax_keel.ir.graph import Frame, Source

# What JAX adds to the name stack by itself: calls, and the parts of control flow.
_MACHINERY = re.compile(r"(?:^|(?<=/))(?:p?jit\([^/]*\)|while/(?:body|cond)|cond/branch_\d+_fun|closed_call)/")
_TRANSFORM_OF_CALL = re.compile(r"(?:^|(?<=/))(?:\w+\()+(?:p?jit\([^/()]*)?\)+/")


class SourceTable:
    """The source of each op of a module, by the op's number. Reading locations would double the reader's time."""

    def __init__(self, find: Callable[[], list[Source]]) -> None:
        self._find = find
        self._sources: list[Source] | None = None
        self._by_path: dict[tuple[int, ...], Source] = {}

    def __getitem__(self, path: Sequence[int]) -> Source:
        """The path has the numbers of the calls that lead to an op, and then its own."""
        if self._sources is None:
            self._sources = self._find()
        if (key := tuple(path)) not in self._by_path:
            self._by_path[key] = functools.reduce(_within, [self._sources[number] for number in path], Source())
        return self._by_path[key]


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
    frames: Any = property(lambda self: self.table[self.path].frames)
    primitive: Any = property(lambda self: self.table[self.path].primitive)

    def __reduce__(self) -> tuple:
        return Source, (self.file, self.line, self.scope, self.frames, self.primitive)


def called_from(caller: Source, own: Source | None) -> Source:
    """The source of an op of a function, in one call of it."""
    if own is None:
        return caller
    if isinstance(caller, LazySource) and isinstance(own, LazySource):
        return LazySource(own.table, caller.path + own.path)
    return _within(caller, own)


def _within(caller: Source, own: Source) -> Source:
    """An op in a library's function has no line of the user's, and takes that of the call."""
    # A function's stacks end at its call, or else go on to the end.
    frames = own.frames if own.frames[-1:] == caller.frames[-1:] else own.frames + caller.frames
    primitive = own.primitive if own.frames or not caller.frames else caller.primitive
    return _source(frames, "/".join(filter(None, (caller.scope, own.scope))), primitive)


def _source(frames: Sequence[Frame], scope: str, primitive: str) -> Source:
    place = next((frame for frame in frames if not frame.is_library), frames[0] if frames else Frame("", 0))
    return Source(place.file, place.line, scope, tuple(frames), primitive)


def parse_location(location: Any, stacks: dict[Any, list[Frame]]) -> Source:
    """JAX writes `"primitive:"("name/stack/primitive"(frames))`. `stacks` has the frames that were read before."""
    scope = primitive = ""
    while isinstance(location, ir.NameLoc):
        name, location = location.name_str, location.child_loc
        if not name.endswith(":"):
            scope = _TRANSFORM_OF_CALL.sub("", _MACHINERY.sub("", name)).rpartition("/")[0]
            primitive = name.rpartition("/")[2].rpartition("(")[2].rstrip(")")
            break
    if location not in stacks:
        stacks[location] = _frames(location)
    return _source(stacks[location], scope, primitive)


def _frames(location: Any) -> list[Frame]:
    frames, pending = [], [(location, "")]
    while pending:
        at, function = pending.pop()
        if isinstance(at, ir.CallSiteLoc):
            pending += ((at.caller, ""), (at.callee, ""))
        elif isinstance(at, ir.NameLoc):
            pending.append((at.child_loc, at.name_str))
        elif isinstance(at, ir.FusedLoc):
            pending += [(part, "") for part in reversed(at.locations)]
        elif isinstance(at, ir.FileLineColLoc):
            frames.append(Frame(at.filename, at.start_line, function, at.start_col, at.end_line, at.end_col))
    return frames
