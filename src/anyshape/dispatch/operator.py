"""Operators, their dispatch tables and the registry. Tables are computed at registration, never at a call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from anyshape.dispatch.binding import Binder
from anyshape.dispatch.keys import AUTOGRAD_KEY_OF, BACKEND_OF, COVERED_BY, Alias, Key, local_keys
from anyshape.dispatch.schema import Schema
from anyshape.errors import SchemaError, UnsupportedError

# A kernel takes every argument of its schema by position.
Kernel: TypeAlias = Callable[..., Any]
# A fallback serves every operator: it gets the operator, the call's key set and the arguments.
Fallback: TypeAlias = Callable[["Operator", int, list[Any]], Any]

_EXPLICIT, _IMPLICIT = Alias.CompositeExplicitAutograd, Alias.CompositeImplicitAutograd


def fallthrough(operator: Operator, keys: int, arguments: list[Any]) -> Any:
    """As a fallback: the key is skipped. Tables mask such keys out, so this is never on a call's path."""
    return operator.redispatch(keys, Key(keys.bit_length()), arguments)


_operators: dict[str, Operator] = {}
_fallbacks: dict[Key, Fallback] = dict.fromkeys(BACKEND_OF, fallthrough)


class Operator:
    def __init__(self, schema: Schema, numbers_as_tensors: bool = False) -> None:
        self.schema = schema
        self.name = schema.full_name.partition("::")[2]
        self._bind = Binder(schema, numbers_as_tensors)
        self._tensor_positions = [i for i, argument in enumerate(schema.arguments) if argument.type.base == "Tensor"]
        self._registered: dict[Key | Alias, Kernel] = {}
        self._sources: list[Key | Alias | str] = ["missing"] * len(Key)
        self._kernels: list[Kernel | None] = [None] * len(Key)
        self._handled = -1  # The keys that do not fall through.
        self._recompute(Key)

    def __repr__(self) -> str:
        return f"<operator {self.schema}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = self._bind(args, kwargs)
        keys, allowed = local_keys.get()
        for position in self._tensor_positions:
            value = arguments[position]
            for tensor in value if type(value) is tuple else (value,):
                keys |= getattr(tensor, "_keys", 0)
        return self._run(keys & allowed, arguments)

    def call_bound(self, arguments: Iterable[Any]) -> Any:
        """Call with one value for each argument of the schema, keyword-only ones too."""
        return self(**{argument.name: value for argument, value in zip(self.schema.arguments, arguments, strict=True)})

    def redispatch(self, keys: int, below: Key, arguments: list[Any]) -> Any:
        return self._run(keys & below.below, arguments)

    def register(self, key: Key | Alias, kernel: Kernel) -> None:
        if {key, *self._registered} >= {_EXPLICIT, _IMPLICIT}:
            raise SchemaError(f"{self.schema.full_name} cannot have both {_EXPLICIT.name} and {_IMPLICIT.name} kernels")
        self._registered[key] = kernel
        self._recompute(_affected_by(key))

    def _run(self, keys: int, arguments: list[Any]) -> Any:
        keys &= self._handled
        slot = keys.bit_length()
        kernel = self._kernels[slot]
        if kernel is not None:
            return kernel(*arguments)
        if self._sources[slot] == "fallback":
            return _fallbacks[Key(slot)](self, keys, arguments)
        raise UnsupportedError(f"the kernel of {self.schema.full_name} for {Key(slot).name} is {self._sources[slot]}")

    def _recompute(self, keys: Iterable[Key]) -> None:
        for key in keys:
            source = self._sources[key] = self._resolve(key)
            self._kernels[key] = None if isinstance(source, str) else self._registered[source]
            skipped = source == "fallback" and _fallbacks[key] is fallthrough
            self._handled = self._handled & ~key.bit if skipped else self._handled | key.bit

    def _resolve(self, key: Key) -> Key | Alias | str:
        registered = self._registered
        if key in registered:
            return key
        if _EXPLICIT in registered and key in COVERED_BY[_EXPLICIT]:
            return _EXPLICIT
        if _IMPLICIT in registered and key in COVERED_BY[_IMPLICIT]:
            # The composite would hide the backend's own kernel from autograd.
            if BACKEND_OF.get(key) not in registered:
                return _IMPLICIT
            if key is Key.AutogradOther:
                return "ambiguous"
        if Alias.Autograd in registered and key in BACKEND_OF:
            return Alias.Autograd
        return "fallback" if key in _fallbacks else "missing"


def _affected_by(key: Key | Alias) -> Iterable[Key]:
    if isinstance(key, Alias):
        return COVERED_BY[key]
    return (key, AUTOGRAD_KEY_OF[key]) if key in AUTOGRAD_KEY_OF else (key,)


def define(text: str, numbers_as_tensors: bool = False) -> Operator:
    schema = Schema.parse(text)
    if schema.full_name in _operators:
        raise SchemaError(f"{schema.full_name} is already defined, as {_operators[schema.full_name].schema}")
    operator = _operators[schema.full_name] = Operator(schema, numbers_as_tensors)
    return operator


def find_operator(full_name: str) -> Operator | None:
    return _operators.get(full_name)


def all_operators() -> list[Operator]:
    return list(_operators.values())


def register_fallback(key: Key, fallback: Fallback) -> None:
    _fallbacks[key] = fallback
    for operator in _operators.values():
        operator._recompute(_affected_by(key))
