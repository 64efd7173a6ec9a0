"""The dispatcher: schemas, dispatch keys, kernel tables and calls. It knows no particular operator."""

from anyshape.dispatch.keys import Alias, Key, adjust_keys, local_keys
from anyshape.dispatch.operator import Operator, all_operators, define, define_built_in, find_operator
from anyshape.dispatch.revisions import revision
from anyshape.dispatch.schema import Schema
from anyshape.dispatch.stored_calls import stored_call, why_not_loadable
from anyshape.dispatch.table import Handle, fallthrough, register_fallback

__all__ = [
    "Alias", "Handle", "Key", "Operator", "Schema", "adjust_keys", "all_operators", "define", "define_built_in",
    "fallthrough", "find_operator", "local_keys", "register_fallback", "revision", "stored_call", "why_not_loadable",
]  # fmt: skip
