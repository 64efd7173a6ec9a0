"""Checks a user's kernel against its schema, and adapts it to the way that tables call kernels."""

from __future__ import annotations

import inspect
import sys
from functools import partial
from inspect import Parameter
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from anyshape.dispatch.binding import CONVERTERS, Mismatch, describe
from anyshape.dispatch.parts import Type
from anyshape.dispatch.schema import Schema
from anyshape.dispatch.table import Kernel
from anyshape.dispatch.type_hints import Annotations
from anyshape.errors import SchemaError
from anyshape.shapes import Expr, to_user
from anyshape.shapes.profiling import observe_results
from anyshape.support.journal import Run, once


def is_built_in(kernel: Kernel) -> bool:
    """Returns whether the kernel is anyshape's. The tests check those, so that no import or call pays for it."""
    if isinstance(kernel, partial):
        return is_built_in(kernel.func)
    return isinstance(kernel, FunctionType | MethodType) and str(kernel.__module__).partition(".")[0] == "anyshape"


def checked_kernel(schema: Schema, key_name: str, kernel: Kernel) -> Kernel:
    """Wraps a user's kernel to take every argument by position, see sizes as `SymInt`, and have its results checked."""
    by_name = check_signature(schema, key_name, kernel)
    names = [argument.name for argument in schema.arguments]
    written = [at for at, argument in enumerate(schema.arguments) if argument.type.is_written]

    def run(*arguments: Any) -> Any:
        if key_name == "CPU":
            result = once(Run(kernel, arguments, written), partial(call, arguments))
            observe_results(schema.full_name, result)
            return result
        return call(arguments)

    def call(arguments: tuple[Any, ...]) -> Any:
        values = dict(zip(names, map(_for_user, arguments), strict=True))
        keywords = {name: values.pop(name) for name in by_name}
        result = kernel(*values.values(), **keywords)
        try:
            return _results(result, schema)
        except Mismatch:
            count = f"{len(result)}-item " if isinstance(result, tuple | list) else ""
            raise _error(schema, key_name, f"returned {count}{describe(result)}, not {_returns(schema)}") from None

    return run


def check_signature(schema: Schema, key_name: str, kernel: Kernel) -> list[str]:
    """Raises if the kernel does not fit the schema. Returns the names of the arguments that it takes by keyword."""
    try:
        signature = inspect.signature(kernel)
    except (TypeError, ValueError):  # Some functions written in C have none.
        return []
    parameters = _pair(schema, key_name, signature)
    annotations = Annotations(_globals_of(kernel))
    for position, (argument, parameter) in enumerate(zip(schema.arguments, parameters, strict=True), 1):
        annotation = parameter.annotation
        if annotation is not Parameter.empty and not annotations.accepts(annotation, argument.type):
            cause = f"annotates argument {position}, `{argument.name}`, as {_annotation_text(annotation)}"
            raise _error(schema, key_name, f"{cause}, but the schema says {argument.type}")
    annotation, kinds = signature.return_annotation, tuple(result.type for result in schema.returns)
    if annotation is not Parameter.empty and not annotations.fits(annotation, kinds):
        cause = f"annotates its return as {_annotation_text(annotation)}"
        raise _error(schema, key_name, f"{cause}, but the schema says {_returns(schema)}")
    by_keyword = (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD)
    return [a.name for a, parameter in zip(schema.arguments, parameters, strict=True) if parameter.kind in by_keyword]


def _pair(schema: Schema, key_name: str, signature: inspect.Signature) -> list[Parameter]:
    """Returns the parameter that takes each argument. Keyword-only ones match by name, and the others by position."""
    everything = signature.parameters.values()
    positional = [parameter for parameter in everything if parameter.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    keywords = {parameter.name: parameter for parameter in everything if parameter.kind == Parameter.KEYWORD_ONLY}
    stars = {parameter.kind: parameter for parameter in everything}
    any_positional, any_keyword = stars.get(Parameter.VAR_POSITIONAL), stars.get(Parameter.VAR_KEYWORD)
    names = {argument.name for argument in schema.arguments}
    parameter_names = {parameter.name for parameter in positional}
    paired = []
    for position, argument in enumerate(schema.arguments, 1):
        parameter: Parameter | None
        if argument.name in keywords:
            parameter = keywords.pop(argument.name)
        elif positional:
            parameter = positional.pop(0)
            if parameter.name != argument.name and parameter.name in names and argument.name in parameter_names:
                cause = f"has its parameters out of order: argument {position} is `{argument.name}`"
                raise _error(schema, key_name, f"{cause}, not `{parameter.name}`")
        else:
            parameter = (any_keyword if argument.keyword_only else None) or any_positional or any_keyword
        if parameter is None:
            raise _error(schema, key_name, f"has no parameter for argument {position}, `{argument}`")
        paired.append(parameter)
    for parameter in (*positional, *keywords.values()):
        if parameter.default is Parameter.empty:
            cause = f"needs `{parameter.name}`, but the schema has only {len(schema.arguments)} argument(s)"
            raise _error(schema, key_name, cause)
    return paired


def _globals_of(kernel: Any) -> dict[str, Any]:
    kernel = inspect.unwrap(kernel)
    if isinstance(kernel, partial):
        return _globals_of(kernel.func)
    module = sys.modules.get(getattr(kernel, "__module__", ""))
    return getattr(kernel, "__globals__", None) or getattr(module, "__dict__", {})


def _annotation_text(annotation: Any) -> str:
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)


def _returns(schema: Schema) -> str:
    kinds = ", ".join(str(result.type) for result in schema.returns)
    return kinds if len(schema.returns) == 1 else f"({kinds})"


def _for_user(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_for_user, value))
    return to_user(value) if isinstance(value, Expr) else value


def _results(result: Any, schema: Schema) -> Any:
    kinds = [returned.type for returned in schema.returns]
    if len(kinds) == 1:
        return _result(result, kinds[0])
    items = () if result is None else result
    if not isinstance(items, tuple | list) or len(items) != len(kinds):
        raise Mismatch
    return tuple(map(_result, items, kinds)) or None


def _result(value: Any, kind: Type) -> Any:
    if kind.name == "Tensor" and isinstance(value, np.generic):  # NumPy gives these in place of 0-d arrays.
        value = np.asarray(value)
    if kind.element is None:
        return _for_user(CONVERTERS[kind.name](value))
    if kind.name == "?":
        return None if value is None else _result(value, kind.element)
    if not isinstance(value, tuple | list):
        raise Mismatch
    items = [_result(item, kind.element) for item in value]
    return items if isinstance(value, list) else tuple(items)


def _error(schema: Schema, key_name: str, cause: str) -> SchemaError:
    return SchemaError(f"the {key_name} kernel of {schema.full_name} {cause}", because=[f"its schema is {schema}"])
