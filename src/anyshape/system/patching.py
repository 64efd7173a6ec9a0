"""The table of every patch that anyshape makes to other software, and the code that applies its rows.

The rows are written in frontends/torch/patches/table.py (PyTorch and transformers), frontends/numpy/factories.py and
capture/builtins.py. `python -m anyshape.frontends.torch.patches` prints them all.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial, reduce
from importlib import import_module
from importlib.machinery import PathFinder
from types import FunctionType, ModuleType
from typing import Any, ClassVar

from anyshape.system.forking import process_lock
from anyshape.system.versions import is_between

Switch = Callable[[bool], None]  # Turns a patch on or off. It may be given the same value twice.

PATCHES: list[Patch] = []
_originals: dict[int, object] = {}


def unpatched(value: object) -> object:
    """Returns the function that a replacement stands for while tracing, and any other value as it is."""
    return _originals.get(id(value), value)


@dataclass(frozen=True)
class Patch:
    """One row of the table. Each subclass is one way to apply the replacement."""

    target: str  # As "module:attribute", where the attribute may have dots, or be empty for the module itself.
    replacement: Any
    without_it: str  # Why the patch exists. It completes "Without it, ...".
    releases: tuple[str, str | None] | None = None  # The first and last that have the target, unless all do.
    when: ClassVar[str] = "from then on"

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_for_installed_release(self) -> bool:
        return self.releases is None or is_between(version_of(self.library), *self.releases)

    def locate(self) -> tuple[Any, str, Any]:
        """Returns the object that holds the target, the target's name in it, and the target."""
        *path, name = self.target.partition(":")[2].split(".")
        owner: Any = reduce(getattr, path, import_module(self.module))
        return owner, name, getattr(owner, name) if name else owner

    def install(self, owner: Any, name: str, original: Any) -> Switch | None:
        """Applies a lasting patch, or returns the switch of one that stands only while tracing."""
        raise NotImplementedError

    def __str__(self) -> str:
        only = f" in {self.library} {self.releases[0]} to {self.releases[1] or 'the latest'}" if self.releases else ""
        return f"{self.target}{only}, {self.when}: {_name_of(self.replacement)}\n    Without it, {self.without_it}."


class Rebind(Patch):
    """Sets the attribute to `replacement(original)`."""

    def install(self, owner: Any, name: str, original: Any) -> None:
        setattr(owner, name, self.replacement(original))


class RebindWhileTracing(Patch):
    when = "while tracing"

    def install(self, owner: Any, name: str, original: Any) -> Switch:
        ours = self.replacement(original)
        _originals[id(ours)] = original
        return lambda is_on: setattr(owner, name, ours if is_on else original)


class Hook(Patch):
    """Passes the replacement to the target, which is a library's function for registering hooks."""

    def install(self, owner: Any, name: str, original: Any) -> None:
        original(self.replacement)


class Patches:
    """Adds rows to the table and installs them. In a `with`, their switches stay on until the last thread leaves.

    With `waits_for_import`, `install` passes over a row until someone else has imported its module.
    """

    def __init__(self, *rows: Patch, waits_for_import: bool = False) -> None:
        PATCHES.extend(rows)
        self._pending, self._waits_for_import = list(rows), waits_for_import
        self._switches: list[Switch] = []
        self._users, self._lock = 0, process_lock()
        if not waits_for_import:
            self.install()

    def install(self) -> None:
        with self._lock:
            for row in [row for row in self._pending if not (self._waits_for_import and _is_still_to_come(row))]:
                self._pending.remove(row)
                try:
                    if row.is_for_installed_release and (switch := row.install(*row.locate())):
                        self._switches.append(switch)
                except (AttributeError, ImportError):
                    missing = f"anyshape cannot patch {row.target}, which {row.library} {version_of(row.library)} lacks"
                    warnings.warn(f"{missing}. Without the patch, {row.without_it}", RuntimeWarning, stacklevel=2)

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *exception: object) -> None:
        self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._users += change
            for switch in self._switches:
                switch(self._users > 0)


def version_of(library: str) -> str:
    if library in sys.stdlib_module_names:
        return sys.version.split()[0]
    return str(getattr(sys.modules.get(library), "__version__", "of an unknown version"))


def _is_still_to_come(row: Patch) -> bool:
    """Returns whether the row's module may be imported later. One that its library lacks has to be reported."""
    return not sys.modules.get(row.library) or (row.module not in sys.modules and _can_find(row.module))


@cache
def _can_find(module: str) -> bool:
    """Looks for a module of an imported library. `importlib.util.find_spec` would import the packages above it."""
    name, *parts = module.split(".")
    path = getattr(sys.modules[name], "__path__", [])
    for part in parts:
        if (spec := PathFinder.find_spec(name := f"{name}.{part}", path)) is None:
            return False
        path = spec.submodule_search_locations or []
    return True


def _name_of(replacement: Any) -> str:
    if isinstance(replacement, partial):
        return f"{_name_of(replacement.func)}({', '.join(map(_name_of, replacement.args))})"
    if isinstance(replacement, ModuleType):
        return "a copy of the module that holds our functions"
    if not isinstance(replacement, FunctionType):
        return getattr(replacement, "__name__", repr(replacement))
    return f"{replacement.__globals__['__name__']}.{replacement.__code__.co_qualname.partition('.')[0]}"
