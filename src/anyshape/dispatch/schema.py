"""Operator schemas: `ns::name.overload(args, *, keyword-only args) -> returns`, parsed into frozen values."""

from __future__ import annotations

import ast
import json
import re
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from anyshape.errors import SchemaError

TYPE_NAMES = frozenset(
    {"Tensor", "Scalar", "int", "SymInt", "float", "bool", "str", "ScalarType", "Layout", "Device", "MemoryFormat"}
)


@dataclass(frozen=True)
class Type:
    """A named type, or `element?` (name "?"), or `element[length]` (name "[]")."""

    name: str
    element: Type | None = None
    length: int | None = None
    alias: str | None = None

    def __str__(self) -> str:
        wrapper = f"[{self.length}]" if self.length is not None else self.name
        return f"{self.element or ''}{wrapper}" + (f"({self.alias})" if self.alias else "")

    @property
    def base(self) -> str:
        return self.element.base if self.element else self.name

    @property
    def is_written(self) -> bool:
        return "!" in (self.alias or "") or (self.element is not None and self.element.is_written)


@dataclass(frozen=True)
class Argument:
    name: str
    type: Type
    has_default: bool = False
    default: Any = None
    keyword_only: bool = False

    def __str__(self) -> str:
        return f"{self.type} {self.name}".rstrip() + (f"={_literal(self.default)}" if self.has_default else "")


@dataclass(frozen=True)
class Schema:
    name: str
    overload: str
    arguments: tuple[Argument, ...]
    returns: tuple[Argument, ...]

    @staticmethod
    def parse(text: str) -> Schema:
        return _Parser(text).schema()

    @property
    def full_name(self) -> str:
        return f"{self.name}.{self.overload}" if self.overload else self.name

    def __str__(self) -> str:
        arguments = [str(argument) for argument in self.arguments]
        positional = sum(not argument.keyword_only for argument in self.arguments)
        if positional < len(arguments):
            arguments.insert(positional, "*")
        returns = ", ".join(map(str, self.returns))
        return f"{self.full_name}({', '.join(arguments)}) -> " + (returns if len(self.returns) == 1 else f"({returns})")


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


class _Parser:
    NAME = r"[A-Za-z_]\w*"
    NUMBER = r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
    STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""

    def __init__(self, text: str) -> None:
        self.text, self.position = text, 0

    def schema(self) -> Schema:
        name = self.expect(f"{self.NAME}::{self.NAME}", "a name such as `namespace::name`")
        overload = self.expect(self.NAME, "an overload name") if self.take(r"\.") else ""
        self.expect(r"\(", "`(`")
        arguments = self.arguments()
        self.expect("->", "`->`")
        if self.take(r"\("):
            returns: list[Argument] = []
            while not self.closes(r"\)", first=not returns):
                returns.append(self.result())
        else:
            returns = [self.result()]
        self.expect(r"\Z", "the end of the schema")
        return Schema(name, overload, tuple(arguments), tuple(returns))

    def arguments(self) -> list[Argument]:
        arguments: list[Argument] = []
        keyword_only = False
        while not self.closes(r"\)", first=not arguments):
            if not keyword_only and self.take(r"\*\s*,"):
                keyword_only = True
            kind, name = self.type(), self.expect(self.NAME, "an argument name")
            if any(argument.name == name for argument in arguments):
                self.fail(f"the argument `{name}` appears twice")
            has_default = self.take("=") is not None
            arguments.append(Argument(name, kind, has_default, self.value() if has_default else None, keyword_only))
        return arguments

    def result(self) -> Argument:
        kind = self.type()
        return Argument(self.take(self.NAME) or "", kind)

    def type(self) -> Type:
        name = self.expect(self.NAME, "a type")
        if name not in TYPE_NAMES:
            self.fail(f"there is no type `{name}`; the types are {', '.join(sorted(TYPE_NAMES))}")
        kind = Type(name)
        while True:
            if alias := self.take(r"\([\w!|*\s>-]+\)"):
                kind = replace(kind, alias=alias[1:-1])
            if self.take(r"\?"):
                kind = Type("?", kind)
            elif brackets := self.take(r"\[\d*\]"):
                kind = Type("[]", kind, int(brackets[1:-1]) if brackets != "[]" else None)
            else:
                return kind

    def value(self) -> Any:
        if self.take(r"\["):
            items: list[Any] = []
            while not self.closes(r"\]", first=not items):
                items.append(self.value())
            return tuple(items)
        return ast.literal_eval(self.expect(rf"(?:None|True|False)\b|{self.NUMBER}|{self.STRING}", "a default value"))

    def closes(self, bracket: str, first: bool) -> bool:
        if self.take(bracket):
            return True
        if not first:
            self.expect(",", f"`,` or `{bracket[1]}`")
        return False

    def take(self, pattern: str) -> str | None:
        match = re.compile(rf"\s*({pattern})", re.ASCII).match(self.text, self.position)
        if match is None:
            return None
        self.position = match.end()
        return match[1]

    def expect(self, pattern: str, description: str) -> str:
        text = self.take(pattern)
        if text is None:
            self.fail(f"expected {description} at column {self.position + 1}")
        return text

    def fail(self, cause: str) -> NoReturn:
        raise SchemaError(f"cannot parse the schema {self.text!r}: {cause}")
