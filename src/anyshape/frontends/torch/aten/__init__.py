"""ATen operators in terms of ours, one family a file. One that is not here is decomposed by PyTorch, if it can be."""

import importlib
import pkgutil

from anyshape.frontends.torch.aten.table import TRANSLATIONS, Translation

__all__ = ["TRANSLATIONS", "Translation"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
