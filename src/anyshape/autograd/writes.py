"""Autograd for in-place writes. The base tensor gets a new history, and its views are derived from that again."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.autograd.recording import PrimitiveStep
from anyshape.autograd.tape import Step, attach, edge_of
from anyshape.dispatch import Key
from anyshape.errors import GradientError
from anyshape.ops.pointwise import where
from anyshape.ops.views import Reshape, StrictReshape
from anyshape.ops.writes import overwrite
from anyshape.tensor import Tensor
from anyshape.tensor.modes import no_grad


class _WriteStep(Step):
    name = "write"

    def __init__(self, base: Tensor, views: Sequence[Tensor], source: Tensor) -> None:
        self._tracks = base.requires_grad and bool(views), source.requires_grad
        super().__init__([edge_of(x) for x, is_tracked in zip((base, source), self._tracks, strict=True) if is_tracked])
        origins = [view._origin for view in views if view._origin]
        self._chain = [(origin.primitive, origin.options) for origin in origins]

    def backward(self, gradients: Sequence[Tensor | None], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        (gradient,) = gradients
        assert gradient is not None
        seen = [gradient]
        for primitive, options in self._chain:
            # A gradient's strides need not allow the view that the tensor's did.
            seen.append((Reshape if isinstance(primitive, StrictReshape) else primitive).operator(seen[-1], *options))
        tracks_base, tracks_source = self._tracks
        if not tracks_base:
            return [seen[-1]] * tracks_source
        with no_grad():
            written = gradient.new_ones(seen[-1].sizes)
            for (primitive, options), source, view in zip(self._chain[::-1], seen[-2::-1], seen[::-1], strict=False):
                written = primitive.derivative(0, written, view, source, *options).reshape(source.sizes)
        return [where(written == 0, gradient, 0), *[seen[-1]] * tracks_source]


def record_write(target: Tensor, source: Tensor) -> Tensor:
    base = target
    views: list[Tensor] = []
    while base._origin is not None:
        views.insert(0, base)
        if base._origin.source.requires_grad and not base.requires_grad:
            raise GradientError("a view that was made under no_grad cannot be written to with grad enabled")
        base = base._origin.source
    if base.requires_grad and base.is_leaf:
        raise GradientError(
            "a leaf that requires grad, or a view of one, cannot be written in place",
            fix="write under anyshape.no_grad(), or to a clone()",
        )
    step = _WriteStep(base, views, source) if base.dtype.is_floating_point else None
    dependents = _views_sharing_history(base)
    overwrite.redispatch(target._keys | source._keys, Key.AutogradOther, [target, source])
    if step is not None:
        attach(base, step)
        for view in dependents:
            assert view._origin is not None
            attach(view, PrimitiveStep(view._origin.primitive, (view._origin.source, *view._origin.options), view))
    return target


def _views_sharing_history(base: Tensor) -> list[Tensor]:
    """Returns the live views that share the base's history, each after its source."""
    found = {id(base): base}
    for view in list((base._memory.views or {}).values()):
        origin = view._origin
        if origin and id(origin.source) in found and view.requires_grad == origin.source.requires_grad:
            found[id(view)] = view
    return list(found.values())[1:]
