"""Symbolic sizes: expressions, their bounds, conditions on them, and what a trace knows about them."""

from anyshape.shapes.algebra import ceil_div, floor_div, is_negative, maximum, minimum, mod, round_up, substitute
from anyshape.shapes.bounds import is_nonnegative, lies_below
from anyshape.shapes.checks import BindingPoint, ErrorTemplate, SizeCheck
from anyshape.shapes.conditions import Condition, all_of, any_of, eq, ge, gt, le, lt, ne, negate
from anyshape.shapes.environment import (
    ShapeEnvironment,
    assume,
    can_guard,
    decide,
    guard,
    known,
    require,
    simplify,
    specialise,
)
from anyshape.shapes.expr import (
    Expr,
    Size,
    Symbol,
    evaluate,
    extent_of,
    loop_index,
    product,
    stride_of,
    symbol,
    symbols_of,
    total,
)
from anyshape.shapes.floats import Real
from anyshape.shapes.numbers import Symbolic, SymBool, SymFloat, SymInt, to_user, to_user_float

__all__ = [
    "BindingPoint", "Condition", "ErrorTemplate", "Expr", "Real", "ShapeEnvironment", "Size", "SizeCheck", "SymBool",
    "SymFloat", "SymInt", "Symbol", "Symbolic", "all_of", "any_of", "assume", "can_guard", "ceil_div", "decide", "eq",
    "evaluate", "extent_of", "floor_div", "ge", "gt", "guard", "is_negative", "is_nonnegative", "known", "le",
    "lies_below", "loop_index", "lt", "maximum", "minimum", "mod", "ne", "negate", "product", "require", "round_up",
    "simplify", "specialise", "stride_of", "substitute", "symbol", "symbols_of", "to_user", "to_user_float", "total",
]  # fmt: skip
