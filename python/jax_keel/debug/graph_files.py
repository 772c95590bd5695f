"""What the option `save_graphs` writes: a folder for each program, with a file for each stage, and the plan."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

from jax_keel.errors import KeelError
from jax_keel.ir.graph import Graph
from jax_keel.ir.stablehlo.writer import write
from jax_keel.plan.layout import Layout, Step

# After the first stage, the elements of larger constants are left out.
_LARGEST_CONSTANT = 1 << 12


class GraphFiles:
    def __init__(self, root: str, name: str) -> None:
        self.name = name
        self.count = 0
        try:
            self.folder = _new_folder(Path(root), re.sub(r"[^\w-]", "_", name)[:80])
        except OSError as error:
            raise KeelError(
                f"save_graphs is {root!r}, where Keel cannot make a folder ({error}). Choose another."
            ) from None

    def save_stage(self, stage: str, graph: Graph, *, kernel_bodies: bool = True) -> None:
        largest = _LARGEST_CONSTANT if self.count else math.inf
        text = write(graph, self.name, sources=True, largest_constant=largest, kernel_bodies=kernel_bodies)
        (self.folder / f"{self.count:02}_{stage}.mlir").write_text(text, encoding="utf-8")
        self.count += 1

    def save_plan(self, layout: Layout) -> None:
        """Written before the program runs, so that it is there if a launch fails."""
        self.save_stage("load", layout.graph, kernel_bodies=False)
        (self.folder / "order.txt").write_text("".join(_order(layout.steps, "")), encoding="utf-8")
        lines = [f"arena: {layout.arena_bytes} bytes, at most {layout.live_bytes} live\n"]
        for buffer in layout.buffers:
            root = buffer.root()
            place = f"{root.space.name.lower()} {root.index} + {root.offset}"
            lines.append(f"{place}: {buffer.size} bytes, times {buffer.first} to {buffer.last}, {buffer.op!r}\n")
        (self.folder / "memory_plan.txt").write_text("".join(lines), encoding="utf-8")


def _new_folder(root: Path, name: str) -> Path:
    """Numbered on from those that are there, which other processes may be adding to."""
    root.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(sum(1 for _ in root.iterdir()))
    while True:
        folder = root / f"{next(numbers):04}_{name}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder


def _order(steps: list[Step], indent: str) -> Iterator[str]:
    for position, step in enumerate(steps):
        waits = f", after {list(step.waits)}" if step.waits else ""
        what = f"{'copy for ' if step.is_copy else ''}{step.op!r}"
        yield f"{indent}{position}: time {step.first}, stream {step.stream}{waits}: {what}\n"
        for number, region in enumerate(step.regions):
            yield f"{indent}  region {number}:\n"
            yield from _order(region, indent + "    ")
