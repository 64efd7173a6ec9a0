"""Reading JSON that nobody vouches for."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Sequence
from typing import Any, TypeVar

from anyshape.archive import limits
from anyshape.errors import ArchiveError
from anyshape.tensor import DType

T = TypeVar("T")

UPGRADE = "upgrade anyshape"
_NAMES = {dict: "an object", list: "a list", str: "text", int: "a whole number", bool: "true or false"}


def malformed(cause: str) -> ArchiveError:
    return ArchiveError(f"it is malformed: {cause}")


def too_new(feature: str) -> ArchiveError:
    return ArchiveError(f"it needs a newer anyshape: {feature}", fix=UPGRADE)


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        limits.NESTING.check(limits.NESTING.most + 1)
    except ValueError as error:
        raise malformed(f"it holds invalid JSON ({error})") from None


def typed(data: object, kind: type[T], what: str) -> T:
    if type(data) is not kind:
        raise malformed(f"{what} must be {_NAMES[kind]}, not {reprlib.repr(data)}")
    if isinstance(data, str):
        limits.TEXT.check(len(data))
    if isinstance(data, int) and not -(2**63) <= data < 2**64:
        raise malformed(f"{what} does not fit 64 bits")
    return data


def shown(data: object, what: str) -> str:
    """Text that is only ever displayed. It cannot steer a terminal."""
    text = typed(data, str, what)
    return text if text.isprintable() else "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def record(data: object, what: str, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Any]:
    """A field that this release does not know may change the meaning, so it is refused."""
    fields = typed(data, dict, what)
    for name in fields:
        if name not in required and name not in optional and name != "notes":
            raise too_new(f"{what} has the field {reprlib.repr(name)}")
    for name in required:
        if name not in fields:
            raise malformed(f"{what} lacks the field {name!r}")
    return fields


def items(fields: dict[str, Any], name: str) -> list[Any]:
    return typed(fields.get(name, []), list, f"`{name}`")


def tagged(data: object, what: str) -> tuple[str, Any]:
    fields = typed(data, dict, what)
    if len(fields) != 1:
        raise malformed(f"{what} must have one field, not {reprlib.repr(data)}")
    return next(iter(fields.items()))


def position(data: object, count: int, what: str) -> int:
    if not 0 <= (found := typed(data, int, what)) < count:
        raise malformed(f"there is no {what} {found}")
    return found


def dtype_named(data: object) -> DType:
    if typed(data, str, "a dtype") not in DType.__members__:
        raise too_new(f"it uses the dtype {reprlib.repr(data)}")
    return DType[str(data)]


def float_spelled(data: object) -> float:
    try:
        return float(typed(data, str, "a float"))
    except ValueError:
        raise malformed(f"{reprlib.repr(data)} is not a float") from None
