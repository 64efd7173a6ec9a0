"""Schemas, keys, tables and calls. Knows no particular operator."""

from anyshape.dispatch.keys import Alias, Key, adjust_keys
from anyshape.dispatch.operator import Operator, all_operators, define, find_operator, register_fallback
from anyshape.dispatch.schema import Schema

__all__ = [
    "Alias", "Key", "Operator", "Schema", "adjust_keys", "all_operators", "define", "find_operator",
    "register_fallback",
]  # fmt: skip
