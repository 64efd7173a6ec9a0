"""Decides whether a schema change keeps saved programs loading. The verdicts are PyTorch's, blind spots included."""

from __future__ import annotations

from collections.abc import Iterator

from anyshape.dispatch.parts import CODES, Argument, SchemaParts, Type

_STORED_AS_INT = frozenset({"SymInt", *CODES})


def backward_faults(new: SchemaParts, old: SchemaParts) -> Iterator[str]:
    yield from _common_faults(new, old)
    for new_part, old_part in zip(_head_and_tail(new), _head_and_tail(old), strict=True):
        for argument in old_part[len(new_part) :]:
            yield f"the argument `{argument.name}` was removed"
    for now, before in _paired(new, old):
        if now.name == before.name and not is_subtype(before.type, now.type):
            yield f"the argument `{now.name}` was {before.type}, which {now.type} does not include"
    for position, (now, before) in enumerate(zip(new.returns, old.returns, strict=False), 1):
        if now.name != before.name or _marks(now.type) != _marks(before.type) or not is_subtype(now.type, before.type):
            yield f"result {position} changed from `{before}` to `{now}`, and a result may only narrow its type"


def forward_faults(new: SchemaParts, old: SchemaParts) -> Iterator[str]:
    yield from _common_faults(new, old)
    (new_head, new_tail), (old_head, old_tail) = _head_and_tail(new), _head_and_tail(old)
    if len(new_tail) != len(old_tail):
        yield f"the number of arguments from the first out argument on changed from {len(old_tail)} to {len(new_tail)}"
    for now, before in _paired(new, old):
        if now.name == before.name and not is_subtype(now.type, before.type):
            yield f"the argument `{now.name}` is now {now.type}, which {before.type} does not include"
        if now.name == before.name and now.has_default and not before.has_default:
            yield f"the argument `{now.name}` gained a default"
    for argument in new_head[len(old_head) :]:
        if isinstance(argument.default, tuple):
            yield f"the default of the new argument `{argument.name}` is a list"


def is_subtype(narrow: Type, wide: Type) -> bool:
    narrow, wide = _stored(narrow), _stored(wide)
    if narrow == wide or wide.name == "Any":
        return True
    if wide.name == "?":
        return is_subtype(narrow.present, wide.present)
    if narrow.name == wide.name == "" and len(narrow.items) == len(wide.items):
        return all(map(is_subtype, narrow.items, wide.items))
    return wide.name == "Scalar" and narrow.name in ("int", "float", "complex")


def _common_faults(new: SchemaParts, old: SchemaParts) -> Iterator[str]:
    if new.full_name != old.full_name:
        yield f"the name changed from {old.full_name} to {new.full_name}"
    if len(new.returns) != len(old.returns):
        yield f"the number of results changed from {len(old.returns)} to {len(new.returns)}"
    if new.variadic != old.variadic:
        yield f"`...` was {'added' if new.variadic else 'removed'}"
    for now, before in _paired(new, old):
        if now.name != before.name:
            yield f"the argument `{now.name}` stands where `{before.name}` stood"
        elif _marks(now.type) != _marks(before.type):
            yield f"the list length or alias mark of `{now.name}` changed, from {before.type} to {now.type}"
        elif before.has_default and now.exact_default != before.exact_default:
            yield f"the default changed, from `{before}` to `{now}`"
        elif now.keyword_only and not before.keyword_only:
            yield f"the argument `{now.name}` became keyword-only"
    for argument in _head_and_tail(new)[0][len(_head_and_tail(old)[0]) :]:
        if not argument.has_default:
            yield f"the new argument `{argument.name}` has no default"


def _head_and_tail(schema: SchemaParts) -> tuple[tuple[Argument, ...], tuple[Argument, ...]]:
    arguments = schema.arguments
    first_out = next((i for i, argument in enumerate(arguments) if argument.is_out), len(arguments))
    return arguments[:first_out], arguments[first_out:]


def _paired(new: SchemaParts, old: SchemaParts) -> Iterator[tuple[Argument, Argument]]:
    for new_part, old_part in zip(_head_and_tail(new), _head_and_tail(old), strict=True):
        yield from zip(new_part, old_part, strict=False)


def _stored(kind: Type) -> Type:
    """Returns the type as a file sees it, without marks."""
    name = "int" if kind.name in _STORED_AS_INT else kind.name
    return Type(name, kind.element and _stored(kind.element), items=tuple(map(_stored, kind.items)))


def _marks(kind: Type, depth: int = 0) -> set[tuple[int, int | str]]:
    """Returns the fixed lengths and the alias marks, each with the number of lists around it."""
    own = {(depth, mark) for mark in (kind.length, kind.alias) if mark is not None}
    return own | _marks(kind.element, depth + (kind.name == "[]")) if kind.element else own
