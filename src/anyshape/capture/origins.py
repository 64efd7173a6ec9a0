"""Sorts Python code by the module that it comes from, which says how the observer treats it."""

from __future__ import annotations

import enum
import sys
from functools import lru_cache


class Origin(enum.Enum):
    USER = enum.auto()  # This covers every library that is not named below.
    LIBRARY = enum.auto()  # The tensor library's own Python is observed too, and already handles symbolic sizes.
    STANDARD = enum.auto()  # It is observed where observed code calls it, and not where we do.
    OURS = enum.auto()
    MACHINERY = enum.auto()  # It answers from its arguments, and its caches are not the program's state.
    LOGGING = enum.auto()  # It runs for real while the code is traced, and is not replayed.
    IMPORTING = enum.auto()  # It runs for real, outside the trace.


# A front end adds its library's modules. The longest prefix of a module's name decides.
ORIGINS: dict[str, Origin] = {
    "anyshape": Origin.OURS,
    "numpy": Origin.STANDARD,
    **dict.fromkeys(["abc", "inspect", "re", "typing", "typing_extensions"], Origin.MACHINERY),
    **dict.fromkeys(["logging", "warnings", "_py_warnings"], Origin.LOGGING),
    **dict.fromkeys(["importlib", "_frozen_importlib", "_frozen_importlib_external"], Origin.IMPORTING),
}


def set_origins(origins: dict[str, Origin]) -> None:
    ORIGINS.update(origins)
    _origin_of.cache_clear()


def origin_of(module_name: object) -> Origin:
    return _origin_of(module_name) if type(module_name) is str else Origin.USER


@lru_cache(maxsize=1 << 11)
def _origin_of(name: str) -> Origin:
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:  # A user's own `code.py` may share its name with a standard module.
        path = getattr(sys.modules.get(package), "__file__", None)
        if path is not None and not path.startswith((sys.base_prefix, sys.base_exec_prefix)):
            return Origin.USER
    while name and name not in ORIGINS:
        name = name.rpartition(".")[0]
    return ORIGINS.get(name, Origin.STANDARD if package in sys.stdlib_module_names else Origin.USER)
