"""Maps: each element of a result follows from the same element of each operand. All have one shape."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from jax_keel.ir import dtypes
from jax_keel.ir.axes import AxisMap, following
from jax_keel.ir.dtypes import BOOL, DType
from jax_keel.ir.graph import Op, Type, Value
from jax_keel.ir.ops.views import broadcast_in_dim

Direction = Literal["EQ", "NE", "LT", "LE", "GT", "GE"]


class Map(Op):
    arity: ClassVar[int]
    # Rough cycles for a vector of float32.
    float_cycles: ClassVar[float]

    def __init_subclass__(cls, name: str, arity: int = 1, cycles: float = 0.5, is_stablehlo: bool = True) -> None:
        super().__init_subclass__(name)
        cls.arity, cls.float_cycles, cls.is_stablehlo = arity, cycles, is_stablehlo

    @classmethod
    def of(cls, *operands: Value) -> Value:
        return cls(list(operands)).results[0]

    def result_dtype(self, dtype: DType) -> DType:
        return dtype

    def infer(self) -> list[Type]:
        return [(self.result_dtype(self.operands[-1].dtype), self.operands[0].shape)]

    def is_valid(self) -> bool:
        alike = self.operands[isinstance(self, Select) :]
        has_one_shape = all(x.shape == self.result.shape for x in self.operands)
        return len(self.operands) == self.arity and has_one_shape and len({x.dtype for x in alike}) == 1

    def axis_map(self) -> AxisMap:
        return self._axis_map(*[following(range(x.rank)) for x in self.operands])

    @property
    def is_cheap(self) -> bool:
        """About as quick to compute again as to load."""
        return self.float_cycles <= 1

    @property
    def cycles(self) -> float:
        dtype, cycles = self.operands[0].dtype, self.float_cycles
        if dtype.is_complex:
            return cycles * (6 if cycles > 1 or isinstance(self, Multiply) else 2)
        return cycles + 2 if dtype.is_float and dtype.bits < 32 else cycles

    @property
    def flops(self) -> int:
        return self.result.size * (1 + isinstance(self, Fma))


# fmt: off
class Add(Map, name="add", arity=2): ...
class And(Map, name="and", arity=2): ...
class Atan2(Map, name="atan2", arity=2, cycles=16): ...
class Cbrt(Map, name="cbrt", cycles=35): ...
class Ceil(Map, name="ceil"): ...
class Clamp(Map, name="clamp", arity=3, cycles=1): ...
class Cosine(Map, name="cosine", cycles=11): ...
class CountLeadingZeros(Map, name="count_leading_zeros", cycles=4): ...
class Digamma(Map, name="digamma", cycles=35, is_stablehlo=False): ...
class Divide(Map, name="divide", arity=2, cycles=4): ...
class Erf(Map, name="erf", cycles=16, is_stablehlo=False): ...
class ErfInv(Map, name="erf_inv", cycles=16, is_stablehlo=False): ...
class Exp2(Map, name="exp2", cycles=8): ...
class Exponential(Map, name="exponential", cycles=8): ...
class ExponentialMinusOne(Map, name="exponential_minus_one", cycles=8): ...
class Floor(Map, name="floor"): ...
class Fma(Map, name="fma", arity=3, is_stablehlo=False): ...
class Lgamma(Map, name="lgamma", cycles=35, is_stablehlo=False): ...
class Log(Map, name="log", cycles=11): ...
class Log2(Map, name="log2", cycles=11): ...
class LogPlusOne(Map, name="log_plus_one", cycles=11): ...
class Logistic(Map, name="logistic", cycles=11): ...
class Maximum(Map, name="maximum", arity=2, cycles=1): ...
class Minimum(Map, name="minimum", arity=2, cycles=1): ...
class Multiply(Map, name="multiply", arity=2): ...
class Negate(Map, name="negate"): ...
class Not(Map, name="not"): ...
class Or(Map, name="or", arity=2): ...
class Popcnt(Map, name="popcnt", cycles=4): ...
class Power(Map, name="power", arity=2, cycles=50): ...
class Remainder(Map, name="remainder", arity=2, cycles=8): ...
class RoundNearestAfz(Map, name="round_nearest_afz", cycles=1): ...
class RoundNearestEven(Map, name="round_nearest_even"): ...
class Rsqrt(Map, name="rsqrt", cycles=8): ...
class ShiftLeft(Map, name="shift_left", arity=2): ...
class ShiftRightArithmetic(Map, name="shift_right_arithmetic", arity=2): ...
class ShiftRightLogical(Map, name="shift_right_logical", arity=2): ...
class Sign(Map, name="sign", cycles=1): ...
class Sine(Map, name="sine", cycles=11): ...
class Sqrt(Map, name="sqrt", cycles=4): ...
class Subtract(Map, name="subtract", arity=2): ...
class Tan(Map, name="tan", cycles=16): ...
class Tanh(Map, name="tanh", cycles=11): ...
class Xor(Map, name="xor", arity=2): ...
# fmt: on


class Abs(Map, name="abs"):
    result_dtype = staticmethod(dtypes.component)


class Real(Map, name="real"):
    result_dtype = staticmethod(dtypes.component)


class Imag(Map, name="imag"):
    result_dtype = staticmethod(dtypes.component)


class Complex(Map, name="complex", arity=2):
    def result_dtype(self, dtype: DType) -> DType:
        return dtypes.C64 if dtype is dtypes.F32 else dtypes.C128


class IsFinite(Map, name="is_finite"):
    def result_dtype(self, dtype: DType) -> DType:
        return BOOL


class NextAfter(Map, name="next_after", arity=2, cycles=6, is_stablehlo=False):
    def is_valid(self) -> bool:
        return super().is_valid() and self.result.dtype in (dtypes.F32, dtypes.F64)


class Compare(Map, name="compare", arity=2):
    comparison_direction: Direction
    # Otherwise the operands' type decides.
    compare_type: Literal["TOTALORDER"] | None = None

    @classmethod
    def read(cls, attributes: dict[str, Any], rank: int) -> dict[str, Any]:
        return attributes if attributes.get("compare_type") == "TOTALORDER" else attributes | {"compare_type": None}

    def result_dtype(self, dtype: DType) -> DType:
        return BOOL


class Select(Map, name="select", arity=3):
    def is_valid(self) -> bool:
        return super().is_valid() and self.operand.dtype is BOOL


class Convert(Map, name="convert", cycles=1):
    def result_dtype(self, dtype: DType) -> DType:
        return self.result.dtype


class BitcastConvert(Map, name="bitcast_convert"):
    """Between types of one width."""

    def result_dtype(self, dtype: DType) -> DType:
        return self.result.dtype

    def is_valid(self) -> bool:
        return self.operand.dtype.bits == self.result.dtype.bits


class ReducePrecision(Map, name="reduce_precision", cycles=4):
    exponent_bits: int
    mantissa_bits: int


class Threefry2x32(Map, name="threefry2x32", arity=4, cycles=35, is_stablehlo=False):
    """Two words of random bits from two of a key and two of a counter."""

    def infer(self) -> list[Type]:
        return super().infer() * 2


def compare(direction: Direction, x: Value, y: Value, *, total_order: bool = False) -> Value:
    return Compare([x, y], comparison_direction=direction, compare_type="TOTALORDER" if total_order else None).result


def select(predicate: Value, on_true: Value, on_false: Value) -> Value:
    """The predicate may be of rank 0."""
    if predicate.shape != on_true.shape:
        predicate = broadcast_in_dim(predicate, on_true.shape, ())
    return Select.of(predicate, on_true, on_false)


def convert(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else Convert([x], [(dtype, x.shape)]).result


def bitcast_convert(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else BitcastConvert([x], [(dtype, x.shape)]).result
