"""Symbolic sizes: expressions, their bounds, conditions on them, and what a trace knows about them."""

from anyshape.shapes.algebra import ceil_div, floor_div, maximum, minimum, mod, round_up, substitute
from anyshape.shapes.bounds import is_nonnegative, lies_below
from anyshape.shapes.conditions import Condition, all_of, any_of, eq, ge, gt, le, lt, ne, negate
from anyshape.shapes.environment import (
    Complaint,
    EntryCheck,
    ShapeEnvironment,
    assume,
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
from anyshape.shapes.symint import SymInt, to_user

__all__ = [
    "Complaint", "Condition", "EntryCheck", "Expr", "ShapeEnvironment", "Size", "SymInt", "Symbol", "all_of", "any_of",
    "assume", "ceil_div", "decide", "eq", "evaluate", "extent_of", "floor_div", "ge", "gt", "guard", "is_nonnegative",
    "known", "le", "lies_below", "loop_index", "lt", "maximum", "minimum", "mod", "ne", "negate", "product", "require",
    "round_up", "simplify", "specialise", "stride_of", "substitute", "symbol", "symbols_of", "to_user", "total",
]  # fmt: skip
