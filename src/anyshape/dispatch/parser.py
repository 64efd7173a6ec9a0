"""Parses the text of a schema."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NoReturn, TypeVar

from anyshape.dispatch.parts import CODES, ESCAPES, SHORT_NAMES, Argument, Type
from anyshape.errors import SchemaError

T = TypeVar("T")

TYPE_NAMES = (
    "Tensor", "Scalar", "int", "SymInt", "float", "bool", "str", "ScalarType", "Layout", "Device", "MemoryFormat",
    "complex", "Generator", "Any", "Dict",
)  # fmt: skip
_TYPE_VARIABLE = re.compile(r"t(\d+|[A-Z]\w*)?")  # PyTorch takes any lower-case word, and so any misspelt type.
_NAME = r"[A-Za-z_]\w*"
_NUMBER = r"-?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|inf\b)"
_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_ALIAS_SETS = r"(?:\*|\w+)(?:\s*\|\s*(?:\*|\w+))*"
_ALIAS = rf"\(\s*{_ALIAS_SETS}\s*!?\s*(?:->\s*{_ALIAS_SETS}\s*)?\)"
_DEEPEST_TYPE = 32  # Printing and comparing types recurse.
_CONSTANTS = {"None": None, "True": True, "False": False}
_NAMED_DEFAULTS = {
    **CODES,
    "ScalarType": CODES["ScalarType"] | {short: CODES["ScalarType"][name] for name, short in SHORT_NAMES.items()},
    "int": {"Mean": 1, "Sum": 2},  # The reductions of losses.
}
_DEFAULT_CLASSES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("int", "SymInt", *CODES), (int,)),
    **dict.fromkeys(("float", "complex"), (int, float)),
    **dict.fromkeys(("str", "Device"), (str,)),
    "Scalar": (int, float, bool),
    "bool": (bool,),
}


@cache
def _token(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\s*({pattern})", re.ASCII)


class Parser:
    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise SchemaError(f"a schema must be a string, not {type(text).__name__}")
        self.text, self.position = text, 0

    def schema(self) -> tuple[str, str, tuple[Argument, ...], tuple[Argument, ...], bool]:
        """Returns the name, the overload, the arguments, the returns, and whether `...` ends the arguments."""
        name = self.expect(f"{_NAME}::{_NAME}", "a name such as `namespace::name`")
        overload = self.expect(_NAME, "an overload name") if self.take(r"\.") else ""
        self.expect(r"\(", "`(`")
        try:
            arguments, variadic = self.arguments()
            self.expect("->", "`->`")
            returns = self.sequence(self.result, ")") if self.take(r"\(") else (self.result(),)
        except RecursionError:
            self.fail("it is nested too deeply")
        self.expect(r"\Z", "the end of the schema")
        for group, role in ((arguments, "argument"), (returns, "result")):
            names = [argument.name for argument in group if argument.name]
            if len(set(names)) < len(names):
                self.fail(f"the {role} `{max(names, key=names.count)}` appears twice")
        return name, overload, arguments, returns, variadic

    def arguments(self) -> tuple[tuple[Argument, ...], bool]:
        keyword_only = variadic = False

        def argument() -> Argument | None:
            nonlocal keyword_only, variadic
            if not keyword_only and self.take(r"\*"):
                self.expect(",", "`,` and a keyword-only argument after `*`")
                keyword_only = True
            elif self.take(r"\.\.\."):
                self.expect(r"(?=\))", "`)` after `...`")
                variadic = True
                return None
            kind, name = self.type(), self.expect(_NAME, "an argument name")
            if self.take("="):
                return Argument(name, kind, True, self.default(kind, f"`{kind} {name}`"), keyword_only)
            return Argument(name, kind, keyword_only=keyword_only)

        return tuple(filter(None, self.sequence(argument, ")"))), variadic

    def result(self) -> Argument:
        kind = self.type()
        return Argument(self.take(_NAME) or "", kind)

    def type(self) -> Type:
        kind = self.bare_type()
        while True:
            if (kind.element or kind.items) and _depth_of(kind) > _DEEPEST_TYPE:
                self.fail("it is nested too deeply")
            if alias := self.take(_ALIAS):
                kind = replace(kind, alias=_canonical_alias(alias[1:-1]))
            if kind.name != "?" and self.take(r"\?"):
                kind = Type("?", kind)
            elif self.take(r"\["):
                length = self.take(r"\d{1,4}")
                self.expect(r"\]", "`]`")
                kind = Type("[]", kind, None if length is None else int(length))
            else:
                return kind

    def bare_type(self) -> Type:
        name = "" if self.take(r"(?=\()") is not None else self.expect(rf"{_NAME}(?:\.{_NAME})*", "a type")
        if name and name not in TYPE_NAMES and not _TYPE_VARIABLE.fullmatch(name):
            self.fail(f"there is no type `{name}`; the types are {', '.join(TYPE_NAMES)}")
        if name not in ("", "Dict"):
            return Type(name)
        self.expect(r"\(", "`(`")
        items = self.sequence(self.type, ")")
        if not items or (name == "Dict" and len(items) != 2):
            self.fail("Dict needs a key type and a value type" if name else "a tuple needs at least one type")
        return Type(name, items=items)

    def default(self, kind: Type, owner: str) -> Any:
        kind, optional = kind.present, kind.name == "?"
        if optional and self.take(r"None\b"):
            return None
        if (element := kind.element) is not None:
            if self.take(r"\["):
                return self.sequence(lambda: self.default(element, owner), "]")
            if kind.length is None:
                self.fail(f"the default of {owner} must be a list" + (" or None" if optional else ""))
            return (self.default(element, owner),) * kind.length
        text = self.expect(rf"{_NUMBER}|{_NAME}|{_STRING}|\[", f"a default value for {owner}")
        named = _NAMED_DEFAULTS.get(kind.name, {})
        value = named[text] if text in named else self.literal(text)
        if type(value) not in _DEFAULT_CLASSES.get(kind.name, ()):
            names = f"; its named values are {', '.join(named)}" if named and text.isidentifier() else ""
            self.fail(f"{'a list' if text == '[' else text} cannot be the default of {owner}{names}")
        return float(text) if kind.name in ("float", "complex") else value

    def literal(self, text: str) -> object:
        """Returns the value of a literal, or None for a word that is not one."""
        if text[0] in "\"'":
            return re.sub(r"\\([0-7]{3}|.)", self.unescape, text[1:-1])
        if re.fullmatch(r"-?\d+", text):
            if len(text) > 20 or not -(2**63) <= int(text) < 2**63:
                self.fail(f"the number {text} does not fit 64 bits")
            return int(text)
        return float(text) if re.fullmatch(_NUMBER, text) else _CONSTANTS.get(text)

    def unescape(self, match: re.Match[str]) -> str:
        if len(match[1]) == 3:
            return chr(int(match[1], 8))
        if match[1] not in ESCAPES and match[1] != "'":
            self.fail(f"there is no escape `{match[0]}`")
        return ESCAPES.get(match[1], "'")

    def sequence(self, item: Callable[[], T], closing: str) -> tuple[T, ...]:
        items: list[T] = []
        while not self.take("\\" + closing):
            if items:
                self.expect(",", f"`,` or `{closing}`")
            items.append(item())
        return tuple(items)

    def take(self, pattern: str) -> str | None:
        match = _token(pattern).match(self.text, self.position)
        if match is None:
            return None
        self.position = match.end()
        return match[1]

    def expect(self, pattern: str, description: str) -> str:
        text = self.take(pattern)
        if text is None:
            rest = self.text[self.position :].lstrip()
            self.fail(f"expected {description} at column {len(self.text) - len(rest) + 1}")
        return text

    def fail(self, cause: str) -> NoReturn:
        raise SchemaError(f"cannot parse the schema {self.text!r}: {cause}") from None


def _depth_of(kind: Type) -> int:
    return 1 + max(map(_depth_of, [kind.element] if kind.element else kind.items), default=0)


def _canonical_alias(text: str) -> str:
    """Normalises an alias annotation, so that `b | a!->*` and `a|b! -> *` compare equal."""
    sides = ["|".join(sorted(set(re.findall(r"\*|\w+", side)))) + "!" * ("!" in side) for side in text.split("->")]
    return " -> ".join(dict.fromkeys(sides))
