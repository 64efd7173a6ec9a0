"""Lets `pickle` and `torch.load` open what release 0.1.0 pickled, which names classes and functions by old paths."""

from __future__ import annotations

import sys
from functools import partial
from pkgutil import resolve_name
from types import ModuleType

_MOVED = {
    "frontends.torch.stand_in": {"stand_in_for": "frontends.torch.interop.compiled_module:compile_module"},
    "jit.frontend": {"frontend_of": "call.library:frontend_of"},
    "jit.loading": {"_unpickled": "saved.load:_unpickled"},
    "jit.loaded_results": {"Record": "saved.classes:Record", "NamedItems": "saved.classes:NamedItems"},
    "source": {"SourceLine": "introspect.frames:SourceLine"},
}


def _find(names: dict[str, str], name: str) -> object:
    if name not in names:
        raise AttributeError(name)
    return resolve_name(f"anyshape.{names[name]}")


for _old, _names in _MOVED.items():
    _module = sys.modules[f"anyshape.{_old}"] = ModuleType(f"anyshape.{_old}")
    vars(_module)["__getattr__"] = partial(_find, _names)
