"""Answers what traced code asks about a tensor as the real one would, under a guard, or else ends the trace."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import torch

from anyshape.call.library import Reading
from anyshape.capture.observer import current_observer
from anyshape.capture.state.guards import ArgumentGuard
from anyshape.capture.state.sources import ABSENT
from anyshape.introspect.observation import RunEagerly
from anyshape.system.cpython import without_events

_TYPE_OF = attrgetter("shape", "dtype", "device")
# These follow from a tensor's shape, dtype and device.
_ABOUT_TYPE = frozenset({
    "shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype", "device", "is_cpu",
    "is_cuda", "is_meta", "is_mps", "is_xpu", "is_xla", "is_floating_point", "is_complex", "is_signed", "element_size",
    "itemsize", "nbytes", "layout", "is_sparse", "is_nested", "is_quantized", "type", "get_device", "__hash__",
    "is_mkldnn", "is_sparse_csr",
})  # fmt: skip
_ANSWERS = bool, int, float, str, tuple, type(None)


@without_events
def note_answer(name: str, tensor: torch.Tensor, ask: Callable[[], Any], answer: object) -> None:
    """Guards what the code has learned about a real tensor, which may be no weight of the graph."""
    if (observer := current_observer()) is None or not isinstance(answer, (*_ANSWERS, torch.dtype, torch.device)):
        return
    subject = f"`{observer.state.paths.get(id(tensor)) or 'a tensor'}`"
    if name in _ABOUT_TYPE:
        if id(tensor) not in observer.tensors_asked:
            observer.tensors_asked[id(tensor)] = Reading(
                f"the shape, dtype or device of {subject}", _TYPE_OF, (tensor,)
            )
    elif not (isinstance(answer, tuple) and any(isinstance(item, torch.Tensor) for item in answer)):
        observer.state.add_readings([Reading(f"`{name}` of {subject}", ask, about=(id(tensor), repr(answer)))])


def ask_argument(example: torch.Tensor, question: str, read: Callable[[Any], Any]) -> Any:
    """Returns what the caller's own tensor answers. A call in which it answers otherwise is traced again."""
    observer = current_observer()
    if observer is None:
        raise RunEagerly(f"the code asks for {question} of an argument")
    answer = observer.unobserved(partial(read, example))
    if not (answer is ABSENT or type(answer) in (bool, int, float, str, type(None))):
        raise RunEagerly(f"the code reads {question} of a tensor that it was passed")
    position = observer.position_of(example)
    if all(guard[:2] != (position, question) for guard in observer.argument_guards):
        observer.argument_guards.append(ArgumentGuard(position, question, read, answer))
    return answer


def attribute_of_argument(example: torch.Tensor, name: str) -> Any:
    return ask_argument(example, f"`{name}`", partial(_attribute, name))


def _attribute(name: str, tensor: torch.Tensor) -> object:
    return getattr(tensor, name, ABSENT)


def method_of_argument(example: torch.Tensor, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    return ask_argument(example, f"`{name}{(*args, *kwargs.values())}`", methodcaller(name, *args, **kwargs))
