"""How elements are held, and the Triton code for each function of them. It rounds as the CPU's code does."""

from __future__ import annotations

import math
from typing import Any

from anyshape.backends.cuda.writer import Term, Writer
from anyshape.shapes.floats import bits_of
from anyshape.tensor import DType

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "shl": "<<", "shr": ">>"}
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_IN_SIGNATURES = {DType.bool: "u8", DType.float16: "fp16", DType.float32: "fp32", DType.float64: "fp64"}
# erfc(x) = 2**(x * p(x)) within 4e-8, for every x from 0 on. The constant term comes first.
_LOG2_ERFC = (
    -1.62791014, -0.918388665, -0.148638114, 0.0286531318, -0.00129675877, -0.0011292164, 0.000321479194,
    -2.86646791e-05,
)  # fmt: skip


def register_type(dtype: DType) -> str:
    return "tl.int1" if dtype is DType.bool else f"tl.{dtype.name}"


def memory_type(dtype: DType) -> str:
    return "tl.uint8" if dtype is DType.bool else register_type(dtype)


def pointer_type(dtype: DType) -> str:
    """Returns the pointer type as it is written in a Triton kernel's signature."""
    return "*" + _IN_SIGNATURES.get(dtype, dtype.short)


def constant(writer: Writer, value: Any, dtype: DType) -> Term:
    if dtype is not dtype.arithmetic:
        return cast(writer, constant(writer, value, dtype.arithmetic), dtype.arithmetic, dtype)
    if not dtype.is_floating_point or (math.isfinite(value) and repr(value) != "-0.0"):
        return writer.let(f"tl.full([], {value!r}, {register_type(dtype)})")
    wide = writer.let(f"tl.full([], {bits_of(value)}, tl.int64).to(tl.float64, bitcast=True)")  # These have no literal.
    return cast(writer, wide, DType.float64, dtype)


def cast(writer: Writer, value: Term, source: DType, dtype: DType) -> Term:
    if source is dtype:
        return value
    if source.arithmetic not in (source, dtype) or dtype.arithmetic not in (source, dtype):
        return cast(writer, cast(writer, value, source, DType.float32), DType.float32, dtype)
    if dtype is DType.bool:
        return writer.let("{} != 0", value)
    if source.is_floating_point and not dtype.is_floating_point:  # What does not fit wraps from 64 bits.
        value = writer.let("{}.to(tl.int64)", value)
    return writer.let(f"{{}}.to({register_type(dtype)})", value)


def apply(writer: Writer, name: str, dtype: DType, *operands: Term) -> Term:
    """Emits an elementwise function. `dtype` is that of the operands."""
    if name in ("div", "fmod") and not dtype.is_floating_point:
        return _divide_integers(writer, name, dtype, *operands)
    return writer.let(template_of(name, dtype), *operands)


def template_of(name: str, dtype: DType) -> str:
    name = _ON_BOOLS.get(name, name) if dtype is DType.bool else name
    if name in _OPERATORS:
        return f"{{0}} {_OPERATORS[name]} {{1}}"
    match name:
        case "not":
            return "~{0}"
        case "abs":
            return "tl.abs({0})"
        case "neg":  # Triton's own subtracts from zero, which loses the sign of a zero.
            return "{0} * -1.0" if dtype.is_floating_point else "-{0}"
        case "maximum" | "minimum":
            return f"tl.{name}({{0}}, {{1}}{', propagate_nan=tl.PropagateNan.ALL' * dtype.is_floating_point})"
        case "div":  # Triton's own for float32 is approximate, as is its square root.
            return "tl.div_rn({0}, {1})" if dtype is DType.float32 else "{0} / {1}"
        case "sqrt":
            return "tl.sqrt_rn({0})" if dtype is DType.float32 else "tl.sqrt({0})"
        case "pow" | "atan2" | "fmod":
            return f"libdevice.{name}({{0}}, {{1}})"
    return f"libdevice.{'rint' if name == 'round' else name}({{0}})"


def normal_exp2(writer: Writer, x: Term) -> Term:
    """Returns `2**x` for a float32, with zero for a denormal result. It is one instruction, and Triton's is five."""
    return writer.let("tl.inline_asm_elementwise('ex2.approx.ftz.f32 $0, $1;', '=f,f', [{}], tl.float32, True, 1)", x)


def one_plus_erf(writer: Writer, x: Term) -> Term:
    """Returns GELU's `1 + erf(x)` for a float32. It needs no care near zero, so takes a third of erf's instructions."""
    magnitude = writer.let("tl.abs({})", x)
    total, *lower = (constant(writer, coefficient, DType.float32) for coefficient in reversed(_LOG2_ERFC))
    for coefficient in lower:
        total = writer.let("tl.fma({}, {}, {})", total, magnitude, coefficient)
    tail = normal_exp2(writer, writer.let("{} * {}", total, magnitude))
    return writer.let("tl.where({0} < 0, {1}, 2.0 - {1})", x, tail)


def _divide_integers(writer: Writer, name: str, dtype: DType, x: Term, divisor: Term) -> Term:
    """Divides magnitudes, since Triton assumes that consecutive numbers share a quotient as positive ones do.

    A zero divisor has been refused, but may sit in an idle lane.
    """
    own = register_type(dtype)
    magnitudes = (writer.let(f"tl.abs({{}}).to(tl.uint{8 * dtype.itemsize})", term) for term in (x, divisor))
    sign = "//" if name == "div" else "%"
    result = writer.let(f"({{0}} {sign} tl.where({{1}} == 0, {{1}} + 1, {{1}})).to({own})", *magnitudes)
    if not dtype.is_signed:
        return result
    is_negative = writer.let("({0} < 0) ^ ({1} < 0)" if name == "div" else "{0} < 0", x, divisor)
    return writer.let("tl.where({0}, -{1}, {1})", is_negative, result)
