"""Operators whose gradient in PyTorch is not that of their translation, and the gradients of fallbacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from anyshape.dispatch import Schema
from anyshape.errors import UnsupportedError
from anyshape.frontends.torch.aten import experts
from anyshape.frontends.torch.tensors import tensors_in
from anyshape.frontends.torch.tracing.fallback import Fallback, as_array, from_parts
from anyshape.graph import Node, Tracer
from anyshape.graph.flow import Derivative, Gradients
from anyshape.graph.tracer import running_tracer
from anyshape.ops.creation import positions
from anyshape.ops.opaque import Opaque
from anyshape.ops.pointwise import where
from anyshape.ops.rules import axis_of, replaced
from anyshape.ops.scatters import Scatter
from anyshape.support.pytree import instances_in
from anyshape.tensor import Tensor


def _embedding(
    tracer: Tracer, result: Tensor, weight: Tensor, indices: Tensor, padding: Any = -1, by_frequency: bool = False,
    sparse: bool = False,
) -> None:  # fmt: skip
    table, rows, found = tracer.values((weight, indices, result))

    def backward(gradients: Gradients) -> Gradients:
        (gradient,), places = gradients, running_tracer().tensor_of(rows)
        assert gradient is not None
        if by_frequency:
            counts = Scatter.operator(places.new_zeros(table.sizes[:1]), [places], places.new_ones(places.sizes), "add")
            gradient = gradient / counts[places].unsqueeze(-1)
        gradient = where((places == padding).unsqueeze(-1), 0, gradient)
        return [Scatter.operator(gradient.new_zeros(table.sizes), [places], gradient, "add")]

    if sparse:
        tracer.flow.refuse([table], [found], "compiled code gives no sparse gradients", "pass sparse=False")
    elif by_frequency or padding != -1:
        tracer.flow.add(Derivative([table], [found], backward, reads=[rows]))


def _extreme_along(tracer: Tracer, results: Sequence[Tensor], x: Tensor, dim: int, keepdim: bool = False) -> None:
    """Sends the whole gradient to the returned index. In `amax`, by contrast, ties share it."""
    source, extreme, place = tracer.values((x, *results))

    def backward(gradients: Gradients) -> Gradients:
        (gradient,), chosen = gradients, running_tracer().tensor_of(place)
        assert gradient is not None
        if not source.sizes:
            return gradients
        axis = axis_of(dim, len(source.sizes))
        kept = replaced(source.sizes, axis, 1)
        return [where(positions(source.sizes, axis) == chosen.view(kept), gradient.view(kept), 0)]

    tracer.flow.add(Derivative([source], [extreme], backward, reads=[place]))


# Each takes the tracer, the result and the operator's arguments.
DERIVATIVES: dict[str, Callable[..., None]] = {
    "aten::_grouped_mm": experts.note_derivative,
    "aten::embedding": _embedding,
    "aten::max.dim": _extreme_along,
    "aten::min.dim": _extreme_along,
}

# PyTorch's backward of each of these takes the input or the result, and gives it zeros when it is differentiated.
_KINKS = "abs absolute relu relu6 leaky_relu threshold hardtanh hardshrink softshrink l1_loss nll_loss nll_loss_nd"
_POOLS = "max_pool{}d max_pool{}d_with_indices adaptive_max_pool{}d avg_pool{}d"
PIECEWISE_LINEAR = frozenset(
    f"aten::{name.format(rank)}{in_place}"
    for name in f"{_KINKS} {_POOLS}".split()
    for rank in (1, 2, 3)
    for in_place in ("", "_")
)


class FallbackGradient(Opaque):
    """Has PyTorch differentiate a fallback, from its arguments, its results' gradients and perhaps its results."""

    is_fallback = True
    reuses_results = False

    def __init__(self, fallback: Fallback | FallbackGradient, wanted: tuple[int, ...]) -> None:
        self._fallback, self._wanted = fallback, wanted
        schema = Schema.parse("prim::fallback_gradient(Tensor[] given, Tensor?[] gradients, Tensor[] made) -> Tensor[]")
        self.operator: Any = SimpleNamespace(schema=schema, name=schema.name, full_name=schema.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FallbackGradient) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((self._fallback, self._wanted))

    def __repr__(self) -> str:
        return f"the gradient of {self._fallback}"

    def results(self, arguments: Sequence[Any]) -> tuple[Any, list[Tensor]]:
        return [Tensor(as_array(gradient)) for gradient in self.run_with_history(arguments, None)], []

    def run_with_history(
        self, arguments: Sequence[Any], outer: Callable[[int, torch.Tensor], Any] | None, _: object = ()
    ) -> list[Any]:
        """Behaves as a fallback's. `outer` tracks the operands for a gradient of this gradient."""
        leaves: list[torch.Tensor] = []
        tracked = outer or (lambda _, tensor: tensor)

        def track(position: int, tensor: torch.Tensor) -> torch.Tensor:
            tensor = tracked(position, tensor)
            if position not in self._wanted:
                return tensor
            leaves.append(tensor.requires_grad_())
            return tensor.clone()  # The operator may write to it.

        generators = [torch.default_generator, *torch.cuda.default_generators]
        states = [generator.get_state() for generator in generators]
        results = self._fallback.run_with_history(arguments[0], track, arguments[2])
        if not all(generator.get_state().equal(state) for generator, state in zip(generators, states, strict=True)):
            raise UnsupportedError(
                f"backward through {self._fallback} is not supported in compiled code, since it draws random numbers",
                fix="move this step out of the compiled function",
            )
        given = [(y, g) for y, g in zip(results, arguments[1], strict=True) if g is not None]
        first = len(instances_in(arguments[0], Tensor))
        pairs = [(at, y, g) for at, (y, g) in enumerate(given, first) if tensors_in(y) and y.requires_grad]
        found: Sequence[torch.Tensor | None] = [None] * len(leaves)
        with torch.enable_grad():
            if pairs:
                seeds = [tracked(at, from_parts(g, y.is_complex(), y.device, True)) for at, y, g in pairs]
                ends = [y for _, y, _ in pairs]
                found = torch.autograd.grad(ends, leaves, seeds, create_graph=bool(outer), allow_unused=True)
            return [torch.zeros_like(x) if g is None else g.to_dense() for x, g in zip(leaves, found, strict=True)]


def note_fallback(tracer: Tracer, node: Node, need_grad: Sequence[bool]) -> None:
    """`need_grad` has an entry for each of the node's operands."""
    assert isinstance(node.primitive, Fallback | FallbackGradient)
    wanted = tuple(position for position, needs in enumerate(need_grad) if needs)
    inputs, primitive = [node.operands[position] for position in wanted], FallbackGradient(node.primitive, wanted)
    reused = tuple(node.results) if node.primitive.reuses_results else ()

    def backward(gradients: Gradients) -> Gradients:
        later = running_tracer()
        made = later.append(primitive, (node.args, later.values(gradients), reused), *(x.type for x in inputs))
        tracked = made.operands[: len(made.operands) - len(reused)]
        note_fallback(later, made, [operand.dtype.is_floating_point for operand in tracked])
        return list(map(later.tensor_of, made.results))

    tracer.flow.add(Derivative(inputs, node.results, backward, reads=[*node.operands, *reused]))
