"""The parts of a schema: types and arguments. They are frozen, and print as they are written."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

# Defaults of these types are stored as PyTorch's integer codes, which may be written by name.
CODES: dict[str, dict[str, int]] = {
    "ScalarType": {
        "uint8": 0, "int8": 1, "int16": 2, "int32": 3, "int64": 4, "float16": 5, "float32": 6, "float64": 7,
        "bool": 11, "bfloat16": 15,
    },
    "Layout": {"strided": 0},
    "MemoryFormat": {"contiguous_format": 0, "preserve_format": 1, "channels_last": 2, "channels_last_3d": 3},
}  # fmt: skip
# PyTorch's parser knows these dtypes only by their short names, so those are printed.
SHORT_NAMES = {"int64": "long", "float32": "float"}
ESCAPES = {"\\": "\\", '"': '"', "a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_ESCAPED = str.maketrans(
    {**{chr(code): f"\\{code:03o}" for code in range(32)}, **{char: f"\\{letter}" for letter, char in ESCAPES.items()}}
)


@dataclass(frozen=True)
class Type:
    """A named type, `element?` (name "?"), `element[length]` (name "[]"), `Dict(items)` or `(items)` (name "")."""

    name: str
    element: Type | None = None
    length: int | None = None
    alias: str | None = None
    items: tuple[Type, ...] = ()

    def __str__(self) -> str:
        wrapper = f"[{self.length}]" if self.length is not None else self.name
        items = f"({', '.join(map(str, self.items))})" if self.items else ""
        return f"{self.element or ''}{wrapper}{items}" + (f"({self.alias})" if self.alias else "")

    @property
    def base(self) -> str:
        return self.element.base if self.element else self.name

    @property
    def present(self) -> Type:
        """Returns the type of the value when it is not None."""
        return self.element if self.name == "?" and self.element else self

    @property
    def is_written(self) -> bool:
        return "!" in (self.alias or "") or (self.element is not None and self.element.is_written)


@dataclass(frozen=True)
class Argument:
    name: str
    type: Type
    has_default: bool = False
    default: Any = field(default=None, compare=False)
    keyword_only: bool = False
    # Comparisons use this repr of the default, since 1, 1.0 and True must differ.
    exact_default: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "exact_default", repr(self.default) if self.has_default else "")

    def __str__(self) -> str:
        default = f"={_literal(self.default, self.type.base)}" if self.has_default else ""
        return f"{self.type} {self.name}".rstrip() + default

    @property
    def is_out(self) -> bool:
        return self.keyword_only and self.type.is_written


@dataclass(frozen=True)
class SchemaParts:
    """The fields of a `Schema`, which adds parsing, printing and compatibility checks."""

    name: str
    overload: str
    arguments: tuple[Argument, ...]
    returns: tuple[Argument, ...]
    variadic: bool = False

    @property
    def full_name(self) -> str:
        return f"{self.name}.{self.overload}" if self.overload else self.name


def name_of_code(type_name: str, code: int) -> str | None:
    return next((name for name, known in CODES.get(type_name, {}).items() if known == code), None)


def _literal(value: Any, type_name: str) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(_literal(item, type_name) for item in value)}]"
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPED)}"'
    if name := name_of_code(type_name, value):
        return SHORT_NAMES.get(name, name)
    return repr(value)
