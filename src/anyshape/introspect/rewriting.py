"""Makes copies of code objects that load other global names, and finds the original behind such a copy."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

Renames = frozenset[tuple[str, str]]  # Pairs of an old name and a new one.

# For each instruction that takes a name, this is how many low bits of its operand are flags.
NAME_SHIFTS = {dis.opname[opcode]: 0 for opcode in dis.hasname}
NAME_SHIFTS |= {"LOAD_GLOBAL": 1, "LOAD_ATTR": int(sys.version_info >= (3, 12)), "LOAD_SUPER_ATTR": 2}


class _CopyOf(NamedTuple):
    original: CodeType


def original_code(value: Any) -> Any:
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


def as_copy_of(original: CodeType, code: CodeType) -> CodeType:
    """Returns `code` with a mark by which `original_code` finds the original."""
    return code.replace(co_consts=(*code.co_consts, _CopyOf(original)))


def steps_of(code: CodeType) -> Iterator[tuple[int, str, int]]:
    """Yields each instruction's offset, name and operand. It is ten times as fast as `dis.get_instructions`."""
    raw, extension = code.co_code, 0
    for offset in range(0, len(raw), 2):
        if opcode := raw[offset]:  # The rest are inline caches.
            operand, extension = raw[offset + 1] | extension, 0
            if opcode == dis.EXTENDED_ARG:
                extension = operand << 8
            else:
                yield offset, dis.opname[opcode], operand


@lru_cache(maxsize=1 << 11)
def renamed(code: CodeType, identity: int, renames: Renames, only_if_called: frozenset[str]) -> CodeType:
    """Returns a copy of `code` that loads globals by their new names, those in `only_if_called` only to call them.

    `identity` is `id(code)`. It is in the cache's key, since code from two files can be equal.
    """
    names, instructions, new_names = list(code.co_names), bytearray(code.co_code), dict(renames)
    loads: dict[int, list[int]] = {}  # For each name's position, these are the offsets of the loads to change.
    kept: set[int] = set()
    for (offset, name, operand), (_, following, _) in pairwise(steps_of(code)):
        # The operand is twice the name's position, plus one if what it loads is about to be called.
        new = name == "LOAD_GLOBAL" and new_names.get(names[operand >> 1])
        if new and ((operand & 1 and following != "LOAD_ATTR") or new not in only_if_called):
            loads.setdefault(operand >> 1, []).append(offset)
        elif name in NAME_SHIFTS:
            kept.add(operand >> NAME_SHIFTS[name])
    for position, offsets in loads.items():
        if position not in kept:
            names[position] = new_names[names[position]]
        elif len(names) < 128:  # A larger position would need a longer instruction.
            names.append(new_names[names[position]])
            for offset in offsets:
                instructions[offset + 1] = (len(names) - 1) << 1 | instructions[offset + 1] & 1
    inner = (renamed(c, id(c), renames, only_if_called) if isinstance(c, CodeType) else c for c in code.co_consts)
    return as_copy_of(code, code.replace(co_code=bytes(instructions), co_names=tuple(names), co_consts=tuple(inner)))


def names_in(code: CodeType) -> set[str]:
    return {name for inner in code_objects(code) for name in inner.co_names}
