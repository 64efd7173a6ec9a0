"""Programs as bytes, for the disk cache alone. Its entries are machine code, so a pickle asks for no more trust."""

from __future__ import annotations

import io
import logging
import pickle
from collections.abc import Iterable
from typing import Any

from anyshape.backends.llvm import cache
from anyshape.dispatch import Operator
from anyshape.ops import BUILT_IN_PRIMITIVES, PRIMITIVES, Primitive
from anyshape.runtime.executable import Executable
from anyshape.shapes import Expr, Real, Size
from anyshape.shapes.expr import Monomial, product, total
from anyshape.support.interning import intern, intern_arguments
from anyshape.system.gc import collector_paused

logger = logging.getLogger(cache.__name__)


def store(key: str | None, item: object) -> None:
    if key is None:
        return
    try:
        _Pickler(file := io.BytesIO()).dump(item)
    except (pickle.PicklingError, RecursionError, TypeError, AttributeError) as error:
        logger.warning("cannot store an entry: %r", error)
    else:
        cache.put(key, file.getvalue())


def fetch(key: str | None) -> Any:
    """Returns the stored item, or None. Each executable in it gets its code from the cache, or by compiling."""
    if stored := cache.get(key):
        with collector_paused():
            return pickle.loads(stored)
    return None


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._intern_arguments = intern_arguments()

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        if kind is Expr:
            return _polynomial, (item.terms,)
        if issubclass(kind, Expr):
            return intern, self._intern_arguments[id(item)]
        if kind is Real:
            return Real, (item.bits,)
        if kind is Executable:
            return Executable, (item.graph, item.target, item.key_text)
        if issubclass(kind, Primitive) and item in BUILT_IN_PRIMITIVES:
            return _primitive, (item.operator,)
        return NotImplemented


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """Builds the polynomial again, since atoms that print alike may sort in another order in this process."""
    return total(product(monomial) * scale for monomial, scale in terms)


def _primitive(operator: Operator) -> Primitive:
    return PRIMITIVES[operator]
