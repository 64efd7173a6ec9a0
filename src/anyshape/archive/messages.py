"""Checks and what they say. A message is stored as text and numbers: a file never supplies a format string."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Iterator
from typing import Any

from anyshape import errors
from anyshape.archive import limits
from anyshape.archive.fields import items, record, shown, typed
from anyshape.archive.formulas import FormulaReader, FormulaWriter
from anyshape.introspect.frames import SourceLine
from anyshape.shapes import ErrorTemplate, Expr, Real, SizeCheck

_ERRORS = {
    name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, errors.Error)
}
# Formats that suit every value, and cannot ask for much memory.
_FORMATS = {"size": re.compile(r"\d{0,2},?d?"), "real": re.compile(r"\d{0,2},?(\.\d{1,2})?[efg%]?")}


class StoredLine(SourceLine):
    """A line of a file on another machine, so its text is never read from this machine's disk."""

    __slots__ = ()

    @property
    def text(self) -> str:
        return ""


def write_line(at: SourceLine | None) -> dict[str, Any]:
    """Leaves out the folder, which would tell whoever gets the file about its maker."""
    return {"at": [os.path.basename(at.file), at.number]} if at else {}


def read_line(fields: dict[str, Any]) -> SourceLine | None:
    if not (at := items(fields, "at")):
        return None
    return StoredLine(shown(at[0], "a file's name"), typed(at[-1], int, "a line's number"))


def write_check(check: SizeCheck, formulas: FormulaWriter) -> dict[str, Any]:
    fields = {"holds": formulas.condition(check.condition), **write_line(check.at)}
    if error_template := check.error_template:
        error = error_template.error
        if _ERRORS.get(error.__name__) is not error:  # One that was made to be catchable as PyTorch's.
            error = errors.OutOfRangeError if issubclass(error, IndexError) else errors.CheckError
        fields["error"] = error.__name__
        fields["message"] = _write_text(error_template.template, error_template.details, formulas)
        if error_template.fix:
            fields["fix"] = _write_text(error_template.fix, error_template.details, formulas)
    return fields


def read_checks(owner: dict[str, Any], formulas: FormulaReader) -> list[SizeCheck]:
    limits.CHECKS.check(len(items(owner, "checks")))
    return [_read_check(data, formulas) for data in items(owner, "checks")]


def _read_check(data: object, formulas: FormulaReader) -> SizeCheck:
    fields = record(data, "a check", ["holds"], ["at", "error", "message", "fix"])
    condition, at = formulas.condition(fields["holds"]), read_line(fields)
    if "error" not in fields:
        return SizeCheck(condition, at)
    error, details = _ERRORS.get(typed(fields["error"], str, "`error`"), errors.ShapeError), list[Any]()
    template, fix = (_read_text(items(fields, name), details, formulas) for name in ("message", "fix"))
    return SizeCheck(condition, at, ErrorTemplate(error, template, tuple(details), at, condition, fix or None))


def _write_text(template: str, details: tuple[Any, ...], formulas: FormulaWriter) -> list[Any]:
    def pieces(detail: Any, specification: str, is_item: bool) -> Iterator[Any]:
        if isinstance(detail, Expr | Real):
            kind, size = ("real", detail.bits) if isinstance(detail, Real) else ("size", detail)
            is_kept = specification and _FORMATS[kind].fullmatch(specification)
            yield {kind: formulas.size(size), **({"format": specification} if is_kept else {})}
        elif isinstance(detail, tuple | list):
            yield "["
            for position, item in enumerate(detail):
                yield from [", " * (position > 0), *pieces(item, "", True)]
            yield "]"
        else:
            yield repr(detail) if is_item else format(detail, specification)

    parts: list[Any] = []
    following = iter(details)
    for text, field, specification, conversion in string.Formatter().parse(template):
        detail = "" if field is None else details[int(field)] if field else next(following)
        for piece in (text, *pieces(detail, specification or "", conversion == "r")):
            if parts and isinstance(piece, str) and isinstance(parts[-1], str):
                parts[-1] += piece
            elif piece:
                parts.append(piece)
    return parts


def _read_text(parts: list[Any], details: list[Any], formulas: FormulaReader) -> str:
    template = []
    for part in parts:
        if isinstance(part, str):
            template.append(shown(part, "a message").replace("{", "{{").replace("}", "}}"))
            continue
        kind = "real" if "real" in typed(part, dict, "a part of a message") else "size"
        fields = record(part, "a part of a message", [kind], ["format"])
        size, specification = formulas.size(fields[kind]), typed(fields.get("format", ""), str, "`format`")
        is_usable = specification.isascii() and _FORMATS[kind].fullmatch(specification) and isinstance(size, Expr)
        template.append(f"{{{len(details)}:{specification if is_usable else ''}}}")
        details.append(Real(size) if kind == "real" else size)
    return "".join(template)
