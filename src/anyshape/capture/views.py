"""Finds the results that share memory with an argument, a weight or each other. Each call makes those as views."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

from anyshape.call.library import reader_of
from anyshape.call.signature import Placement
from anyshape.call.tree import Constant, Leaf, Node, Shared, Tree, View, leaves_in
from anyshape.call.views import ResultOrders
from anyshape.graph import Tracer, Value, ir
from anyshape.graph.aliases import Alias
from anyshape.introspect.observation import RunEagerly
from anyshape.ops.einsum import Diagonal
from anyshape.ops.joining import Concatenate
from anyshape.ops.views import Contiguous, Detach, Expand, Permute, Reshape, Slice, StrictReshape
from anyshape.ops.windows import Windows
from anyshape.shapes import Size
from anyshape.tensor import Tensor


class Result(NamedTuple):
    """A tensor that the code returned or stored."""

    tensor: Tensor
    placement: Placement
    needs_grad: bool


class Holder(NamedTuple):
    """A tensor of the caller's, and where a call finds it."""

    tree: Tree
    placement: Placement
    needs_grad: bool


class Views:
    def __init__(self, tracer: Tracer, results: Sequence[Result], holders: Mapping[Alias, Holder]) -> None:
        self.outputs: list[Result] = []  # The program computes these.
        self.aliases: list[Alias] = []  # There is one for each output.
        self.trees: list[Tree] = []  # There is one for each result.
        self.sizes: list[Size] = []
        self.with_history: list[tuple[Value, Tree]] = []  # These are the views that need gradients.
        self._shared: dict[Hashable, int] = {}
        self._tracer, self._positions = tracer, dict[object, int]()
        lineages = [self._lineage(result, holders) for result in results]
        bases = [(lineage[-1], result.placement) for lineage, result in zip(lineages, results, strict=True)]
        counts, with_grad = Counter(bases), {base for base, x in zip(bases, results, strict=True) if x.needs_grad}
        # Such a view needs its base, with a history, to have the `requires_grad` that eager's has.
        untracked = list(map(self._is_untracked, results, lineages))
        counts.update(compress(bases, untracked))
        with_grad.update(compress(bases, untracked))
        storages = {alias.storage for alias, _ in bases}
        for storage in (storage for storage in storages if storage.is_copy_of_view):
            if any(other.owner or (other in storages and other is not storage) for other in storage.perhaps_shared):
                raise RunEagerly("the code returns or keeps a view that only PyTorch can make")
        for number, (result, lineage, base) in enumerate(zip(results, lineages, bases, strict=True)):
            if (holder := holders.get(lineage[-1])) and holder.placement == result.placement:
                tree = holder.tree
            elif counts[base] > 1 and not holder:
                whole = Result(tracer.tensor_for(lineage[-1]), result.placement, base in with_grad)
                tree = self._output(base, whole, lineage[-1])
            else:  # Nothing else shows the rest of its base, so only its own elements are computed.
                tree, lineage = self._output(number, result, lineage[0]), lineage[:1]
            for alias in lineage[-2::-1]:  # Each is made once, since `contiguous` may return the very same tensor.
                assert alias.source is not None
                is_untracked = result.placement.frontend.has_grad_enabled() and alias in tracer.untracked_views
                steps = [*_steps(alias.source[1]), *[("untracked", ())] * is_untracked]
                tree = self._viewed(tree, steps, (alias, result.placement))
            if untracked[number]:
                self.trees.append(tree)
                continue
            base_needs_grad = holder.needs_grad if holder else base in with_grad
            if lineage[1:] and result.needs_grad and not (holder and lineage[-1].storage.written):
                self.with_history.append((tracer.value_of(result.tensor), tree))
            elif lineage[1:] and base_needs_grad and not result.needs_grad:
                is_on = result.placement.frontend.has_grad_enabled()
                tree = self._viewed(tree, [("detach", ())], number) if is_on else tree
            self.trees.append(tree)

    def _is_untracked(self, result: Result, lineage: Sequence[Alias]) -> bool:
        """Whether it is a view that was made under `no_grad` and requires grad, or a later view of such."""
        is_on = result.placement.frontend.has_grad_enabled()
        return is_on and not self._tracer.untracked_views.isdisjoint(lineage if result.needs_grad else lineage[:1])

    def _viewed(self, tree: Tree, steps: Iterable[tuple[str, Sequence[Size]]], key: Hashable) -> Tree:
        for name, numbers in steps:
            self.sizes += numbers
            leaves = (Constant.of(n) if isinstance(n, int) else Leaf("int", n) for n in numbers)
            tree = Node(View, (tree, *leaves), option=name)
        return Node(Shared, (tree,), option=(View, self._shared.setdefault(key, len(self._shared))))

    def orders(self, inputs: Mapping[int, Alias], returned: int) -> ResultOrders | None:
        """Returns None if all outputs are always row-major. So is a KV cache, which would only slow each step."""
        visible = {x.which for tree in self.trees[:returned] for x in leaves_in(tree) if x.kind == "output"}
        nodes = (self._tracer.value_of(output.tensor).node for output in self.outputs)
        visible |= {at for at, node in enumerate(nodes) if not (node and isinstance(node.primitive, Concatenate))}
        outputs = {at: self.aliases[at] for at in sorted(visible) if len(self.aliases[at].sizes) > 1}
        strided = ((x, alias) for x, alias in self._tracer.weight_aliases() if not alias.storage.is_row_major)
        weights = {alias: reader_of(x).dim_order(x) for x, alias in strided}
        orders = ResultOrders(self._tracer.dim_orders, weights, inputs, outputs)
        return orders if orders.stored or orders.inputs else None

    def stored(self, orders: ResultOrders | None) -> list[Tensor]:
        """Returns the outputs as the program stores them."""
        turned = orders.stored if orders else {}
        return [
            Permute.operator(x.tensor, turned[at]) if at in turned else x.tensor for at, x in enumerate(self.outputs)
        ]

    def _lineage(self, result: Result, holders: Mapping[Alias, Holder]) -> list[Alias]:
        """Returns the result's alias, and those that it is a view of, as far as the caller's tensor."""
        lineage = list(self._tracer.alias_of(result.tensor).lineage())
        lineage = lineage[: next((at + 1 for at, alias in enumerate(lineage) if alias in holders), None)]
        frontend, value = result.placement.frontend, self._tracer.value_of(result.tensor)
        if (holder := holders.get(lineage[-1])) and holder.placement.frontend.reads_pairs:
            raise RunEagerly("the code returns or keeps a view of a complex argument or weight")
        if result.needs_grad and value in self._tracer.flow.leaves:
            raise RunEagerly("the code makes a tensor require grad, and returns or keeps it")
        if lineage[1:] and result.needs_grad and frontend.autograd and not frontend.has_grad_enabled():
            raise RunEagerly("the code turns gradients on, and returns a view that needs them")
        return lineage

    def _output(self, key: object, result: Result, alias: Alias) -> Tree:
        if key not in self._positions:
            self._positions[key] = len(self.outputs)
            self.outputs.append(result)
            self.aliases.append(alias)
        return Leaf("output", self._positions[key])


def _steps(view: ir.Node) -> Iterator[tuple[str, Sequence[Size]]]:
    primitive = view.primitive
    if isinstance(primitive, Slice):
        yield "slice", view.options
    elif isinstance(primitive, Permute):
        yield "permute", view.arg("axes")
    elif isinstance(primitive, Reshape | StrictReshape | Expand):
        yield "expand" if isinstance(primitive, Expand) else "reshape", view.arg("sizes")
    elif isinstance(primitive, Windows):
        axis, count, size, step, dilation = view.options
        yield "windows", (axis, (size - 1) * dilation + 1, step)
        yield from (("slice", (axis, 0, count, 1)), ("slice", (axis + 1, 0, size, dilation)))
    else:
        yield {Contiguous: "contiguous", Detach: "detach", Diagonal: "diagonal"}[type(primitive)], ()
