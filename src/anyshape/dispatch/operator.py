"""Operators and their registry."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any

from anyshape.dispatch.binding import Binder
from anyshape.dispatch.fast_call import fast_call
from anyshape.dispatch.keys import Alias, Key, as_key, keys_of, local_keys
from anyshape.dispatch.revisions import invalidate_traces, registration_lock
from anyshape.dispatch.schema import Schema
from anyshape.dispatch.signatures import checked_kernel, is_built_in
from anyshape.dispatch.table import Handle, Kernel, Table, fallthrough, register_fallback
from anyshape.errors import ArgumentError, SchemaError, UnsupportedError
from anyshape.system.forking import cached_property

_operators: dict[str, Operator] = {}
# Each calls a user's operator on another library's tensors, or returns NotImplemented if the arguments hold none.
foreign_callers: list[Callable[[Operator, list[Any]], Any]] = []
_OPTIONS = ["ScalarType? dtype", "Layout? layout", "Device? device", "bool? pin_memory"]
BUILT_IN_NAMESPACES = "anyshape::", "prim::"
_BELOW = [max(key.bit - 1, 0) for key in Key]  # For each key, the set of every key of lower priority.
_TRACER = Key.Tracer.bit
_TENSOR_FIRST = re.compile(r"[^(]*\(\s*Tensor(\([^)]*\))?\s+\w")


class Operator:
    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
    else:
        # Python finds `__call__` on the class. As a slot it is each operator's own function, with no frame between.
        __slots__ = ("__call__", "__dict__", "__weakref__")

    def __init__(self, full_name: str, text: str, numbers_as_tensors: bool) -> None:
        """Stores the schema text. Parsing and tables wait for first use, since a process uses few operators."""
        self.full_name, self.name = full_name, full_name.partition("::")[2]
        self._text, self._numbers_as_tensors = text, numbers_as_tensors
        self._provided: list[tuple[Key | Alias, Kernel]] | None = []  # None once there is a table.
        self._may_be_traced = False  # Until it may be, a new kernel invalidates no trace.
        self._derivative: Kernel | None = None
        self.__call__ = self._first_call  # type: ignore[method-assign]

    @cached_property
    def schema(self) -> Schema:
        schema = Schema.parse(self._text)
        _check_tensor_options(schema)
        return schema

    @cached_property
    def call(self) -> Callable[..., Any]:
        """The function behind `__call__`, for hot paths that want to skip its lookup."""
        return fast_call(self._binder, self._table, self._run, self._mismatched)

    @cached_property
    def _binder(self) -> Binder:
        return Binder(self.schema, self._numbers_as_tensors)

    @cached_property
    def _table(self) -> Table:
        with registration_lock:
            if self._provided is not None:
                table = Table(self.full_name)
                for key, kernel in self._provided:
                    table.add(key, kernel)
                vars(self).update(_table=table, _provided=None)
            return vars(self)["_table"]

    def _first_call(self, /, *args: Any, **kwargs: Any) -> Any:
        self.__call__ = self.call  # type: ignore[method-assign]
        return self.call(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<operator {self.schema}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Like a function, an operator is copied and pickled by name."""
        return _defined_operator, (self.full_name,)

    @property
    def takes_tensor_first(self) -> bool:
        """Whether the first argument is a tensor. It is read from the text, to avoid parsing the schema."""
        return _TENSOR_FIRST.match(self._text) is not None

    @property
    def __signature__(self) -> Signature:
        """The signature that `inspect` sees, which lets an operator be registered as the kernel of another."""
        parameters = []
        for argument, default in zip(self.schema.arguments, self._binder.defaults, strict=True):
            kind = Parameter.KEYWORD_ONLY if argument.keyword_only else Parameter.POSITIONAL_OR_KEYWORD
            default = default if argument.has_default else Parameter.empty
            parameters.append(Parameter(argument.name, kind, default=default))
        return Signature(parameters)

    @property
    def __wrapped__(self) -> tuple[Kernel, ...]:
        """The user's functions that tracing runs. State guards cover the state that they read."""
        traced = (kernel for key, kernel in self.kernels().items() if key not in (Key.CPU, Key.CUDA, Key.Custom))
        return tuple(filter(None, [*(getattr(kernel, "user_kernel", None) for kernel in traced), self._derivative]))

    @property
    def derivative(self) -> Kernel | None:
        """The function given to `register_derivative`, if any."""
        return self._derivative

    @derivative.setter
    def derivative(self, function: Kernel) -> None:
        self._derivative = function
        self._note_change()

    def bind(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Returns the values that a kernel would get for this call."""
        return self._binder.convert(self._binder.complete(args, kwargs))

    def call_bound(self, arguments: Iterable[Any]) -> Any:
        """Call with one value for each argument of the schema, keyword-only ones too."""
        values = self._binder.convert(tuple(arguments))
        included, allowed = local_keys.get()
        return self._run((included | keys_of(tuple(values))) & allowed, values)

    def call_boxed(self, stack: list[Any]) -> None:
        """Replace the arguments on top of the stack by the results. Defaults complete a stack that is too short."""
        start = max(len(stack) - len(self.schema.arguments), 0)
        result = self.call_bound(self._binder.fill(tuple(stack[start:]), {}))
        stack[start:] = [result] if len(self.schema.returns) == 1 else result if self.schema.returns else []

    def redispatch(self, keys: int, below: Key, arguments: list[Any]) -> Any:
        return self._run(keys & _BELOW[below], arguments)

    def register(self, key: Key | Alias | str, kernel: Kernel) -> Handle:
        """Registers a kernel. The newest kernel of a key serves that key until its handle is removed."""
        key = as_key(key)
        if not callable(kernel):
            given = type(kernel).__name__
            raise ArgumentError(f"the {key.name} kernel of {self.schema.full_name} must be callable, not {given}")
        if is_built_in(kernel):
            with registration_lock:
                self._may_be_traced |= isinstance(key, Alias)  # Autograd keys can run it without going through `_run`.
                return self._table.add(key, kernel)
        checked = checked_kernel(self.schema, key.name, kernel)

        def tracked(*arguments: Any) -> Any:
            if local_keys.get()[0] & _TRACER:
                self._may_be_traced = True
            return checked(*arguments)

        vars(tracked)["user_kernel"] = kernel
        with registration_lock:
            return self._table.add(key, tracked, self._note_change)

    def provide(self, key: Key | Alias, kernel: Kernel) -> None:
        """Registers a built-in kernel permanently, at no cost to a process that never uses the operator."""
        with registration_lock:
            self._may_be_traced |= isinstance(key, Alias)
            if self._provided is None:
                self._table.add(key, kernel)
            else:
                self._provided.append((key, kernel))

    def has_kernel(self, key: Key | Alias | str) -> bool:
        """Returns whether a kernel is registered for exactly this key."""
        return as_key(key) in self._table.registered

    def kernels(self) -> dict[Key | Alias, Kernel]:
        """Returns the newest kernel of each key that has one. Each takes every argument by position."""
        return {key: handles[-1].function for key, handles in self._table.registered.items()}

    def table(self) -> dict[str, str]:
        """Maps each runtime key to the registered key that serves it, or to "fallback", "missing" or "ambiguous"."""
        sources = zip(Key, self._table.sources, strict=True)
        return {key.name: source if isinstance(source, str) else source.name for key, source in sources}

    def undefine(self) -> None:
        """Free the name for another definition. Code that holds this operator can still call it."""
        if _operators.get(self.full_name) is self:
            del _operators[self.full_name]

    def _mismatched(self, arguments: list[Any]) -> Any:
        for call in foreign_callers if not self.full_name.startswith(BUILT_IN_NAMESPACES) else ():
            if (returned := call(self, arguments)) is not NotImplemented:
                return returned
        raise self._binder.mismatch(arguments) from None

    def _note_change(self) -> None:
        if self._may_be_traced:
            invalidate_traces()

    def _run(self, keys: int, arguments: list[Any]) -> Any:
        if keys & _TRACER:
            self._may_be_traced = True
        table = self._table
        keys &= table.handled
        slot = keys.bit_length()
        if (kernel := table.kernels[slot]) is not None:
            return kernel(*arguments)
        if (fallback := table.fallbacks[slot]) is not None:
            return fallback(self, keys, arguments)
        raise table.no_kernel_error(Key(slot))


def define(text: str, numbers_as_tensors: bool = False) -> Operator:
    """Defines an operator with no kernels. With `numbers_as_tensors`, its Tensor arguments accept numbers too."""
    operator = Operator(Schema.parse(text).full_name, text, numbers_as_tensors)
    operator.__call__ = operator.call  # type: ignore[method-assign]  # Any fault in the schema shows here.
    return _enter(operator)


def define_built_in(text: str, numbers_as_tensors: bool = False) -> Operator:
    """Defines an operator whose schema is parsed on first use. The tests parse every built-in schema."""
    return _enter(Operator(text.partition("(")[0], text, numbers_as_tensors))


def _enter(operator: Operator) -> Operator:
    with registration_lock:
        if (earlier := _operators.setdefault(operator.full_name, operator)) is not operator:
            raise SchemaError(
                f"{operator.full_name} is already defined, as {earlier.schema}",
                fix="choose another name or overload, or call undefine() on the old operator",
            )
    return operator


def find_operator(full_name: str) -> Operator | None:
    return _operators.get(full_name)


def all_operators() -> list[Operator]:
    return list(_operators.values())


def is_overridden() -> bool:
    """Returns whether a user's kernel is registered for a built-in operator."""
    tables = (
        one._table for one in all_operators() if one._provided is None and one.full_name.startswith(BUILT_IN_NAMESPACES)
    )
    handles = (handle for table in tables for handles in list(table.registered.values()) for handle in handles)
    return any(hasattr(handle.function, "user_kernel") for handle in handles)


def _check_tensor_options(schema: Schema) -> None:
    """Requires tensor options in their standard form. A dtype or a device alone is an ordinary argument."""
    keywords = [argument for argument in schema.arguments if argument.keyword_only]
    takes_options = {"dtype", "device"} <= {argument.name for argument in keywords} or any(
        argument.name == "pin_memory" or (argument.name, argument.type.base) == ("layout", "Layout")
        for argument in schema.arguments
    )
    declared = [f"{argument.type} {argument.name}" for argument in keywords]
    if takes_options and not any(declared[i : i + len(_OPTIONS)] == _OPTIONS for i in range(len(declared))):
        raise SchemaError(
            f"{schema.full_name}: tensor options must be optional, keyword-only and adjacent",
            fix=f"write `*, {'=None, '.join(_OPTIONS)}=None`",
        )


def _defined_operator(full_name: str) -> Operator:
    if full_name not in _operators:
        raise SchemaError(f"the operator {full_name} is not defined")
    return _operators[full_name]


def _refuse_meta(operator: Operator, keys: int, arguments: list[Any]) -> Any:
    raise UnsupportedError(
        f"{operator.schema.full_name} has no kernel for Meta, so it cannot run on tensors without data",
        fix='register a "Meta" kernel that gives the shape and dtype of its result',
    )


register_fallback(Alias.Autograd, fallthrough)
register_fallback(Key.Meta, _refuse_meta)
