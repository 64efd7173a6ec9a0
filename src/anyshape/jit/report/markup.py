"""HTML in which a plain string can only ever be text."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from typing import TypeAlias


class Markup(str):
    """A string that is already HTML, and so is not escaped."""


Content: TypeAlias = "str | Iterable[Content] | None"


def tag(name: str, *content: Content, **attributes: object) -> Markup:
    """`name` may end in classes, as in `div.card.wide`. In attributes' names, `_` stands for `-`."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(classes) or None, **attributes}
    pairs = (
        f' {key.replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items() if value is not None
    )
    return Markup(f"<{name}{''.join(pairs)}>{_joined(content)}</{name}>")


def with_code(text: str) -> list[Content]:
    """Marks up the text between backticks as code."""
    return [tag("code", part) if position % 2 else part for position, part in enumerate(text.split("`"))]


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else escape(content)
    return "".join(map(_joined, content or ()))
