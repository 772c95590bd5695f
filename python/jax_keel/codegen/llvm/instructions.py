"""The loop IR's values and straight-line instructions.

An instruction without effects is numbered, so asking twice gives one register, and it is placed in the outermost
block where its operands exist. Scalars and vectors mix freely: a scalar is splat only where it meets a vector, so
what is the same in all lanes is computed once. LLVM's own IR passes are never run.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jax_keel.codegen.llvm import spelling
from jax_keel.codegen.llvm.spelling import digest, spell
from jax_keel.codegen.types import BOOL, I32, I64, POINTER, U8, U16, Type
from jax_keel.machine.target import ALIGNMENT, Target

if TYPE_CHECKING:
    from jax_keel.codegen.builder import Builder


class Block:
    """The body of a function, a loop or a branch."""

    __slots__ = ("depth", "is_open", "label", "lines")

    def __init__(self, depth: int, label: str) -> None:
        self.depth = depth
        # Of the LLVM basic block that the next line would join.
        self.label = label
        self.lines: list[str] = []
        self.is_open = True


class Reg:
    """A scalar (one lane) or a vector. Operators follow the type: `>>` and `//` heed its sign, and `//` truncates.

    `==` is identity, so that registers can be keys; `eq` and `ne` compare. Of the float comparisons only `ne`
    holds for NaN.
    """

    __slots__ = ("block", "builder", "constant", "lanes", "llvm", "name", "type")

    def __init__(
        self, builder: Instructions, name: str, type_: Type, lanes: int, block: Block, constant: float | None = None
    ) -> None:
        self.builder: Builder = builder  # type: ignore[assignment]
        self.name = name
        self.type = type_
        self.lanes = lanes
        self.block = block
        # The value of every lane, if it is known.
        self.constant = constant
        self.llvm = type_.llvm if lanes == 1 else spell(type_, lanes)

    def __repr__(self) -> str:
        return f"{self.llvm} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A register has no value until the kernel runs. Use select or choose.")

    def __add__(self, other: Operand) -> Reg:
        return self.builder.binary("+", self, other)

    def __radd__(self, other: float) -> Reg:
        return self.builder.binary("+", self, other)

    def __sub__(self, other: Operand) -> Reg:
        return self.builder.binary("-", self, other)

    def __rsub__(self, other: float) -> Reg:
        return self.builder.binary("-", self.like(other), self)

    def __mul__(self, other: Operand) -> Reg:
        return self.builder.binary("*", self, other)

    def __rmul__(self, other: float) -> Reg:
        return self.builder.binary("*", self, other)

    def __truediv__(self, other: Operand) -> Reg:
        return self.builder.binary("/", self, other)

    def __rtruediv__(self, other: float) -> Reg:
        return self.builder.binary("/", self.like(other), self)

    def __floordiv__(self, other: Operand) -> Reg:
        return self.builder.binary("/", self, other)

    def __mod__(self, other: Operand) -> Reg:
        return self.builder.binary("%", self, other)

    def __and__(self, other: Operand) -> Reg:
        return self.builder.binary("&", self, other)

    def __or__(self, other: Operand) -> Reg:
        return self.builder.binary("|", self, other)

    def __xor__(self, other: Operand) -> Reg:
        return self.builder.binary("^", self, other)

    def __lshift__(self, other: Operand) -> Reg:
        return self.builder.binary("<<", self, other)

    def __rshift__(self, other: Operand) -> Reg:
        return self.builder.binary(">>", self, other)

    def __invert__(self) -> Reg:
        return self.builder.binary("^", self, -1)

    def __neg__(self) -> Reg:
        if self.type.is_float:
            return self.builder.pure(f"fneg {self}", self.type, self.lanes, (self,))
        return 0 - self

    def __lt__(self, other: Operand) -> Reg:
        return self.builder.compare("lt", self, other)

    def __le__(self, other: Operand) -> Reg:
        return self.builder.compare("le", self, other)

    def __gt__(self, other: Operand) -> Reg:
        return self.builder.compare("gt", self, other)

    def __ge__(self, other: Operand) -> Reg:
        return self.builder.compare("ge", self, other)

    def eq(self, other: Operand) -> Reg:
        return self.builder.compare("eq", self, other)

    def ne(self, other: Operand) -> Reg:
        return self.builder.compare("ne", self, other)

    def like(self, value: float) -> Reg:
        """A scalar constant of this register's type."""
        return self.builder.constant(self.type, value)

    def to(self, type_: Type) -> Reg:
        """Converts the number. A float that does not fit an integer type gives an unspecified value."""
        return self.builder.convert(self, type_)

    def bitcast(self, type_: Type) -> Reg:
        """The same bits. Between types of different widths, the number of lanes changes to match."""
        return self.builder.bitcast(self, type_)


Operand = Reg | float

# For floats, signed integers and unsigned integers.
_OPCODES = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("frem", "srem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
}
_FOLDS = {"+": int.__add__, "-": int.__sub__, "*": int.__mul__, "&": int.__and__, "|": int.__or__, "^": int.__xor__}
_RIGHT_IDENTITIES = {"+": 0, "-": 0, "*": 1, "/": 1, "|": 0, "^": 0, "<<": 0, ">>": 0}


def _are_constants(left: Reg, right: Operand) -> bool:
    return left.constant is not None and (not isinstance(right, Reg) or right.constant is not None)


class Instructions:
    """The straight-line half of `builder.Builder`."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.entry = self.block = Block(0, "entry")
        # Nothing is hoisted out of these blocks: no arithmetic out of the first, and no load out of the second.
        self.floor = self.load_floor = self.entry
        self.declarations: set[str] = set()
        self.count = 0
        self._numbered: dict[tuple[str, Type], Reg] = {}
        self._constants: dict[tuple[Type, float | str], Reg] = {}
        self._splats: dict[tuple[Reg, int], Reg] = {}

    def fresh(self, type_: Type, lanes: int, block: Block) -> Reg:
        self.count += 1
        return Reg(self, f"%v{self.count}", type_, lanes, block)

    def pure(self, text: str, type_: Type, lanes: int, operands: Sequence[Reg], floor: Block | None = None) -> Reg:
        known = self._numbered.get(key := (text, type_))
        if known is not None and known.block.is_open:
            return known
        block = floor or self.floor
        for operand in operands:
            if operand.block.depth > block.depth:
                block = operand.block
        self.count += 1
        result = self._numbered[key] = Reg(self, name := f"%v{self.count}", type_, lanes, block)
        block.lines.append(f"{name} = {text}")
        return result

    def ordered(self, text: str, type_: Type, lanes: int = 1) -> Reg:
        """An instruction that stays where it is written."""
        result = self.fresh(type_, lanes, self.block)
        self.block.lines.append(f"{result.name} = {text}")
        return result

    def constant(self, type_: Type, value: float) -> Reg:
        # The two zeros are equal, but for their spelling.
        known = self._constants.get(key := (type_, value or repr(value)))
        if known is None:
            value, literal = spelling.literal(type_, repr(value), value)
            known = self._constants[key] = Reg(self, literal, type_, 1, self.entry, value)
        return known

    def vector(self, type_: Type, values: Sequence[float]) -> Reg:
        """A constant with a value for each lane."""
        if (literal := spelling.vector_literal(type_, repr(listed := tuple(values)), listed)) is None:
            return self.splat(self.constant(type_, values[0]), len(values))
        return Reg(self, literal, type_, len(values), self.entry)

    def splat(self, value: Reg, lanes: int) -> Reg:
        if value.lanes == lanes:
            return value
        known = self._splats.get((value, lanes))
        if known is not None and known.block.is_open:
            return known
        assert value.lanes == 1, f"{value} meets a vector of {lanes} lanes"
        if value.constant is not None:
            known = Reg(self, f"splat ({value.llvm} {value.name})", value.type, lanes, self.entry, value.constant)
        else:
            single = f"<1 x {value.llvm}>"
            seed = self.pure(f"insertelement {single} poison, {value}, i64 0", value.type, 1, (value,))
            text = f"shufflevector {single} {seed.name}, {single} poison, <{lanes} x i32> zeroinitializer"
            known = self.pure(text, value.type, lanes, (seed,))
        self._splats[value, lanes] = known
        return known

    def unify(self, *operands: Operand) -> list[Reg]:
        """Gives numbers the type of the first register, and all of them the same lanes."""
        lanes = 1
        for operand in reversed(operands):
            if isinstance(operand, Reg):
                type_ = operand.type
                if operand.lanes > lanes:
                    lanes = operand.lanes
        values = [x if isinstance(x, Reg) else self.constant(type_, x) for x in operands]
        return values if lanes == 1 else [x if x.lanes == lanes else self.splat(x, lanes) for x in values]

    def _pair(self, left: Reg, right: Operand) -> tuple[Reg, Reg]:
        if not isinstance(right, Reg):
            right = self.constant(left.type, right)
        assert left.type.llvm == right.type.llvm, f"{left} meets {right}"
        if left.lanes == right.lanes:
            return left, right
        return (left, self.splat(right, left.lanes)) if right.lanes == 1 else (self.splat(left, right.lanes), right)

    def binary(self, operator: str, left: Reg, right: Operand) -> Reg:
        """An integer division must be unable to trap whatever branch it is written in, since it may be hoisted."""
        left, right = self._pair(left, right)
        type_ = left.type
        if not type_.is_float:
            if left.constant is not None and operator in _FOLDS:
                if right.constant is not None:
                    folded = _FOLDS[operator](int(left.constant), int(right.constant))
                    return self.splat(self.constant(type_, folded), left.lanes)
                if operator != "-" and right.type is type_:
                    left, right = right, left
            if right.constant is not None:
                if right.constant == (type_.wrap(-1) if operator == "&" else _RIGHT_IDENTITIES.get(operator)):
                    return left
        opcode = _OPCODES[operator][0 if type_.is_float else 1 if type_.is_signed else 2]
        return self.pure(f"{opcode} {left.llvm} {left.name}, {right.name}", type_, left.lanes, (left, right))

    def compare(self, relation: str, left: Reg, right: Operand) -> Reg:
        left, right = self._pair(left, right)
        if left.constant is not None and right.constant is not None and not left.type.is_float:
            holds = getattr(left.constant, f"__{relation}__")(left.type.wrap(right.constant))
            return self.splat(self.constant(BOOL, holds), left.lanes)
        if left.type.is_float:
            opcode = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
        else:
            opcode = f"icmp {'' if relation in ('eq', 'ne') else 's' if left.type.is_signed else 'u'}{relation}"
        return self.pure(f"{opcode} {left.llvm} {left.name}, {right.name}", BOOL, left.lanes, (left, right))

    def is_nan(self, value: Reg, other: Reg | None = None) -> Reg:
        """Whether either is."""
        value, other = self._pair(value, value if other is None else other)
        return self.pure(f"fcmp uno {value}, {other.name}", BOOL, value.lanes, (value, other))

    def select(self, condition: Reg, then: Operand, otherwise: Operand) -> Reg:
        """At least one of the choices is a register, which gives the type."""
        first, second = self.unify(then, otherwise)
        lanes = max(condition.lanes, first.lanes)
        first, second = self.splat(first, lanes), self.splat(second, lanes)
        if condition.constant is not None or first is second:
            return first if condition.constant else second
        text = f"select {condition.llvm} {condition.name}, {first.llvm} {first.name}, {second.llvm} {second.name}"
        return self.pure(text, first.type, lanes, (condition, first, second))

    def blend(self, condition: Reg, then: Reg, otherwise: Reg) -> Reg:
        """A `select` of floats that never becomes a branch, for a scalar condition that cannot be predicted."""
        if max(condition.lanes, then.lanes, otherwise.lanes) > 1:
            return self.select(condition, then, otherwise)
        word = I32 if then.type.bits == 32 else I64
        return self.select(condition, then.bitcast(word), otherwise.bitcast(word)).bitcast(then.type)

    def minimum(self, left: Reg, right: Operand) -> Reg:
        """For floats, `right` if either is NaN or they are equal: one instruction on x86."""
        if left.type.is_float or _are_constants(left, right):
            return self.select(left < right, left, right)
        return self.intrinsic("smin" if left.type.is_signed else "umin", left, right)

    def maximum(self, left: Reg, right: Operand) -> Reg:
        if left.type.is_float or _are_constants(left, right):
            return self.select(left > right, left, right)
        return self.intrinsic("smax" if left.type.is_signed else "umax", left, right)

    def multiply_add(self, left: Operand, right: Operand, addend: Operand) -> Reg:
        """Rounded once where the target has the instruction, and twice where it has not."""
        x, y, z = self.unify(left, right, addend)
        return self.intrinsic("fma", x, y, z) if x.type.is_float and self.target.has_fma else x * y + z

    def convert(self, value: Reg, type_: Type) -> Reg:
        source = value.type
        if source is type_:
            return value
        if value.constant is not None and not source.is_float and not type_.is_float:
            return self.splat(self.constant(type_, value.constant), value.lanes)
        if source.is_float and type_.is_float:
            opcode = "fpext" if type_.bits > source.bits else "fptrunc"
        elif source.is_float:
            opcode = "fptosi" if type_.is_signed else "fptoui"
        elif type_.is_float:
            opcode = "sitofp" if source.is_signed else "uitofp"
        elif source.bits == type_.bits:
            return self.bitcast(value, type_)
        else:
            opcode = "trunc" if type_.bits < source.bits else "sext" if source.is_signed else "zext"
        return self.pure(f"{opcode} {value} to {spell(type_, value.lanes)}", type_, value.lanes, (value,))

    def bitcast(self, value: Reg, type_: Type) -> Reg:
        if value.type.llvm == type_.llvm:
            constant = None if value.constant is None else type_.wrap(value.constant)
            return Reg(self, value.name, type_, value.lanes, value.block, constant)
        if value.constant is not None and value.type.is_float and value.type.bits == type_.bits >= 32:
            data = struct.pack("<f" if type_.bits == 32 else "<d", value.constant)
            return self.splat(self.constant(type_, int.from_bytes(data, "little")), value.lanes)
        lanes = value.lanes * value.type.bits // type_.bits
        return self.pure(f"bitcast {value} to {spell(type_, lanes)}", type_, lanes, (value,))

    def intrinsic(self, name: str, *operands: Operand, flags: Sequence[Reg] = ()) -> Reg:
        """An LLVM intrinsic, such as "sqrt" or "ctlz", whose operands and result all have one type."""
        values = self.unify(*operands)
        type_, lanes = values[0].type, values[0].lanes
        return self.pure_call(f"llvm.{name}.{spelling.suffix(type_, lanes)}", [*values, *flags], type_, lanes)

    def call_text(self, name: str, operands: Sequence[Reg], returns: str) -> str:
        self.declarations.add(spelling.declaration(returns, name, *[x.llvm for x in operands]))
        return f"call {returns} @{name}({', '.join([f'{x.llvm} {x.name}' for x in operands])})"

    def pure_call(self, name: str, operands: Sequence[Reg], type_: Type, lanes: int) -> Reg:
        """A function without effects, by its whole name."""
        return self.pure(self.call_text(name, operands, spell(type_, lanes)), type_, lanes, operands)

    def extract(self, vector: Reg, lane: Reg | int) -> Reg:
        if vector.constant is not None:
            return self.constant(vector.type, vector.constant)
        if vector.lanes == 1:
            return vector
        position = lane if isinstance(lane, Reg) else self.constant(I64, lane)
        return self.pure(f"extractelement {vector}, {position}", vector.type, 1, (vector, position))

    def insert(self, vector: Reg, value: Reg, lane: int) -> Reg:
        return self.pure(f"insertelement {vector}, {value}, i64 {lane}", vector.type, vector.lanes, (vector, value))

    def pack(self, scalars: Sequence[Reg]) -> Reg:
        vector = self.splat(scalars[0], len(scalars))
        for lane, scalar in enumerate(scalars):
            if scalar is not scalars[0]:
                vector = self.insert(vector, scalar, lane)
        return vector

    def shuffle(self, first: Reg, lanes: Sequence[int], second: Reg | None = None) -> Reg:
        """Picks lanes of `first` followed by `second`, which has as many. A negative one is left unspecified."""
        second = first if second is None else second
        if first.lanes == 1:
            return self.pack([second if lane == 1 else first for lane in lanes])
        if len(lanes) == 1:
            return self.extract(second if lanes[0] >= first.lanes else first, max(lanes[0], 0) % first.lanes)
        if len(lanes) == first.lanes and list(lanes) == list(range(first.lanes)):
            return first
        if first.type.bits == 8 and self.target.vector_bytes == 64 and len(lanes) > 32 and len(lanes).bit_count() > 1:
            # LLVM 22.1 may never finish a shuffle of bytes that fills a part of an AVX-512 register.
            first_words, second_words = (x.bitcast(U8).to(U16) for x in (first, second))
            return self.shuffle(first_words, lanes, second_words).to(first.type)
        text = f"shufflevector {first.llvm} {first.name}, {second.llvm} {second.name}, {spelling.picks(*lanes)}"
        return self.pure(text, first.type, len(lanes), (first, second))

    def any(self, mask: Reg) -> Reg:
        if mask.lanes == 1:
            return mask
        return self.pure_call(f"llvm.vector.reduce.or.v{mask.lanes}i1", [mask], BOOL, 1)

    def lane_numbers(self, lanes: int, type_: Type = I32) -> Reg:
        return self.vector(type_, range(lanes))

    def first_lanes(self, count: Reg | int, lanes: int) -> Reg:
        """The mask of lanes below `count`, which may be negative or past the last lane."""
        if isinstance(count, Reg) and count.constant is None:
            return self.lane_numbers(lanes) < self.maximum(self.minimum(count, lanes), 0).to(I32)
        known = count.constant or 0 if isinstance(count, Reg) else count
        return self.vector(BOOL, [lane < known for lane in range(lanes)])

    def offset(self, pointer: Reg, type_: Type, elements: Reg | int) -> Reg:
        """`pointer` advanced by elements of a type. A vector of them gives a vector of pointers."""
        if isinstance(elements, Reg) and (elements.constant is None or elements.lanes > 1):
            text = f"getelementptr {type_.llvm}, {pointer.llvm} {pointer.name}, {elements.llvm} {elements.name}"
            return self.pure(text, POINTER, max(pointer.lanes, elements.lanes), (pointer, elements))
        count = elements.constant if isinstance(elements, Reg) else elements
        if not count:
            return pointer
        text = f"getelementptr {type_.llvm}, {pointer.llvm} {pointer.name}, i64 {int(count)}"
        return self.pure(text, POINTER, pointer.lanes, (pointer,))

    def load(self, type_: Type, pointer: Reg, lanes: int = 1, mask: Reg | None = None, *, fixed: bool = False) -> Reg:
        """Consecutive elements, or a gather if `pointer` is a vector. Lanes that are masked off read as zero.

        `fixed` promises that the kernel does not write this memory before its last such load, which lets the load
        be numbered and hoisted out of loops.
        """
        lanes = max(lanes, pointer.lanes)
        if mask is not None and mask.constant == 1:
            mask = None
        if mask is None and pointer.lanes == 1:
            text, operands = f"load {spell(type_, lanes)}, ptr {pointer.name}, align {type_.size}", [pointer]
        else:
            assert lanes > 1, "only a vector is masked"
            operands = [pointer, self.constant(I32, type_.size), self._mask(mask, lanes)]
            operands.append(self.splat(self.constant(type_, 0), lanes))
            family = "load" if pointer.lanes == 1 else "gather"
            name = f"llvm.masked.{family}.{spelling.suffix(type_, lanes)}.{spelling.suffix(POINTER, pointer.lanes)}"
            text = self.call_text(name, operands, spell(type_, lanes))
        return self.pure(text, type_, lanes, operands, self.load_floor) if fixed else self.ordered(text, type_, lanes)

    def store(self, value: Reg, pointer: Reg, mask: Reg | None = None) -> None:
        """Consecutive elements, or a scatter, lowest lane first, if `pointer` is a vector."""
        if mask is not None and mask.constant == 1:
            mask = None
        if mask is None and pointer.lanes == 1:
            self.block.lines.append(f"store {value.llvm} {value.name}, ptr {pointer.name}, align {value.type.size}")
            return
        lanes = max(value.lanes, pointer.lanes, 1 if mask is None else mask.lanes)
        assert lanes > 1, "only a vector is masked"
        operands = [self.splat(value, lanes), pointer, self.constant(I32, value.type.size), self._mask(mask, lanes)]
        family = "store" if pointer.lanes == 1 else "scatter"
        name = f"llvm.masked.{family}.{spelling.suffix(value.type, lanes)}.{spelling.suffix(POINTER, pointer.lanes)}"
        self.block.lines.append(self.call_text(name, operands, "void"))

    def _mask(self, mask: Reg | None, lanes: int) -> Reg:
        return self.splat(self.constant(BOOL, 1) if mask is None else mask, lanes)

    def prefetch(self, pointer: Reg, level: int = 1) -> None:
        """Into the cache of that level, and those beyond it."""
        hints = [self.constant(I32, hint) for hint in (0, 4 - level, 1)]  # To be read, its locality, as data.
        self.block.lines.append(self.call_text("llvm.prefetch.p0", [pointer, *hints], "void"))

    def stack(self, size: int) -> Reg:
        """Bytes on the stack, aligned for any vector. Anything past a few KiB belongs in worker scratch."""
        pointer = self.fresh(POINTER, 1, self.entry)
        self.entry.lines.insert(0, f"{pointer.name} = alloca [{size} x i8], align {ALIGNMENT}")
        return pointer

    def table(self, values: np.ndarray) -> Reg:
        """A pointer to read-only data that is part of the code."""
        data = values.tobytes()
        name = f"table_{digest(data)}"
        self.declarations.add(spelling.table_definition(name, data, ALIGNMENT))
        return Reg(self, f"@{name}", POINTER, 1, self.entry)
