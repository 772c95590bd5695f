"""Loop sink: many training steps in one launch, fed by a Python loader through a bounded queue."""

from __future__ import annotations

import functools
import itertools
import operator
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_keel import _native
from jax_keel.api.sink import program
from jax_keel.api.sink.arrays import Batch, Signature, State, aligned_copy, to_host, unpack
from jax_keel.api.sink.program import Control, Step, SunkProgram
from jax_keel.bridge import context
from jax_keel.errors import KeelError

# The queue holds about this much, but always one batch to compute on and one to fill.
_QUEUE_BYTES = 4 << 20
_MOST_QUEUED_BATCHES = 64
# A wait returns to Python this often, to let a signal raise and the progress bar move.
_POLL_SECONDS = 0.05
# After this long, a stopped launch gives up its step if that is in a loop with no bound.
_PATIENCE_SECONDS = 0.5
_KEPT_PROGRAMS = 64
_END = object()


class _Launch(NamedTuple):
    loop: SunkProgram
    queue: _native.DataQueue
    thread: int
    # How many steps and launches came before.
    steps: int
    epoch: int


def sink(step: Step, state: Any, batches: Iterable[Any], *, sink_size: int = 100, progress: bool = False) -> Sink:
    """Runs `state, output = step(state, batch, control)` over `batches`, up to `sink_size` steps in each launch.

    Iterating over the result launches, and gives each launch's outputs stacked on a new first axis.
    """
    return Sink(step, state, batches, sink_size, progress)


class Sink:
    """What `sink` returns. Whatever ends an iteration, iterating again goes on from the last whole step."""

    def __init__(self, step: Step, state: Any, batches: Iterable[Any], sink_size: int, progress: bool) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function of (state, batch, control), but is {step!r}.")
        if operator.index(sink_size) < 1:
            raise ValueError(f"sink_size is {sink_size}, but must be at least 1.")
        self._sink_size = min(operator.index(sink_size), np.iinfo(np.int32).max)
        self._state = memory = State(state, len(Control._fields))
        self._compile = functools.lru_cache(_KEPT_PROGRAMS)(
            lambda batch, *_key: program.compile_loop(step, memory, batch)
        )
        self._total = operator.length_hint(batches) or None if progress else None
        self._batches = iter(batches)
        self._progress = progress
        self._bar: Any = None
        self._steps = self._epoch = 0
        self._launch: _Launch | None = None
        self._busy = threading.Lock()
        # The queue, which may still hold batches, and what it was made for.
        self._queue: tuple[_native.DataQueue, Signature, SunkProgram] | None = None
        # Each of these waits for its turn: a batch that did not fit, a launch's outputs, and the loader's error.
        self._held: Batch | None = None
        self._outputs: tuple[np.ndarray, Signature] | None = None
        self._loader_error: Exception | None = None

    @property
    def steps(self) -> int:
        """How many whole steps have run."""
        launch = self._launch
        return launch.steps + launch.queue.finished if launch else self._steps

    @property
    def state(self) -> Any:
        """A copy of the state after `steps` steps. The loader may read it too, and then waits for its batches."""
        if launch := self._launch:
            if not self._busy.locked():
                self._settle()
            elif launch.thread == threading.get_ident():
                self._wait(launch.queue.wait_until_drained)
            else:
                raise KeelError("Only the loader can read a sink's state during a launch. Read it between launches.")
        return self._state.read()

    def __iter__(self) -> Iterator[Any]:
        try:
            while (outputs := self._advance()) is not _END:
                yield outputs
        finally:
            self._close_bar()

    def __next__(self) -> Any:
        if (outputs := self._advance()) is _END:
            self._close_bar()
            raise StopIteration
        return outputs

    def _advance(self) -> Any:
        if self._busy.locked():
            raise KeelError("This sink is in a launch already. Iterate over it from one place at a time.")
        with self._busy:
            self._settle()
            if self._outputs is None:
                self._run()
            if self._outputs is not None:
                outputs, self._outputs = unpack(*self._outputs), None
                return outputs
            if self._loader_error is not None:
                error, self._loader_error = self._loader_error, None
                raise error
            return _END

    def _run(self) -> None:
        if self._queue and self._queue[0].backlog:
            signature = self._queue[1]
        else:
            if self._held is None and self._loader_error is None:
                for batch in itertools.islice(self._batches, 1):
                    self._hold(to_host(batch))
            if self._held is None:
                return
            signature = self._held.signature
        loop = self._compile(signature, context.current(), len(self._state.static))
        queue = self._queue_for(signature, loop)
        carries = []
        for control, shards in zip(self._state.control, self._state.shards, strict=True):
            for counter, value in zip(control, (0, 0, self._epoch), strict=True):
                counter[...] = value
            carries.append([*[np.zeros(0, bool)] * loop.tokens, *control, *shards])
        self._open_bar()
        try:
            queue.reset()
            self._launch = _Launch(loop, queue, threading.get_ident(), self._steps, self._epoch)
            queue.launch(loop.program, carries, self._state.control[0][0], *self._state.roster)
            self._feed(queue, signature)
            queue.close()
            self._wait(queue.wait_until_ended)
        except BaseException:
            self._settle()
            raise
        self._settle()
        try:
            queue.raise_failure()
        except FloatingPointError as error:
            error.args = (f"{error}\nOver all launches, this is iteration {self._steps} of the sunk loop.",)
            raise

    def _queue_for(self, signature: Signature, loop: SunkProgram) -> _native.DataQueue:
        if self._queue is None or (self._queue[2] is not loop and not self._queue[0].backlog):
            batch_bytes, output_bytes = (sum(leaf.nbytes for leaf in x.leaves) for x in (signature, loop.output))
            capacity = min(max(_QUEUE_BYTES // max(batch_bytes, 1), 2), _MOST_QUEUED_BATCHES)
            types = [(leaf.dtype, leaf.shape) for leaf in signature.leaves]
            self._queue = _native.DataQueue(types, output_bytes, capacity), signature, loop
        return self._queue[0]

    def _feed(self, queue: _native.DataQueue, signature: Signature) -> None:
        """A batch is pulled only when there is room for it, and is copied before the next is pulled."""
        if queue.backlog:
            self._wait(queue.wait_for_room)
        if self._held is not None:
            if self._held.signature != signature or queue.pushed == self._sink_size:
                return
            queue.push(self._held.arrays)
            self._held = None
            if not queue.has_room:
                self._wait(queue.wait_for_room)
        if self._loader_error is not None or queue.ended:
            return
        # Arrays that are plain and right already need no look in Python.
        is_plain = not any(leaf.weak_type or leaf.key_implementation or leaf.sharding for leaf in signature.leaves)
        flatten, push, tree, bar = jax.tree_util.default_registry.flatten, queue.push, signature.tree, self._bar
        try:
            for batch in itertools.islice(self._batches, self._sink_size - queue.pushed):
                leaves, found = flatten(batch)
                try:
                    if not (is_plain and found == tree and push(leaves)):
                        converted = to_host(batch)
                        if converted.signature != signature:
                            self._hold(converted)
                            return
                        push(converted.arrays)
                except KeelError:
                    # There is no memory for the step's output.
                    self._hold(to_host(batch))
                    raise
                if bar is not None:
                    self._show()
                if not queue.has_room:
                    self._wait(queue.wait_for_room)
                    if queue.ended:
                        return
        except Exception as error:
            self._loader_error = error

    def _hold(self, batch: Batch) -> None:
        """If there is no memory for a copy, the batch itself is held, since the loader will not give it again."""
        self._held = batch
        self._held = Batch([aligned_copy(array) for array in batch.arrays], batch.signature)

    def _wait(self, wait: Callable[[float], bool]) -> None:
        while not wait(_POLL_SECONDS):
            self._show()

    def _settle(self) -> None:
        """Ends the launch, if there is one, and counts it. A second Ctrl-C leaves the rest to the next call."""
        if (launch := self._launch) is None:
            return
        launch.queue.stop()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not launch.queue.wait_until_ended(_POLL_SECONDS):
            if time.monotonic() > deadline:
                launch.queue.abandon_step()
        if finished := launch.queue.finished:
            self._steps, self._epoch = launch.steps + finished, launch.epoch + 1
            self._outputs = launch.queue.outputs(), launch.loop.output
        self._launch = None
        self._show()

    def _open_bar(self) -> None:
        if self._progress and self._bar is None:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=self._total, initial=self._steps, unit="step")

    def _show(self) -> None:
        if self._bar is not None:
            self._bar.update(self.steps - self._bar.n)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
