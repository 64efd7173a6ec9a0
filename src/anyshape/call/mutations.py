"""Makes the copies and the rebindings of a call signature, once its program has succeeded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from anyshape.call.signature import CallSignature, Mutation
from anyshape.call.tree import Leaf, Values, builder, holder_of
from anyshape.ops.views import strided_key
from anyshape.shapes import evaluate

EVERYTHING = slice(None)  # As the key of a stateful node, it stands for all of its contents.


class State(Protocol):
    """Python state that the code writes, such as an attribute of a module."""

    def write(self, contents: Sequence[Any]) -> None: ...


def replace_contents(holder: Any, contents: Any) -> None:
    holder.clear()
    (holder.extend if type(holder) is list else holder.update)(contents)


def region_keys(mutation: Mutation, values: Values) -> list[Any]:
    """Returns the keys that select the written region, one after the other."""
    sizes = values.sizes() if mutation.region else {}
    return [strided_key(axis, *(evaluate(size, sizes) for size in rest)) for axis, *rest in mutation.region]


def committer(
    signature: CallSignature, mutation: Mutation, weights: Sequence[Any], state: Sequence[State]
) -> Callable[[Values], None]:
    """Returns a function that makes one copy or rebinding."""
    (kind, which, key), source, build = mutation.target, mutation.source, builder(mutation.source)
    if kind == "state":
        return lambda values: state[which].write(build(values))
    if kind == "object" and key is EVERYTHING:
        return lambda values: replace_contents(holder_of(values.objects[which]), build(values))
    if kind == "object":
        return lambda values: holder_of(values.objects[which]).__setitem__(key, build(values))
    assert isinstance(source, Leaf)
    overwrite, records_grad = signature.outputs[source.which].frontend.overwrite, source.which in signature.needing_grad
    targets = weights if kind == "weight" else None
    return lambda values: overwrite(
        (targets or values.inputs)[which], region_keys(mutation, values), build(values), records_grad
    )
