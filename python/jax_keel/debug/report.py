"""What `explain` returns."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jax_keel.debug.page import fragment, page
from jax_keel.debug.text import text


class Stage(NamedTuple):
    name: str
    ops_before: int
    ops_after: int
    seconds: float


@dataclass
class Kernel:
    """One task of the program: a generated kernel, a handler's call or a copy. Its figures are for one call."""

    site: int
    name: str
    family: str
    ops: tuple[str, ...]
    sources: tuple[str, ...]
    scopes: tuple[str, ...]
    results: tuple[str, ...]
    stream: int
    # The sites of the kernels on other streams that it waits for.
    waits: tuple[int, ...]
    # The trip count of each loop round it; None where that is not known.
    loops: tuple[int | None, ...]
    flops: int
    bytes: int
    precision: tuple[str, ...]
    estimated_seconds: float
    # The JAX functions that its ops belong to, and the libraries' functions that called those.
    called: tuple[str, ...]
    libraries: tuple[str, ...]
    # Of its leading op: the innermost Python function, the user's or a library's, and the stack from the outside in.
    function: str
    stack: tuple[str, ...]
    # After `profile`: when it first ran, the time of all its calls, and their number.
    start: float | None = None
    seconds: float | None = None
    calls: int | None = None
    # Also which of the machine's limits it came nearest, "FLOPs" or "bytes", and what part of it it reached.
    bound: str | None = None
    utilisation: float | None = None


class Fallback(NamedTuple):
    op: str
    source: str
    reason: str
    segment: int


class Decision(NamedTuple):
    """A faster form that the compiler considered for an op, and why it did not take it."""

    op: str
    source: str
    choice: str
    reason: str


class Allocation(NamedTuple):
    """A temporary. Its times are positions in the program, and both are included."""

    # The result whose buffer it borrows until that is written, or None if it is in the arena.
    result: int | None
    offset: int
    size: int
    first: int
    last: int
    maker: str


@dataclass(repr=False)
class Report:
    """Prints as text, and shows as a page in a notebook."""

    name: str
    stages: list[Stage]
    kernels: list[Kernel]
    fallbacks: list[Fallback]
    declined: list[Decision]
    allocations: list[Allocation]
    # The arena and the workers' scratch; the arena alone; and the most bytes in use at once, which bounds it below.
    scratch_bytes: int
    arena_bytes: int
    live_bytes: int
    recomputed_bytes: int
    swapped_bytes: int
    flops: int
    _measure: Callable[[Report], None] = field(compare=False)
    _shows_stacks: bool = False

    def profile(self) -> Report:
        """Runs the function on the arguments that `explain` got, and adds each kernel's time. Returns this report."""
        self._measure(self)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page that needs no other file and no network."""
        Path(path).write_text(page(self), encoding="utf-8", errors="replace")

    def _repr_html_(self) -> str:
        return fragment(self)

    def __repr__(self) -> str:
        return text(self)
