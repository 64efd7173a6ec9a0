"""What a function's bytecode can read and write by name, which bounds the state that a run of it depends on."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from anyshape.introspect.rewriting import NAME_SHIFTS, steps_of

APPENDS = ("append", "extend")
ANY_NAME = "*"  # Among the names that are stored to, it stands for a computed one.
_ATTRIBUTE_METHODS = frozenset({"__getattr__", "__getattribute__", "__setattr__", "__delattr__"})
_SETTERS = "__setattr__", "__delattr__"
_REFLECTIVE = _ATTRIBUTE_METHODS | {"__dict__", "attrgetter", "methodcaller", "modules"}
# These call a method such as `append` from C, which gives no event.
_WRITE_TO_ITEMS = frozenset({"map", "starmap", "filter", "partial", "methodcaller", "reduce"})
_STORES_ITEMS = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_IN_PLACE_OPERATORS = range(13, 26)  # These are operands of BINARY_OP.
_SKIPPED = frozenset({"PRECALL", "PUSH_NULL", "NOP", "RESUME", "NOT_TAKEN"})
_FIELDS = re.compile(r"\.(\w+)")


class _Step(NamedTuple):
    kind: str  # This is "global", "attribute", "local", "constant", or else the instruction's name.
    value: Any
    is_called: bool = False


class Chain(NamedTuple):
    """A name and the attributes that follow it, such as `torch.nn.functional.gelu`."""

    names: tuple[str, ...]
    is_called: bool
    is_searched: bool = False  # If so, it is the right side of an `in`.


@dataclass
class Summary:
    names: set[str] = field(default_factory=set)  # These are attributes, and strings that may name one.
    appended: set[str] = field(default_factory=set)  # Here these attributes are used only as in `x.log.append`.
    nested: set[str] = field(default_factory=set)  # These names are used as in `logs[key].append`.
    stored: set[str] = field(default_factory=set)  # These attributes and globals are assigned or deleted.
    stored_on: dict[str, set[str]] = field(default_factory=dict)  # So are these attributes of a parameter.
    stored_cells: set[str] = field(default_factory=set)  # So are these variables of an enclosing function.
    strings: set[str] = field(default_factory=set)
    chains: set[Chain] = field(default_factory=set)
    runs: set[Chain] = field(default_factory=set)  # These start at an attribute, which may be of a module.
    locals_read: set[str] = field(default_factory=set)  # These are used for more than appending.
    imports: list[tuple[str, int, list[str]]] = field(default_factory=list)  # Each is a module, a level and names.
    compared: set[str] = field(default_factory=set)  # These names are operands of an `is` that has no constant.
    opened: set[str | None] = field(default_factory=set)  # The whole `__dict__` of these locals is used. None is any.
    is_reflective: bool = False  # If so, a string in one of its variables may name an attribute.
    stores_items: bool = False


@lru_cache(maxsize=1 << 12)
def summary_of(code: CodeType, identity: int) -> Summary:
    """`identity` is `id(code)`, since equal code can differ in its constants' types. Nested code is left out."""
    summary, steps = Summary(), [*[_Step("", None)] * 2, *_steps(code), *[_Step("", None)] * 4]
    parameters = _steady_parameters(code)

    def note_store(owner: str | None, name: str) -> None:
        (summary.stored_on.setdefault(owner, set()) if owner and owner in parameters else summary.stored).add(name)

    for at, (kind, value, _) in enumerate(steps):
        if kind == "attribute" and value in _SETTERS and code.co_name not in _ATTRIBUTE_METHODS:
            note_store(_target_of_setter(code, steps, at), ANY_NAME)
        is_nested = kind in ("attribute", "global", "local") and _appends_to_item(steps, at)
        is_appended = is_nested or (kind != "" and _is_append(steps[at + 1]))
        summary.nested.update([value] if is_nested else ())
        if kind == "attribute" and value == "__dict__":
            if code.co_name not in _ATTRIBUTE_METHODS and not _has_constant_key(steps, at):
                summary.opened.add(steps[at - 1].value if steps[at - 1].kind == "local" else None)
        elif kind == "attribute":
            (summary.appended if is_appended else summary.names).add(value)
            summary.runs.add(_chain_from(steps, at))
        elif kind == "global":
            summary.chains.add(_chain_from(steps, at))
        elif kind == "local" and not is_appended:
            summary.locals_read.add(value)
        elif kind in ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"):
            note_store(steps[at - 1].value if kind.endswith("ATTR") and _is_operand(steps, at - 1) else None, value)
            summary.names.add(value) if kind.endswith("ATTR") else summary.chains.add(Chain((value,), True))
        elif kind in ("STORE_DEREF", "DELETE_DEREF"):
            summary.stored_cells.update({_variables_of(code)[value]}.intersection(code.co_freevars))
        elif kind == "IMPORT_NAME":
            summary.imports.append((value, steps[at - 2].value, list(steps[at - 1].value or ())))
        elif kind == "IS_OP" and "constant" not in (steps[at - 1].kind, steps[at - 2].kind):
            summary.compared.update(str(step.value) for step in steps[max(at - 4, 0) : at])
        elif kind == "MATCH_CLASS":
            summary.opened.add(None)
        elif kind in _STORES_ITEMS or (kind == "BINARY_OP" and value in _IN_PLACE_OPERATORS):
            summary.stores_items = True
    strings, used = set(strings_in(code.co_consts)), set(code.co_names)
    summary.names |= strings
    summary.is_reflective = not _REFLECTIVE.isdisjoint(used)
    summary.stores_items |= not _WRITE_TO_ITEMS.isdisjoint(used)
    summary.strings = strings
    if summary.stores_items and "__dict__" in used:
        summary.stored |= strings
    return summary


def _variables_of(code: CodeType) -> list[str]:
    return [*dict.fromkeys([*code.co_varnames, *code.co_cellvars]), *code.co_freevars]


def _steady_parameters(code: CodeType) -> set[str]:
    """Returns the parameters that are never assigned, here or in a nested function."""
    variables, assigned = _variables_of(code), set(code.co_cellvars)
    for _, name, operand in steps_of(code):
        if name.startswith("STORE_FAST"):
            assigned.update(variables[at] for at in (divmod(operand, 16) if name.count("_FAST") == 2 else [operand]))
    return set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - assigned


def _is_operand(steps: list[_Step], at: int) -> bool:
    """Tells whether a step loads a variable that is a whole operand, and not the end of `a if b else c` or `a or b`."""
    return steps[at].kind == "local" and "JUMP" not in steps[at - 1].kind and steps[at - 1].kind != "POP_TOP"


def _target_of_setter(code: CodeType, steps: list[_Step], at: int) -> str | None:
    """Returns the variable in `object.__setattr__(x, name, ...)`, or the first parameter for `super().__setattr__`."""
    before, (first, second) = steps[at - 1], steps[at + 1 : at + 3]
    is_super = before[:2] == ("CALL", 0) and steps[at - 2].value == "super"
    if is_super or (before.kind == "local" and steps[at - 2][:2] == ("local", "__class__")):
        return code.co_varnames[0] if code.co_argcount else None
    is_on_object = before.value in ("object", "__dataclass_builtins_object__")
    return first.value if is_on_object and first.kind == "local" and second.kind in ("constant", "local") else None


def _is_append(step: _Step) -> bool:
    return step.kind == "attribute" and step.value in APPENDS


def _appends_to_item(steps: list[_Step], at: int) -> bool:
    key, subscript, following = steps[at + 1 : at + 4]
    return key.kind in ("constant", "local") and subscript.kind == "BINARY_SUBSCR" and _is_append(following)


def _chain_from(steps: list[_Step], at: int) -> Chain:
    end = next(end for end in range(at + 1, len(steps)) if steps[end].kind != "attribute")
    if _appends_to_item(steps, end - 1):
        return Chain((*(step.value for step in steps[at:end]), APPENDS[0]), False)
    is_called = steps[at].is_called or steps[end - 1].is_called
    return Chain(tuple(step.value for step in steps[at:end]), is_called, steps[end].kind == "CONTAINS_OP")


def _steps(code: CodeType) -> Iterator[_Step]:
    variables = _variables_of(code)
    for _, name, operand in steps_of(code):
        if name in NAME_SHIFTS:
            value, is_called = code.co_names[operand >> NAME_SHIFTS[name]], bool(NAME_SHIFTS[name] and operand & 1)
            if name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                yield _Step("global", value, is_called)
            else:
                kind = "attribute" if name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR") else name
                yield _Step(kind, value, is_called or name == "LOAD_METHOD")
        elif name.count("_FAST") == 2:  # From Python 3.13 on, one instruction can name two variables.
            yield from (_Step("local", variables[position]) for position in divmod(operand, 16))
        elif name.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF")):
            yield _Step("local", variables[operand])
        elif name in ("LOAD_CONST", "KW_NAMES", "LOAD_SMALL_INT"):
            yield _Step("constant", operand if name == "LOAD_SMALL_INT" else code.co_consts[operand])
        elif name not in _SKIPPED:
            yield _Step(name, operand)


def _has_constant_key(steps: list[_Step], at: int) -> bool:
    """Tells whether a `__dict__` is used as in `x.__dict__["a"]`, `x.__dict__.get("a")` or `"a" in x.__dict__`."""
    first, second, third = steps[at + 1 : at + 4]
    if first.kind == "CONTAINS_OP":
        return (steps[at - 2].kind, steps[at - 1].kind) == ("constant", "local")
    if first.kind == "constant":
        return second.kind.endswith("_SUBSCR") or second.kind == "BINARY_OP"
    return first[:2] == ("attribute", "get") and second.kind == "constant" and third.kind in ("CALL", "constant")


def strings_in(constants: Any) -> Iterator[str]:
    """Yields the strings that may name an attribute, also within a dotted path or a format's field."""
    for constant in constants:
        if type(constant) in (tuple, frozenset):
            yield from strings_in(constant)
        elif type(constant) is str and "\n" not in constant:
            if " " not in constant:
                yield from (constant, *constant.split("."))
            if "{" in constant:
                yield from _FIELDS.findall(constant)
