"""Walks the tape backwards. Derivatives are made of operators, so they can be traced, and differentiated again."""

from __future__ import annotations

from collections.abc import Collection

from anyshape.autograd.tape import Edge, Leaf, Step, edge_of
from anyshape.errors import GradientError
from anyshape.ops.creation import Iota
from anyshape.ops.definition import composite
from anyshape.ops.placement import placed_if_on_gpu
from anyshape.ops.pointwise import convert
from anyshape.ops.reductions import sum_over
from anyshape.ops.rules import replaced, require_equal
from anyshape.shapes import eq, known, product, require
from anyshape.tensor import Tensor, TensorType
from anyshape.tensor.modes import GradMode, refuse_while_tracing
from anyshape.tensor.options import META


def steps_behind(edge: Edge) -> list[Step]:
    """Returns every step that the edge depends on, oldest first."""
    found, pending = {edge.step}, [edge.step]
    while pending:
        for earlier in pending.pop().inputs:
            if earlier.step not in found:
                found.add(earlier.step)
                pending.append(earlier.step)
    return sorted(found, key=lambda step: step.serial)


def propagate(root: Edge, seed: Tensor, targets: Collection[Step], release: bool = False) -> dict[Step, Tensor]:
    """Returns the gradient that reaches each target. Steps that lead to none of them are not run."""
    useful: dict[Step, None] = {}
    for step in steps_behind(root):
        if step in targets or any(edge.step in useful for edge in step.inputs):
            useful[step] = None
    pending = {(root.step, root.result): seed}
    reached: dict[Step, Tensor] = {}
    for step in reversed(useful):
        gradients = [pending.pop((step, result), None) for result in range(step.result_count)]
        given = [gradient for gradient in gradients if gradient is not None]
        if given and step in targets:
            reached[step] = given[0]
        elif given:
            wanted = [edge.step in useful for edge in step.inputs]
            for edge, gradient in zip(step.inputs, step.backward(gradients, wanted), strict=True):
                if gradient is not None and edge.step in useful:
                    with placed_if_on_gpu(gradient.device):
                        gradient, earlier = _fitted(gradient, edge.type), pending.get((edge.step, edge.result))
                    gradient = gradient if gradient.device in (edge.device, META) else gradient.to(edge.device)
                    pending[edge.step, edge.result] = gradient if earlier is None else earlier + gradient
            if release:
                step.release()
    return reached


def _fitted(gradient: Tensor, kind: TensorType) -> Tensor:
    """Fits a gradient to its tensor's type, by summing over the broadcast axes and converting the dtype."""
    if gradient.sizes != kind.sizes:
        added = gradient.ndim - len(kind.sizes)
        pairs = enumerate(zip((1,) * added + kind.sizes, gradient.sizes, strict=True))
        axes = [axis for axis, (size, given) in pairs if known(eq(size, 1)) and not known(eq(given, 1))]
        gradient = sum_over(gradient, axes) if axes else gradient
        for axis, size in enumerate(kind.sizes, added):
            if not known(eq(size, gradient.sizes[axis])):  # Only the data can tell whether it was broadcast.
                places = Iota.operator(gradient.sizes[axis]).clamp_max(size - 1)
                gradient = gradient.new_zeros(replaced(gradient.sizes, axis, size)).index_add(axis, places, gradient)
        gradient = gradient.reshape(kind.sizes)
    return convert(gradient, kind.dtype)


def unit_gradient(result: Tensor, who: str) -> Tensor:
    message = f"{who} needs a result of one element, not shape {{}}"
    require(eq(product(result.sizes), 1), message, result.sizes, error=GradientError)
    return result.new_ones(result.sizes)


@composite(
    "anyshape::backward(Tensor x, Tensor? gradient=None, bool? retain_graph=None, bool create_graph=False) -> ()"
)
def backward(x: Tensor, gradient: Tensor | None, retain_graph: bool | None, create_graph: bool) -> None:
    refuse_while_tracing("backward()", "use anyshape.grad(), which returns the gradients")
    if not x.requires_grad:
        raise GradientError("this tensor does not require grad: nothing that it was made from does")
    seed = unit_gradient(x, "backward() without a gradient") if gradient is None else convert(gradient, x.dtype)
    require_equal(seed.sizes, x.sizes, "a gradient of shape {} does not fit a tensor of shape {}", seed.sizes, x.sizes)
    root = edge_of(x)
    leaves = {step: step.tensor() for step in steps_behind(root) if isinstance(step, Leaf)}
    keeps_tape = create_graph if retain_graph is None else retain_graph
    with GradMode(create_graph):
        reached = propagate(root, seed, leaves, release=not keeps_tape)
        for step, leaf in leaves.items():
            if step in reached and leaf is not None and leaf.requires_grad:
                leaf._grad = _accumulated(leaf._grad, reached[step], in_place=not create_graph)


def _accumulated(total: Tensor | None, gradient: Tensor, in_place: bool) -> Tensor:
    """Adds a gradient to `grad`, in place if allowed, as in PyTorch: an optimiser may hold a reference to it."""
    if total is None:
        return gradient.clone()
    return total.add_(gradient) if in_place else total + gradient
