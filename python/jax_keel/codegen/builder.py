"""The loop IR's functions and structured control flow.

    b = KernelBuilder(target)
    with b.loop(0, b.extent(1000), carried=[b.constant(F32, 0)]) as loop:
        loop.next = [loop.carried[0] + b.load(F32, b.offset(b.buffer(0), F32, loop.index), fixed=True)]
    b.store(loop.results[0], b.buffer(1))
    kernel = b.kernel()

This file and `instructions.py` are the only ones that write LLVM instructions.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from jax_keel.codegen.llvm.instructions import Block, Instructions, Reg
from jax_keel.codegen.llvm.spelling import digest, spell
from jax_keel.codegen.types import BOOL, I8, I64, POINTER, Type
from jax_keel.ir.kernel import Code, Kernel
from jax_keel.machine.splitting import round_up
from jax_keel.machine.target import ALIGNMENT, Target


@dataclass
class Loop:
    """The body reads `carried` and sets `next`, with the same types and lanes. Afterwards there are `results`."""

    index: Reg
    carried: list[Reg]
    next: list[Reg] = field(default_factory=list)
    results: list[Reg] = field(default_factory=list)


class Builder(Instructions):
    """Builds one function."""

    def __init__(self, target: Target, parameters: Sequence[Type | tuple[Type, int]]) -> None:
        super().__init__(target)
        shapes = [parameter if isinstance(parameter, tuple) else (parameter, 1) for parameter in parameters]
        self.parameters = [self.fresh(type_, lanes, self.entry) for type_, lanes in shapes]
        self._callees: dict[str, Code] = {}

    def _label(self) -> str:
        self.count += 1
        return f"b{self.count}"

    def _index(self, value: Reg | int) -> Reg:
        return value if isinstance(value, Reg) else self.constant(I64, value)

    @contextlib.contextmanager
    def _inside(self, label: str, *, fence_arithmetic: bool, fence_loads: bool) -> Iterator[Block]:
        outer = self.block, self.floor, self.load_floor
        block = self.block = Block(self.block.depth + 1, label)
        if fence_arithmetic:
            self.floor = block
        if fence_loads:
            self.load_floor = block
        yield block
        block.is_open = False
        self.block, self.floor, self.load_floor = outer

    def _join(self, label: str, arrivals: Sequence[tuple[str, Sequence[Reg]]]) -> list[Reg]:
        self.block.lines.append(f"{label}:")
        self.block.label = label
        results = []
        for choices in zip(*(values for _, values in arrivals), strict=True):
            pairs = ", ".join(f"[{x.name}, %{origin}]" for x, (origin, _) in zip(choices, arrivals, strict=True))
            results.append(self.ordered(f"phi {choices[0].llvm} {pairs}", choices[0].type, choices[0].lanes))
        return results

    def _append_loop(self, head: str, body: Block, phis: list[Reg], first: list[Reg], again: list[Reg]) -> None:
        lines = self.block.lines
        lines.append(f"{head}:")
        for phi, initial, following in zip(phis, first, again, strict=True):
            assert phi.llvm == following.llvm, f"a loop carries {phi} but is given {following}"
            arrivals = f"[{initial.name}, %{self.block.label}], [{following.name}, %{body.label}]"
            lines.append(f"{phi.name} = phi {phi.llvm} {arrivals}")
        lines.extend(body.lines)

    @contextlib.contextmanager
    def loop(
        self,
        start: Reg | int,
        stop: Reg | int,
        step: Reg | int = 1,
        carried: Sequence[Reg] = (),
        *,
        may_be_empty: bool = False,
    ) -> Iterator[Loop]:
        """Counts up in an I64. Unless `may_be_empty`, the body runs once before `stop` is looked at."""
        first, last = self._index(start), self._index(stop)
        enters = first < last if may_be_empty else None
        head, end = self._label(), self._label()
        with self._inside(head, fence_arithmetic=False, fence_loads=may_be_empty) as body:
            loop = Loop(self.fresh(I64, 1, body), [self.fresh(x.type, x.lanes, body) for x in carried])
            yield loop
            again = [self.splat(x, phi.lanes) for x, phi in zip(loop.next, loop.carried, strict=True)]
            following = self.ordered(f"add nsw {loop.index}, {self._index(step).name}", I64)
            body.lines.append(f"br {following < last}, label %{head}, label %{end}")
        before = self.block.label
        self.block.lines.append(f"br label %{head}" if enters is None else f"br {enters}, label %{head}, label %{end}")
        self._append_loop(head, body, [loop.index, *loop.carried], [first, *carried], [following, *again])
        arrivals = [(body.label, again)] + ([] if enters is None else [(before, list(carried))])
        loop.results = self._join(end, arrivals)

    def repeat(
        self,
        carried: Sequence[Reg],
        condition: Callable[[list[Reg]], Reg],
        step: Callable[[list[Reg]], Sequence[Reg]],
    ) -> list[Reg]:
        """`while condition(values): values = step(values)`"""
        head, go_on, end = self._label(), self._label(), self._label()
        with self._inside(head, fence_arithmetic=False, fence_loads=True) as body:
            phis = [self.fresh(x.type, x.lanes, body) for x in carried]
            body.lines.append(f"br {condition(phis)}, label %{go_on}, label %{end}")
            leaving = body.label
            self._join(go_on, [])
            again = [self.splat(x, phi.lanes) for x, phi in zip(step(phis), phis, strict=True)]
            body.lines.append(f"br label %{head}")
        self.block.lines.append(f"br label %{head}")
        self._append_loop(head, body, phis, list(carried), again)
        return self._join(end, [(leaving, phis)])

    def choose(
        self,
        condition: Reg,
        then: Callable[[], Sequence[Reg]],
        otherwise: Callable[[], Sequence[Reg]],
        *,
        speculate: bool = False,
    ) -> list[Reg]:
        """Branches on a scalar. With `speculate`, arithmetic (never a load) may be hoisted out of the arms."""
        if condition.constant is not None:
            return list(then() if condition.constant else otherwise())
        labels, end = (self._label(), self._label()), self._label()
        arms: list[tuple[Block, list[Reg]]] = []
        for label, arm in zip(labels, (then, otherwise), strict=True):
            with self._inside(label, fence_arithmetic=not speculate, fence_loads=True) as block:
                arms.append((block, list(arm())))
        lanes = [max(x.lanes, y.lanes) for x, y in zip(arms[0][1], arms[1][1], strict=True)]
        outer = self.block, self.floor
        for block, values in arms:
            # Only now is it known which scalars of one arm meet vectors of the other.
            self.block = self.floor = block
            block.is_open = True
            values[:] = map(self.splat, values, lanes)
            block.is_open = False
        self.block, self.floor = outer
        self.block.lines.append(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, (block, _) in zip(labels, arms, strict=True):
            self.block.lines += [f"{label}:", *block.lines, f"br label %{end}"]
        return self._join(end, [(block.label, values) for block, values in arms])

    @contextlib.contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        """Runs the enclosed effects only if a scalar holds."""
        label, end = self._label(), self._label()
        with self._inside(label, fence_arithmetic=False, fence_loads=True) as block:
            yield
        self.block.lines += [f"br {condition}, label %{label}, label %{end}", f"{label}:", *block.lines]
        self.block.lines.append(f"br label %{end}")
        self._join(end, [])

    def _callee_text(self, code: Code, arguments: Sequence[Reg], returns: str) -> str:
        self._callees[code.name] = code
        return self.call_text(code.name, arguments, returns)

    def call(self, code: Code, arguments: Sequence[Reg]) -> None:
        """Calls a function that returns nothing, for its effects."""
        self.block.lines.append(self._callee_text(code, arguments, "void"))

    def evaluate(self, code: Code, arguments: Sequence[Reg], type_: Type, lanes: int = 1) -> Reg:
        """Calls a function without effects."""
        return self.pure(self._callee_text(code, arguments, spell(type_, lanes)), type_, lanes, arguments)

    def rarely(self, is_rare: Reg, function: Code | str, arguments: Sequence[Reg], usual: Reg) -> Reg:
        """`usual`, except in the lanes of a mask, which get the result of a function without effects.

        The function is called only if there is such a lane. The whole is numbered and hoisted like one instruction.
        """
        if isinstance(function, Code):
            self._callees[function.name] = function
        call = self.call_text(function if isinstance(function, str) else function.name, arguments, usual.llvm)
        key = f"{is_rare} {call} {usual.name}", usual.type
        if key in self._numbered and self._numbered[key].block.is_open:
            return self._numbered[key]
        needed = self.any(is_rare)
        current = self.block
        self.block = max([self.floor, *[x.block for x in (needed, usual, *arguments)]], key=lambda block: block.depth)
        before, label, end = self.block.label, self._label(), self._label()
        self.declarations.add('!0 = !{!"branch_weights", i32 1, i32 2000}')
        self.block.lines += [f"br {needed}, label %{label}, label %{end}, !prof !0", f"{label}:"]
        exact = self.ordered(call, usual.type, usual.lanes)
        mixed = self.ordered(f"select {is_rare}, {exact}, {usual}", usual.type, usual.lanes)
        self.block.lines.append(f"br label %{end}")
        self._numbered[key] = self._join(end, [(before, [usual]), (label, [mixed])])[0]
        self.block = current
        return self._numbered[key]

    def function(self, result: Reg | None = None) -> Code:
        returns = "void" if result is None else result.llvm
        body = "\n".join(self.entry.lines)
        parameters = ", ".join(map(repr, self.parameters))
        # Never `optnone`: at levels above 0 it skips a pass that a later one relies on, and LLVM 22.1 then aborts on
        # some blends.
        text = f"({parameters}) nounwind {{\nentry:\n{body}\nret {returns if result is None else result}\n}}"
        name = f"keel_{digest(text)}"
        # Each register refers to its builder. Without these the registers go at once, and need no cycle collector.
        for table in (self._numbered, self._constants, self._splats):
            table.clear()
        definition = f"define {returns} @{name}{text}"
        return Code(name, definition, frozenset(self.declarations), tuple(self._callees.values()), result is None)


class KernelBuilder(Builder):
    """Builds a function with the signature that the runtime launches.

    If `generic`, the numbers that pass through `extent` are read at run time, so that one piece of code serves
    many shapes.
    """

    def __init__(self, target: Target, *, generic: bool = False) -> None:
        super().__init__(target, (POINTER, POINTER, I64, I64, POINTER, POINTER))
        self._buffers, self._extent_table, self.begin, self.end, self._scratch, self._cancel = self.parameters
        self.generic = generic
        self._extents: dict[int, int] = {}
        self._arguments: dict[tuple[Reg, int], Reg] = {}
        self._scratch_bytes = 0

    def _argument(self, table: Reg, type_: Type, position: int) -> Reg:
        if (table, position) not in self._arguments:
            floors = self.floor, self.load_floor
            self.floor = self.load_floor = self.entry
            self._arguments[table, position] = self.load(type_, self.offset(table, type_, position), fixed=True)
            self.floor, self.load_floor = floors
        return self._arguments[table, position]

    def buffer(self, position: int) -> Reg:
        return self._argument(self._buffers, POINTER, position)

    def has_buffer(self, position: int) -> Reg:
        """Whether it is not null."""
        pointer = self.buffer(position)
        return self.pure(f"icmp ne {pointer}, null", BOOL, 1, (pointer,))

    def extent(self, value: int) -> Reg:
        """A size, stride or offset that follows from the shapes, as an I64."""
        if not self.generic or -1 <= value <= 1:
            return self.constant(I64, value)
        return self.given_extent(self._extents.setdefault(value, len(self._extents)))

    def given_extent(self, position: int) -> Reg:
        """An entry of `Kernel.extents`, for code that is written before any shape is known."""
        return self._argument(self._extent_table, I64, position)

    def scratch(self, size: int) -> Reg:
        """Reserves bytes that only this worker uses, aligned for any vector."""
        pointer = self.offset(self._scratch, I8, self.extent(self._scratch_bytes))
        self._scratch_bytes += round_up(size, ALIGNMENT)
        return pointer

    def cancelled(self) -> Reg:
        """Polls the launch's flag. A loop without a bound must end when it is set."""
        return self.ordered(f"load atomic i8, {self._cancel} monotonic, align 1", I8).ne(0)

    def kernel(
        self,
        *,
        chunks: int = 1,
        seconds: float = 0.0,
        flops: int = 0,
        updates: Sequence[tuple[int, int]] = (),
        reuses: Sequence[tuple[int, int]] = (),
        is_cancellable: bool = False,
    ) -> Kernel:
        code, extents, aliases = self.function(), tuple(self._extents), (tuple(updates), tuple(reuses))
        return Kernel(code, extents, chunks, self._scratch_bytes, *aliases, seconds, flops, is_cancellable)
