"""Generates the function that an eager call enters: binding and dispatch, unrolled over the schema's arguments.

The generated text depends only on how many arguments there are and which hold tensors. Names, defaults and
converters reach it as values, so nothing that a user wrote is ever compiled.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from anyshape.dispatch.binding import Binder, Mismatch
from anyshape.dispatch.keys import keys_of, local_keys
from anyshape.dispatch.parts import Type
from anyshape.dispatch.table import Table

_TEMPLATE = """
def make(binder, table, run, mismatched):
    complete, kernels, local = binder.complete, table.kernels, local_keys.get
    [{converters}], [{ready}], [{defaults}] = binder.converters, binder.ready_types, binder.defaults

    def call(*args, **kwargs):
        if kwargs or len(args) != {usual_count}:
            [{values}] = complete(args, kwargs)
        else:
            [{given}] = args
            {fill_defaults}
        keys, allowed = local()
        try:
            {convert}
        except Mismatch:
            return mismatched([{values}])
        keys &= allowed & table.handled
        kernel = kernels[keys.bit_length()]
        if kernel is None:
            return run(keys, [{values}])
        return kernel({values})

    return call
"""


def fast_call(
    binder: Binder, table: Table, run: Callable[[int, list[Any]], Any], mismatched: Callable[[list[Any]], Any]
) -> Callable[..., Any]:
    """Returns the entry function. It calls `run(keys, arguments)` if the selected entry is not a plain kernel.

    It calls `mismatched(arguments)` if an argument is not of the schema's type.
    """
    key_readers = tuple(_key_reader(argument.type, binder.numbers_as_tensors) for argument in binder.schema.arguments)
    return _maker(key_readers, binder.usual_count)(binder, table, run, mismatched)


def _key_reader(kind: Type, numbers_as_tensors: bool) -> str:
    """Returns the cheapest source text that reads the key set of such a value, or "" if it holds no tensor."""
    if kind.base != "Tensor":
        return ""
    if "[" in str(kind):
        return "keys_of({})"
    return "getattr({}, '_keys', 0)" if numbers_as_tensors or kind.name == "?" else "{}._keys"


@cache
def _maker(key_readers: tuple[str, ...], usual_count: int | None) -> Callable[..., Callable[..., Any]]:
    count, indent = len(key_readers), "\n" + " " * 12
    given = count if usual_count is None else usual_count

    def names(prefix: str, stop: int = count) -> str:
        return ", ".join(f"{prefix}{i}" for i in range(stop))

    convert = []
    for i, reader in enumerate(key_readers):
        convert.append(f"if type(value{i}) not in ready{i}: value{i} = convert{i}(value{i})")
        if reader:
            convert.append("keys |= " + reader.format(f"value{i}"))
    text = _TEMPLATE.format(
        converters=names("convert"),
        ready=names("ready"),
        defaults=names("default"),
        values=names("value"),
        usual_count=usual_count,
        given=names("value", given),
        fill_defaults=indent.join(f"value{i} = default{i}" for i in range(given, count)),
        convert=indent.join(convert) or "pass",
    )
    scope: dict[str, Any] = {"__name__": __name__, "Mismatch": Mismatch, "keys_of": keys_of, "local_keys": local_keys}
    exec(compile(text, "<anyshape call>", "exec"), scope)
    return scope["make"]
