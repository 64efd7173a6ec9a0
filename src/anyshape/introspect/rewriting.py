"""Makes copies of code objects that load other global names, and finds the original behind such a copy."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

Renames = frozenset[tuple[str, str]]  # Pairs of an old name and a new one.


class _CopyOf(NamedTuple):
    original: CodeType


def original_code(value: object) -> object:
    """Returns the original of a rewritten code object, and any other value as it is.

    Whoever reads a `__code__` needs this, since another thread may be tracing that function.
    """
    if type(value) is CodeType and value.co_consts and isinstance(value.co_consts[-1], _CopyOf):
        return value.co_consts[-1].original
    return value


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


@lru_cache(maxsize=1 << 10)
def renamed(code: CodeType, identity: int, renames: Renames, only_if_called: frozenset[str]) -> CodeType:
    """Returns a copy of `code` that loads globals by their new names, those in `only_if_called` only to call them.

    `identity` is `id(code)`. It is in the cache's key, since code from two files can be equal.
    """
    names, instructions, new_names = list(code.co_names), bytearray(code.co_code), dict(renames)
    for step, following in pairwise(dis.get_instructions(code)):
        if step.opname == "LOAD_GLOBAL" and step.argval in new_names and step.arg is not None:
            name = new_names[step.argval]
            # The operand is twice the name's position, plus one if what it loads is about to be called.
            is_called = step.arg & 1 and following.opname != "LOAD_ATTR"
            if (is_called or name not in only_if_called) and len(names) < 128:
                names += [name] * (name not in names)
                instructions[step.offset + 1] = names.index(name) << 1 | step.arg & 1
    inner = (renamed(c, id(c), renames, only_if_called) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_code=bytes(instructions), co_names=tuple(names), co_consts=(*inner, _CopyOf(code)))


def names_in(code: CodeType) -> set[str]:
    return {name for inner in code_objects(code) for name in inner.co_names}
