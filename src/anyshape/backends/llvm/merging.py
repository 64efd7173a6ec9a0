"""Merges functions that differ only in their constants, as the same layer does at each width of a network.

The merged function reads those constants from a table. A constant stays in the code, and keeps functions apart, where
LLVM needs it or where a variable would make a loop slower.
"""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from anyshape.backends.llvm.ir import Function, Pointer, Value
from anyshape.shapes.floats import as_int64

_MOST_VARIABLES_IN_LOOP = 6  # In an innermost loop. More would crowd its registers.

_LITERAL = re.compile(r" (-?\d+|0x[0-9a-f]+)(?=[,)\n]| to )")
_LOOP_EDGE = re.compile(r"\n(head\d+):|%head\d+\nend")  # The start or the end of a `repeat_while`.
# These match a line up to a literal.
_SPLAT = re.compile(r".*<(?P<lanes>\d+) x \w+>.* splat \((?P<element>i32|i64|float|double)")
_TYPED = re.compile(r".*[ (](?P<element>i64|float|double)")
_SECOND_OPERAND = re.compile(r"%\w+ = [a-z ]+ (?P<element>i64|float|double) [^ ,]+,")
_NEEDS_LITERALS = re.compile(r"<(i\d+|float|double) [^>]*$|@llvm\.mem|= (sdiv|srem|urem|udiv <)")


class _Use(NamedTuple):
    """How a literal is used."""

    element: str
    lanes: int
    is_divisor: bool  # Of an integer division.
    loop: str | None  # The label of the loop that it is in, if that has no loop inside it.


class _Member(NamedTuple):
    function: Function
    literals: list[str]


class Merged(NamedTuple):
    function: Function
    table: list[int]


def merge_similar(functions: Iterable[Function], table_of: Callable[[Function], Pointer]) -> dict[str, Merged]:
    """Returns, by name, what to call in place of each function that was merged, and the table to give it.

    `table_of` emits the address of that table. The functions that are no longer needed leave their module.
    """
    # By the pieces of text between their literals.
    alike: defaultdict[tuple[str, ...], list[_Member]] = defaultdict(list)
    for function in functions:
        texts = _LITERAL.split(function.body)
        alike[tuple(texts[::2])].append(_Member(function, texts[1::2]))
    merged: dict[str, Merged] = {}
    for pieces, members in alike.items():
        for group, uses in _groups(pieces, members) if members[1:] else ():
            kept, tables = group[0].function, _rewrite(pieces, group, uses, table_of)
            merged |= {one.function.name: Merged(kept, table) for one, table in zip(group, tables, strict=True)}
            for member in group[1:]:
                del kept.module.functions[member.function.name]
    return merged


def _groups(pieces: Sequence[str], members: list[_Member]) -> Iterator[tuple[list[_Member], dict[int, _Use]]]:
    """Yields each group that can share a function, with the uses of the literals that differ, by their positions."""
    columns = list(zip(*(member.literals for member in members), strict=True))
    differing = [at for at, column in enumerate(columns) if len(set(column)) > 1]
    uses = _uses(pieces, members[0].literals, differing)
    if not (fixed := [at for at in differing if at not in uses or (uses[at].is_divisor and "0" in columns[at])]):
        variables = defaultdict(set)
        for at, use in uses.items():
            variables[use.loop].add(columns[at])
        crowded = {loop for loop, found in variables.items() if loop and len(found) > _MOST_VARIABLES_IN_LOOP}
        fixed = [at for at, use in uses.items() if use.loop in crowded]
    if not fixed:
        yield members, uses
        return
    smaller = defaultdict(list)
    for member in members:
        smaller[tuple(member.literals[at] for at in fixed)].append(member)
    for group in smaller.values():
        yield from _groups(pieces, group) if group[1:] else ()


def _uses(pieces: Sequence[str], literals: Sequence[str], positions: Sequence[int]) -> dict[int, _Use]:
    """Describes those of the literals at these positions that a variable can replace."""
    loops, uses = _innermost_loops(pieces), {}
    for at in positions:
        line, start = pieces[at], at
        while "\n" not in line and start:
            start -= 1
            line = f"{pieces[start]} {literals[start]}{line}"
        line, loop = line.rpartition("\n")[2], loops[at]
        kind = _SPLAT.fullmatch(line) or _TYPED.fullmatch(line) or _SECOND_OPERAND.fullmatch(line)
        # LLVM turns a division by a power of two into a multiplication.
        if kind and not _NEEDS_LITERALS.search(line) and not (loop and "= fdiv" in line):
            is_divisor = "= udiv" in line and line.endswith(",")
            uses[at] = _Use(kind["element"], int(kind.groupdict().get("lanes", 0)), is_divisor, loop)
    return uses


def _innermost_loops(pieces: Sequence[str]) -> list[str | None]:
    """Returns the label of the loop in which each piece ends, or None unless that is an innermost one."""
    around: list[str | None] = [None]
    loops, outer = [], set()
    for piece in pieces:
        for label in _LOOP_EDGE.findall(piece) if "head" in piece else ():
            if label:
                outer.add(around[-1])
                around.append(label)
            else:
                around.pop()
        loops.append(around[-1])
    return [None if loop in outer else loop for loop in loops]


def _rewrite(
    pieces: Sequence[str], group: Sequence[_Member], uses: dict[int, _Use], table_of: Callable[[Function], Pointer]
) -> list[list[int]]:
    """Makes the first function of the group serve them all, and returns the table of each."""
    function, literals = group[0]
    texts, words = literals.copy(), dict[tuple[int, ...], Value]()
    function.body = ""  # The loads from the table come first.
    table = table_of(function)

    def word(column: tuple[int, ...]) -> Value:
        if column not in words:
            words[column] = (table + len(words)).load()
        return words[column]

    for at, use in uses.items():
        column = [_bits(member.literals[at], use.element) for member in group]
        if use.is_divisor:
            factor, *shifts = map(word, zip(*map(_reciprocal, column), strict=True))
            texts[at] = f"{factor.name}; {shifts[0].name} {shifts[1].name}"  # `_DIVISION` replaces the line.
            continue
        value = word(tuple(column))
        value = value.cast("trunc", "i32") if use.element in ("i32", "float") else value
        value = value.cast("bitcast", use.element) if use.element in ("float", "double") else value
        texts[at] = value.splat(use.lanes).name
    body = "".join(map("{} {}".format, pieces, texts)) + pieces[-1]
    body = re.sub(r"splat \(\w+ (%\w+)\)", r"\1", body)
    function.body += re.sub(r"(%\w+) = udiv i64 (\S+), (%\w+); (%\w+) (%\w+)", _DIVISION, body)
    return [[as_int64(column[position]) for column in words] for position in range(len(group))]


def _bits(literal: str, element: str) -> int:
    if element == "float":
        return struct.unpack("i", struct.pack("f", *struct.unpack(">d", bytes.fromhex(literal[2:]))))[0]
    return int(literal, 0)


def _reciprocal(divisor: int) -> tuple[int, int, int]:
    """Returns the factor and the two shifts with which `_DIVISION` divides any 64 bits by this number."""
    divisor %= 1 << 64
    bits = (divisor - 1).bit_length()
    return ((1 << bits) - divisor << 64) // divisor + 1, min(bits, 1), max(bits - 1, 0)


# Granlund and Montgomery's division by multiplication. The groups are the quotient, the dividend and a `_reciprocal`.
_DIVISION = r"""\1.x = zext i64 \2 to i128
\1.factor = zext i64 \3 to i128
\1.product = mul i128 \1.x, \1.factor
\1.shifted = lshr i128 \1.product, 64
\1.high = trunc i128 \1.shifted to i64
\1.rest = sub i64 \2, \1.high
\1.half = lshr i64 \1.rest, \4
\1.sum = add i64 \1.half, \1.high
\1 = lshr i64 \1.sum, \5"""
