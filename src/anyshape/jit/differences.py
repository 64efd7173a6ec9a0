"""Says how one call's arguments differ from another's, in all that picks a trace."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from anyshape.call.library import frontend_of, frontends
from anyshape.jit.arguments import Arguments, by_parameter
from anyshape.support.pytree import is_container, parts_of, path_to


class Trait(NamedTuple):
    identity: Hashable
    text: str | None  # None for what must not be shown, such as a string that was passed in.


# By subject, which is an argument or a setting, and then by the trait's name.
Description: TypeAlias = dict[str, dict[str, Trait]]


def describe(arguments: Arguments, function: Callable[..., Any]) -> Description:
    description: Description = {}
    first_names: dict[int, str] = {}
    records = arguments.records.positions

    def visit(path: str, value: Any) -> None:
        traits = description[f"`{path}`"] = {"type": _shown(_name_of(type(value)))}
        if frontend := frontend_of(type(value)):
            first = first_names.setdefault(id(value), path)
            traits["identity"] = _shown("its own" if first == path else f"that of `{first}`")
            traits |= {name: _shown(trait) for name, trait in frontend.traits(value).items()}
        elif id(value) in records and first_names.setdefault(id(value), path) != path:
            traits["identity"] = _shown(f"that of `{first_names[id(value)]}`")
        elif is_container(type(value)) or id(value) in records:
            parts = parts_of(value)
            traits["length"] = _shown(len(parts))
            for part, item in parts.items():
                visit(path_to(path, part), item)
        else:
            alone = Arguments((value,), {})
            if alone.objects:
                traits["identity"] = Trait(id(value), None)
            elif not alone.numbers:
                is_plain = isinstance(value, bool | enum.Enum) or "dtype" in type(value).__name__.lower()
                traits["value"] = Trait(alone.signature, str(value) if is_plain else None)

    for name, value in by_parameter(function, arguments.args, arguments.kwargs):
        visit(name, value)
    for frontend in frontends():
        description |= {name: {"": _shown(setting)} for name, setting in frontend.settings().items()}
    return description


def differences(old: Description, new: Description) -> list[str]:
    found: list[str] = []
    settled: list[str] = []  # Containers that differ already, whose items need no line of their own.
    for subject in {**old, **new}:
        if subject.startswith(tuple(settled)):
            continue
        if subject in old and subject in new:
            changes = _changes(subject, old[subject], new[subject])
        else:  # A setting is new when its library has been imported since.
            changes = [f"{subject} is {'now' if subject in new else 'no longer'} passed"] * subject.startswith("`")
        found += changes
        settled += [f"{subject[:-1]}{mark}" for mark in "[."] if changes else []
    return found


def _changes(subject: str, old: dict[str, Trait], new: dict[str, Trait]) -> list[str]:
    changed = [name for name in old if name in new and old[name].identity != new[name].identity]
    lines = []
    for name in ["type"] if "type" in changed else changed:
        what = f"the {name} of {subject}" if name else subject
        before, after = old[name].text, new[name].text
        lines.append(f"{what} was {before}, and is now {after}" if before and after else f"{what} has changed")
    return lines


def _shown(value: object) -> Trait:
    return Trait(str(value), str(value))


def _name_of(kind: type) -> str:
    package = kind.__module__.partition(".")[0]
    return (
        {"NoneType": "None"}.get(kind.__name__, kind.__name__)
        if package == "builtins"
        else f"{package}.{kind.__name__}"
    )
