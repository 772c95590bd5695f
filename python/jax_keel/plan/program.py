"""The program: what the session hands to the runtime. A tree of task lists over five spaces of memory."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jax_keel.ir.dtypes import DType
from jax_keel.ir.kernel import Packed
from jax_keel.ir.ops import Handler


class Space(enum.IntEnum):
    ARGUMENT = 0
    RESULT = 1
    CONSTANT = 2
    ARENA = 3
    # The arena of the worker that runs a block of a `Parallel`. The index counts the regions round that one.
    WORKER = 4


# Not frozen, which would treble the time to make one.
@dataclass(slots=True, unsafe_hash=True)
class Operand:
    """A row-major array at byte `offset` of buffer `index` of a space. The arena is one buffer."""

    space: Space
    index: int
    offset: int
    dtype: DType
    shape: tuple[int, ...]


@dataclass(kw_only=True, slots=True)
class Task:
    """Tasks of one stream run in list order, and a list ends when all its streams have.

    `waits` are the events: positions of earlier tasks of the same list, on other streams, that must have finished.
    `site` is a position in the table of descriptions that is bound at load, for errors and profiles.
    """

    stream: int = 0
    waits: tuple[int, ...] = ()
    site: int = 0


@dataclass(slots=True)
class Launch(Task):
    """Calls `kernel(buffers, extents, begin, end, worker scratch, cancel flag)` over chunks [0, chunks).

    A worker claims at least `grain` chunks at once, so a grain of `chunks` or more runs on the calling thread.
    """

    kernel: int
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    extents: tuple[int, ...] = ()
    chunks: int = 1
    grain: int = 1
    scratch_bytes: int = 0
    # Its operand counts the program's arguments.
    packed: Packed | None = None


@dataclass(slots=True)
class Call(Task):
    """Calls an XLA FFI handler.

    An attribute is a NumPy scalar, a one-dimensional NumPy array, a str, bytes, or a dict of these.
    """

    handler: int
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Copy(Task):
    """Copies bytes. Nothing happens if both operands turn out to be at one address."""

    source: Operand
    destination: Operand


@dataclass(slots=True)
class While(Task):
    """Runs `condition`, then `body` if the bool at `predicate` is set, and repeats.

    With a `trip_count` it runs `body` that often, and has neither condition nor predicate.
    """

    condition: list[Task]
    predicate: Operand | None
    body: list[Task]
    trip_count: int | None = None


@dataclass(slots=True)
class Case(Task):
    """Runs the branch that the int32 at `index` names, or the last one if it is out of range."""

    index: Operand
    branches: list[list[Task]]


@dataclass(slots=True)
class Parallel(Task):
    """Runs `body` for each of `count` blocks, with the block's number in the int32 at `index`.

    `arenas` has a row of bytes for each worker, and the body writes nothing but its row. Afterwards each of `parts`
    is copied to its place in one of `outputs`, both of which are `rows` rows of bytes. See `ops.Parallel`.
    """

    count: int
    grain: int
    is_lockstep: bool
    arenas: Operand
    outputs: tuple[Operand, ...]
    index: Operand
    parts: tuple[Operand, ...]
    rows: tuple[int, ...]
    body: list[Task]


@dataclass(frozen=True, slots=True)
class Port:
    """An argument or a result of the program."""

    dtype: DType
    shape: tuple[int, ...]
    # For a result: the donated argument whose memory it takes over. It starts with that argument's bytes.
    # If the memory may not be written (NumPy owns or views it), the launch copies it first.
    donor: int | None = None
    # Its elements share bytes, and the tasks see only those.
    is_packed: bool = False


@dataclass
class Program:
    """Free of addresses and source lines: kernels and handlers are named imports, bound at load with the sites."""

    arguments: list[Port]
    results: list[Port]
    tasks: list[Task]
    constants: list[np.ndarray] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    handlers: list[Handler] = field(default_factory=list)
    arena_bytes: int = 0
    # An estimate, which decides whether a launch runs inline. Infinite if a loop is unbounded.
    seconds: float = 0.0
