"""Grouped-query attention: heads that share keys and values become one with more queries, which reads them once."""

from __future__ import annotations

from dataclasses import replace

from anyshape.kernel.loops import AttentionKernel, loads_of
from anyshape.kernel.rewrite import Rewriter
from anyshape.shapes import extent_of, floor_div, loop_index, mod
from anyshape.shapes.expr import FloorDiv, atoms_of


def with_groups_as_queries(kernel: AttentionKernel) -> AttentionKernel:
    """Returns the grouped kernel, or the same kernel if nothing is shared."""
    heads, queries = extent_of(kernel.head), extent_of(kernel.query)
    shared = kernel.keys, kernel.values
    atoms = (atom for load in loads_of(shared) for atom in atoms_of(load.offset) if isinstance(atom, FloorDiv))
    divisors = {heads, *(atom.operands[1] for atom in atoms)}
    for size in sorted((divisor for divisor in divisors if isinstance(divisor, int)), reverse=True):
        if kernel.is_causal or size < 2 or mod(heads, size) != 0:
            continue
        group, member = loop_index("group", floor_div(heads, size)), loop_index("member", size)
        grouped = Rewriter({kernel.head: group * size + member})(replace(kernel, head=group))
        if member not in grouped.keys.symbols | grouped.values.symbols:
            row = loop_index("query", queries * size)
            indices = {member: mod(row, size), kernel.query: floor_div(row, size)}
            return Rewriter(indices)(replace(grouped, query=row))
    return kernel
