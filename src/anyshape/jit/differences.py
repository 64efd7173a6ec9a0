"""Says how one call's arguments differ from another's, in all that picks a variant."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from anyshape.call.arguments import Arguments
from anyshape.call.library import frontends
from anyshape.call.tree import Constant, Node, walk


class Trait(NamedTuple):
    identity: Hashable
    text: str | None  # It is None for what must not be shown, such as a string that was passed in.


# The keys are a subject, which is an argument or a setting, and then the trait's name.
Description: TypeAlias = dict[str, dict[str, Trait]]


def describe(arguments: Arguments, function: Callable[..., Any]) -> Description:
    description: Description = {}
    first_paths: dict[Hashable, str] = {}
    for path, tree in (pair for name, root in arguments.by_parameter(function) for pair in walk(root, name)):
        traits = description[f"`{path}`"] = {"type": _shown(_name_of(arguments.type_of(tree)))}
        if isinstance(tree, Node):
            traits["length"] = _shown(len(tree.children))
            first_paths.setdefault(("object", tree.position), path)
        elif isinstance(tree, Constant):
            is_plain = issubclass(tree.kind, bool | enum.Enum) or "dtype" in tree.kind.__name__.lower()
            shown = Trait(tree, str(tree.value) if is_plain else None)
            traits |= {"identity": Trait(id(tree.value), None)} if tree.is_object else {"value": shown}
        elif tree.kind != "number":
            first = first_paths.setdefault(tree[:2], path)
            traits["identity"] = _shown("its own" if first == path else f"that of `{first}`")
            own = arguments.frontends[tree.which].traits(arguments.tensors[tree.which]) if tree.kind == "input" else {}
            traits |= {name: _shown(trait) for name, trait in own.items()}
    for frontend in frontends():
        description |= {name: {"": _shown(setting)} for name, setting in frontend.settings().items()}
    return description


def differences(old: Description, new: Description) -> list[str]:
    found: list[str] = []
    settled: list[str] = []  # These containers differ already, so their items need no line of their own.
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
    package = str(kind.__module__).partition(".")[0]
    return (
        {"NoneType": "None"}.get(kind.__name__, kind.__name__)
        if package == "builtins"
        else f"{package}.{kind.__name__}"
    )
