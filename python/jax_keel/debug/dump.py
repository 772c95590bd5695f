"""Writing every op's statistics, and perhaps its values, to a folder."""

from __future__ import annotations

import contextlib
import csv
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

from jax_keel.debug.monitor import watching
from jax_keel.debug.probes.observe import Event, Listener
from jax_keel.debug.probes.statistics import Statistics, statistics

_PLACE = ("run", "order", "op", "source", "scope", "iteration")
_TENSOR_FILE = re.compile(r"\d+_\d{6,}_\w+\.npy")


def dump(
    directory: str | os.PathLike[str],
    ops: str | Iterable[str] | None = None,
    runs: int | Iterable[int] | None = None,
    tensors: bool = False,
) -> contextlib.AbstractContextManager[None]:
    """Within it, writes `statistics.csv` and `execution_order.csv` of what this thread runs on Keel.

    `ops` keeps only the ops of these names, and those within a `named_scope` of these names. `runs` keeps only these
    launches, counted from 0. With `tensors`, each value is also saved as .npy. It replaces an earlier dump.
    """
    names = None if ops is None else set(ops if isinstance(ops, Iterable) and not isinstance(ops, str) else [ops])
    numbers = runs if runs is None or isinstance(runs, range) else set(runs if isinstance(runs, Iterable) else [runs])
    if not all(isinstance(name, str) for name in names or ()):
        raise TypeError(f"ops must be names of ops or scopes, but is {ops!r}.")
    if isinstance(numbers, set) and not all(isinstance(n, int | np.integer) and n >= 0 for n in numbers):
        raise TypeError(f"runs must be numbers of launches, counted from 0, but is {runs!r}.")
    return _dumping(Path(directory).absolute(), names, numbers, tensors)


@contextlib.contextmanager
def _dumping(folder: Path, names: set[str] | None, runs: range | set[int] | None, tensors: bool) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    for stale in (folder / "tensors").glob("*.npy"):
        if _TENSOR_FILE.fullmatch(stale.name):
            stale.unlink()
    if tensors:
        (folder / "tensors").mkdir(exist_ok=True)
    with (
        open(folder / "statistics.csv", "w", newline="", encoding="utf-8") as statistics_file,
        open(folder / "execution_order.csv", "w", newline="", encoding="utf-8") as order_file,
    ):
        statistics_table, order_table = csv.writer(statistics_file), csv.writer(order_file)
        statistics_table.writerow((*_PLACE, "dtype", "shape", *Statistics._fields, "file"))
        order_table.writerow(_PLACE)
        orders = itertools.count()

        def wants(op: str, scope: str) -> bool:
            if runs is not None and listener.runs - 1 not in runs:
                return False
            return names is None or op in names or any(_is_within(scope, name) for name in names)

        def write(event: Event) -> None:
            run, order, value = listener.runs - 1, next(orders), event.value
            iteration = " ".join(map(str, event.iteration))
            place = (run, order, *map(_cell, (event.op, event.source, event.scope)), iteration)
            file = f"tensors/{run}_{order:06}_{re.sub('[^A-Za-z0-9]', '_', event.op)[:64]}.npy" if tensors else ""
            if tensors:
                np.save(folder / file, _portable(value))
            statistics_table.writerow((*place, value.dtype, list(value.shape), *statistics(value), file))
            order_table.writerow(place)

        listener = Listener(write, wants=wants)
        with watching(listener, "dump"):
            yield


def _is_within(scope: str, name: str) -> bool:
    """JAX's transformations wrap names, as in "transpose(jvp(layer))"."""
    return re.search(rf"(?:^|[/(]){re.escape(name)}(?:$|[/)])", scope) is not None


def _cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


def _portable(array: np.ndarray) -> np.ndarray:
    """The .npy format knows none of JAX's narrow types, so these are widened, exactly."""
    if array.dtype.type.__module__ != ml_dtypes.__name__:
        return array
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
