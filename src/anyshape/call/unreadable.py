"""Objects of other libraries' C code among the arguments, such as the `Encoding`s in a tokenizer's batch.

No guard can look into one, and each call has new ones. So a trace gets a placeholder, and ends if the code uses that.
"""

from __future__ import annotations

import sys
from types import BuiltinFunctionType
from typing import Any

from anyshape.introspect.observation import RunEagerly

_KNOWN_PACKAGES = frozenset({"anyshape", "numpy", "torch", *sys.stdlib_module_names})
_USES = "getitem", "setitem", "len", "iter", "next", "contains", "bool", "repr", "format", "add", "eq", "reduce_ex"


def is_unreadable(kind: type) -> bool:
    is_native = type(vars(kind).get("__new__")) is BuiltinFunctionType and "__call__" not in vars(kind)
    return is_native and str(kind.__module__).partition(".")[0] not in _KNOWN_PACKAGES


def _end_trace(*args: object) -> Any:
    raise RunEagerly("the code uses an argument that is written in C")


class _Placeholder:
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        is_ours = str(sys._getframe(1).f_globals.get("__name__")).startswith("anyshape.")
        return object.__getattribute__(self, name) if is_ours else _end_trace()


for _name in _USES:
    setattr(_Placeholder, f"__{_name}__", _end_trace)
UNREADABLE = _Placeholder()
