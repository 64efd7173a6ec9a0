"""How elements are held in memory and in registers, and the instructions for each function of them."""

from __future__ import annotations

from anyshape.backends.llvm.float64 import FLOAT64_FUNCTIONS
from anyshape.backends.llvm.ir import Value
from anyshape.backends.llvm.target import Target
from anyshape.backends.llvm.transcendental import FLOAT32_FUNCTIONS, call_math_library
from anyshape.backends.llvm.trigonometry import FLOAT32_INVERSES, sine_or_cosine
from anyshape.tensor import DType

_INTRINSICS = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint", "sqrt": "sqrt", "abs": "fabs"}
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


def register_type(dtype: DType) -> str:
    """A float16 or bfloat16 is held as the float32 that equals it."""
    if dtype.is_floating_point:
        return "double" if dtype is DType.float64 else "float"
    return "i1" if dtype is DType.bool else f"i{8 * dtype.itemsize}"


def memory_type(dtype: DType) -> str:
    return register_type(dtype) if dtype in (DType.float32, DType.float64) else f"i{8 * dtype.itemsize}"


def from_memory(bits: Value, dtype: DType, target: Target) -> Value:
    if dtype is DType.bool:
        return bits.differs(0)
    if dtype is DType.bfloat16:
        return (bits.cast("zext", "i32") << 16).cast("bitcast", "float")
    if dtype is DType.float16:
        return bits.cast("bitcast", "half").cast("fpext", "float") if target.converts_float16 else _widen_half(bits)
    return bits


def to_memory(value: Value, dtype: DType, target: Target) -> Value:
    """Rounds to the nearest, ties to even."""
    if dtype is DType.bool:
        return value.cast("zext", "i8")
    if dtype is DType.bfloat16:
        bits = value.cast("bitcast", "i32")
        return value.differs(value).select(0x7FC0, (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16).cast("trunc", "i16")
    if dtype is DType.float16:
        if not target.converts_float16:
            return _narrow_half(value)
        # LLVM would join this with a narrowing of a float64, into a call of a function that the process may lack.
        return value.intrinsic("arithmetic.fence").cast("fptrunc", "half").cast("bitcast", "i16")
    return value


def _widen_half(half: Value) -> Value:
    bits = half.cast("zext", "i32")
    shifted = (bits & 0x7FFF) << 13
    # No float32 denormal arises on the way: they are slow, and the processor may be set to flush them.
    denormal = ((bits & 0x3FF).cast("sitofp", "float") * 2.0**-24).cast("bitcast", "i32")
    finite = (shifted < 0x400 << 13).select(denormal, shifted + (112 << 23))
    magnitude = (shifted < 0x7C00 << 13).select(finite, shifted | 0x7F800000)
    return (magnitude | ((bits & 0x8000) << 16)).cast("bitcast", "float")


def _narrow_half(value: Value) -> Value:
    magnitude = value.intrinsic("fabs")
    bits = magnitude.cast("bitcast", "i32")
    normal = (bits - (112 << 23) + ((bits >> 13) & 1) + 0xFFF) >> 13
    denormal = (magnitude + 0.5).cast("bitcast", "i32") - 0x3F000000  # Floats near 0.5 are as far apart as these.
    result = (magnitude < 2.0**-14).select(denormal, normal.at_most(0x7C00))
    result = value.differs(value).select(0x7E00, result)
    return (result | ((value.cast("bitcast", "i32") >> 16) & 0x8000)).cast("trunc", "i16")


def cast(value: Value, source: DType, dtype: DType, target: Target) -> Value:
    element = register_type(dtype)
    if dtype is source:
        return value
    if dtype is DType.bool:
        return value.differs(0)
    if dtype.is_floating_point:
        if not source.is_floating_point:
            value = value.cast("sitofp" if source.is_signed else "uitofp", element)
        elif value.element != element:
            value = value.cast("fpext" if element == "double" else "fptrunc", element)
        return from_memory(to_memory(value, dtype, target), dtype, target)
    if source.is_floating_point:  # Out of range the result is arbitrary, as in C++, but it must be some value.
        source = DType.int32 if dtype.limits[1] < 2**31 else DType.int64
        value = value.cast("fptosi", register_type(source)).frozen()
    if value.element == element:
        return value
    narrows = source.itemsize > dtype.itemsize
    return value.cast("trunc" if narrows else "sext" if source.is_signed else "zext", element)


def apply(name: str, dtype: DType, *operands: Value) -> Value:
    """Emits an elementwise function. `dtype` is that of the operands."""
    x, other = operands[0], operands[-1]
    name = _ON_BOOLS.get(name, name) if dtype is DType.bool else name
    order = "o" if dtype.is_floating_point else "s" if dtype.is_signed else "u"
    match name:
        case "add" | "sub" | "mul" | "and" | "or" | "xor" | "shl":
            return x.binary(f"f{name}" if x.is_float else name, other)
        case "shr":
            return x.binary("ashr" if dtype.is_signed else "lshr", other)
        case "not":
            return ~x
        case "eq":
            return x.equals(other)
        case "ne":
            return x.differs(other)
        case "lt" | "le":
            return x.compare(order + name, other)
        case "maximum" | "minimum":
            # A NaN in `x` stays because the comparison fails; one in `other` is asked for.
            replaced = x.compare(order + ("lt" if name == "maximum" else "gt"), other)
            return (replaced | other.differs(other) if x.is_float else replaced).select(other, x)
    return _apply_to_floats(name, *operands) if x.is_float else _apply_to_integers(name, dtype, x, other)


def _apply_to_integers(name: str, dtype: DType, x: Value, divisor: Value) -> Value:
    if name == "neg":
        return x.like(0) - x
    if name == "abs":
        return (x < 0).select(x.like(0) - x, x) if dtype.is_signed else x
    instruction = {"div": "div", "fmod": "rem"}[name]
    if divisor.name.removeprefix("-").isdigit() and int(divisor.name) not in (0, -1):
        # As an operand of the division itself, a constant stays one when functions are merged.
        return x.binary(f"{'s' if dtype.is_signed else 'u'}{instruction}", divisor)
    # A zero divisor has been refused, but may sit in an idle lane. It, and the least integer over -1, would trap.
    if not dtype.is_signed:
        return x.binary(f"u{instruction}", divisor.equals(0).select(1, divisor))
    negates = divisor.equals(-1)
    result = x.binary(f"s{instruction}", (negates | divisor.equals(0)).select(1, divisor))
    return negates.select(x.like(0) - x, result) if name == "div" else result


def _apply_to_floats(name: str, *operands: Value) -> Value:
    x = operands[0]
    if name == "neg":
        return x.function.emit(f"fneg {x}", x.element, x.lanes)
    if name == "div":
        return x / operands[1]
    if name in _INTRINSICS:
        return x.intrinsic(_INTRINSICS[name])
    if name in ("sin", "cos"):
        return sine_or_cosine(name, x)
    if x.element == "float" and (function := FLOAT32_FUNCTIONS.get(name) or FLOAT32_INVERSES.get(name)):
        return function(*operands)
    if x.element == "double" and name in FLOAT64_FUNCTIONS:
        return FLOAT64_FUNCTIONS[name](x)
    return call_math_library(name, *operands)
