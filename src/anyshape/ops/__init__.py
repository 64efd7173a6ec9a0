"""The operators, one family a file. Importing this package defines them all."""

import importlib
import pkgutil

from anyshape.ops.definition import PRIMITIVES, Pattern, Primitive

__all__ = ["BUILT_IN_PRIMITIVES", "PRIMITIVES", "Pattern", "Primitive"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

BUILT_IN_PRIMITIVES = frozenset(PRIMITIVES.values())
