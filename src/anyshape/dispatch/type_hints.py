"""Compares a kernel's Python annotations with a schema's types. An annotation that cannot be read is accepted."""

from __future__ import annotations

import builtins
import typing
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, NamedTuple

import numpy as np

from anyshape.dispatch.binding import PYTHON_TYPES
from anyshape.dispatch.parts import Type
from anyshape.shapes import Expr, SymInt


class Choice(NamedTuple):
    """One member of a union: a class, and the annotations in its brackets."""

    origin: Any
    parameters: tuple[Any, ...] = ()


class Annotations:
    """The annotations of one kernel, whose strings are read in the globals of its module."""

    def __init__(self, scope: Mapping[str, Any]) -> None:
        # A name that was imported inside a function, or only for type checkers, is most likely the usual one.
        ours = {kind.__name__: kind for kinds in PYTHON_TYPES.values() for kind in kinds}
        self._scopes = (scope, vars(builtins), ours, vars(typing))

    def __getitem__(self, name: str) -> Any:
        value = next((scope[name] for scope in self._scopes if name in scope), Any)
        return typing.ForwardRef(value) if isinstance(value, str) else value  # A plain string has no `|`.

    def accepts(self, annotation: Any, kind: Type) -> bool:
        """Returns whether a parameter with this annotation accepts values of this schema type."""
        choices = self._choices(annotation)
        if choices is None:
            return True
        if kind.element is None:
            classes = PYTHON_TYPES.get(kind.name)
            if classes is None or (kind.name == "SymInt" and Choice(SymInt) in choices):
                return True
            return any(_is_subclass(classes[0], choice.origin) for choice in choices)
        if kind.name == "?":
            return Choice(NoneType) in choices and self.accepts(annotation, kind.element)
        element = kind.element
        return any(
            _is_sequence(choice, kind.length) and all(self.accepts(item, element) for item in _items(choice))
            for choice in choices
        )

    def fits(self, annotation: Any, kinds: tuple[Type, ...]) -> bool:
        """Returns whether every value that this return annotation allows fits these result types."""
        return all(self._choice_fits_all(choice, kinds) for choice in self._choices(annotation) or ())

    def _choice_fits_all(self, choice: Choice, kinds: tuple[Type, ...]) -> bool:
        if len(kinds) < 2:
            return self._choice_fits(choice, kinds[0]) if kinds else choice.origin is NoneType
        items = _items(choice)
        pairs = zip(items * len(kinds) if len(items) == 1 else items, kinds, strict=False)
        return _is_sequence(choice, len(kinds)) and all(self.fits(item, (kind,)) for item, kind in pairs)

    def _choice_fits(self, choice: Choice, kind: Type) -> bool:
        if kind.element is None:
            if kind.name == "Tensor" and choice.origin is np.ndarray:
                return True
            classes = PYTHON_TYPES.get(kind.name, (object,))
            return any(_is_subclass(choice.origin, wanted) or _is_subclass(wanted, choice.origin) for wanted in classes)
        if kind.name == "?":
            return choice.origin is NoneType or self._choice_fits(choice, kind.element)
        return _is_sequence(choice, kind.length) and all(self.fits(item, (kind.element,)) for item in _items(choice))

    def _choices(self, annotation: Any) -> list[Choice] | None:
        """Returns the members of the annotation's union, or None if it allows anything."""
        try:
            choices = self._flatten(annotation)
        except Exception:  # An annotation may be any text at all, or an alias of itself.
            return None
        opaque = any(not isinstance(choice.origin, type) or choice.origin in (Any, object) for choice in choices)
        return None if opaque else choices

    def _flatten(self, annotation: Any) -> list[Choice]:
        if isinstance(annotation, str):
            return self._flatten(eval(annotation, {}, self))  # type: ignore[arg-type]
        # A forward reference, a NewType and a `type` statement each stand for another annotation.
        for attribute in ("__forward_arg__", "__supertype__", "__value__"):
            if hasattr(annotation, attribute):
                return self._flatten(getattr(annotation, attribute))
        origin, parameters = typing.get_origin(annotation), typing.get_args(annotation)
        if origin in (typing.Union, UnionType):
            return [choice for member in parameters for choice in self._flatten(member)]
        if origin is typing.Annotated:
            return self._flatten(parameters[0])
        if origin is typing.Literal:
            return [Choice(type(value)) for value in parameters]
        if origin is not None:
            return [Choice(origin, parameters)]
        return [Choice(NoneType if annotation is None else SymInt if annotation is Expr else annotation)]


def _is_subclass(narrow: type, wide: type) -> bool:
    if (narrow, wide) == (bool, int):  # A bool is an int in Python, but not in a schema.
        return False
    try:
        return issubclass(narrow, wide)
    except TypeError:  # A protocol that cannot be checked.
        return True


def _is_sequence(choice: Choice, length: int | None) -> bool:
    if choice.origin is tuple and choice.parameters and ... not in choice.parameters:
        return length in (None, len(choice.parameters))
    return issubclass(choice.origin, tuple | list) or _is_subclass(tuple, choice.origin)


def _items(choice: Choice) -> list[Any]:
    return [parameter for parameter in choice.parameters if parameter is not ...]
