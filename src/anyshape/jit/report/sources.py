"""The parts of the user's files that a program came from: the functions that were traced, and nothing around them."""

from __future__ import annotations

import ast
import linecache
from collections import defaultdict
from collections.abc import Iterable

from anyshape.introspect.frames import SourceLine


def excerpts(lines: Iterable[SourceLine]) -> dict[str, list[tuple[int, str]]]:
    """Returns, for each file that can be read, the numbered lines of the functions around the given lines."""
    wanted: dict[str, set[int]] = defaultdict(set)
    for line in lines:
        wanted[line.file].add(line.number)
    found = {}
    for file, numbers in wanted.items():
        text = linecache.getlines(file)
        functions, shown = _functions_in(text), set(numbers)
        for number in numbers:
            around = sorted((span for span in functions if number in span), key=len)
            shown.update(*around[:1])
        if kept := [(number, text[number - 1].rstrip()) for number in sorted(shown) if 0 < number <= len(text)]:
            found[file] = kept
    return found


def _functions_in(text: list[str]) -> list[range]:
    try:
        tree = ast.parse("".join(text))
    except (SyntaxError, ValueError, RecursionError):  # A notebook's cell, or a file that has since been edited.
        return []
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda))
    return [range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in functions]
