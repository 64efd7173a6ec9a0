"""What `compile` needs from each tensor library. Front ends register themselves here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from anyshape.call.kv_cache import KVCacheViews
from anyshape.call.trampoline import TensorAccess
from anyshape.graph import Tracer
from anyshape.runtime import TensorAdapter
from anyshape.runtime.guard_table import GuardTable
from anyshape.system.forking import process_lock
from anyshape.tensor import Tensor
from anyshape.tensor.options import CPU

COMPILED_ATTRIBUTE = "_anyshape_compiled"  # Of a stand-in's class: the compiled function behind it.


# From the kept tensors, the results' gradients and whether it may be run again, to the sources' gradients.
Backward = Callable[[Sequence[Any], Sequence[Any], bool], list[Any]]


class Autograd:
    """A library's own, which a compiled backward becomes part of."""

    def link(self, results: list[Any], sources: Sequence[Any], kept: Sequence[Any], backward: Backward) -> Any:
        """The results with a history that leads to the sources. It holds what is `kept`, and sees writes to that."""
        raise NotImplementedError

    def copy(self, tensor: Any) -> Any:
        raise NotImplementedError

    def versions(self, tensors: Sequence[Any]) -> list[Hashable]:
        """For each, something that differs once it has been written to."""
        raise NotImplementedError

    def intercepts_saving(self) -> bool:
        raise NotImplementedError


class Frontend(TensorAdapter):
    tensor_type: type
    autograd: Autograd | None = None
    value_types: tuple[type, ...] = ()  # Immutable, so that equal ones may share a trace.
    access: TensorAccess | None = None  # With it, native code takes its tensors as arguments.
    tenants: KVCacheViews | None = None  # With it, its tensors can grow in place.

    def __reduce__(self) -> tuple[Any, ...]:
        return frontend_of, (self.tensor_type,)

    def describe(self, tensor: Any) -> Hashable:
        """All that a trace may take for granted about an argument: everything but its sizes and its values."""
        raise NotImplementedError

    def mode(self) -> Hashable:
        """The library's global settings that a trace depends on."""
        return None

    def guard_mode(self, guards: GuardTable, mode: Any) -> None:
        """Adds probes that fail once `mode` would give something else."""
        if mode is not None:
            guards.equal(mode, self.mode)

    def traits(self, tensor: Any) -> dict[str, object]:
        """What `describe` tells apart, by name, for people."""
        return {"dtype": str(tensor.dtype).rpartition(".")[2], "rank": tensor.ndim} | (
            {"requires_grad": tensor.requires_grad, "device": self.device_of(tensor)}
            if hasattr(tensor, "requires_grad")
            else {}
        )

    def settings(self) -> dict[str, object]:
        """What `mode` tells apart, by name, for people."""
        return {}

    def in_mode(self, mode: Any) -> AbstractContextManager[object]:
        """Puts back, for a while, what `mode` once gave."""
        return nullcontext()

    def precision_of(self, mode: Any) -> Hashable:
        """The part of a mode that changes results."""
        return None

    def has_grad_enabled(self) -> bool:
        return False

    def draw_seed(self) -> Any:
        """One int64 from the library's generator, as a tensor without axes on the host."""
        raise NotImplementedError

    def tracing(self, tracer: Tracer) -> AbstractContextManager[object]:
        return nullcontext()

    def not_tracing(self) -> AbstractContextManager[object]:
        """Undoes `tracing` for a while, for code that is to run on real tensors."""
        return nullcontext()

    def observing(self) -> AbstractContextManager[object]:
        """Reports to the running observations the sizes that uncompiled code finds in data."""
        return nullcontext()

    def overwrite(self, target: Any, region: Sequence[Any], value: Any, records_grad: bool) -> None:
        """Finishes a write to one of the caller's tensors, which is indexed by each key of the region in turn."""
        raise NotImplementedError

    def stack(self, tensors: Sequence[Any]) -> Any:
        raise NotImplementedError

    def proxy(self, traced: Tensor, example: Any) -> Any:
        """What the user's code gets in place of an argument."""
        return traced

    def traced_tensor(self, value: object) -> Tensor | None:
        """The tensor behind one of this front end's proxies."""
        return None

    def device_of_proxy(self, proxy: Any) -> str:
        """Where the tensor that it stands for is to live."""
        return CPU

    def presenter(self, proxy: Any) -> Callable[[Any], Any] | None:
        """What turns a program's output into the tensor that the proxy stood for, where the two differ."""
        return None

    def wrap(self, traced: Tensor, needs_grad: bool, device: str) -> Any:
        """A proxy for a tensor that the trace has computed."""
        return traced

    def unwrap(self, value: Any) -> Tensor:
        """Of a proxy or of a weight."""
        return value

    def needs_grad(self, proxy: Any) -> bool:
        return False

    def finisher(
        self, needing_grad: Sequence[int], weights: Sequence[Any]
    ) -> Callable[[list[Any], Sequence[Any]], None] | None:
        """For a call that has no backward, what makes its results say so. It gets those, and the arguments."""
        return None

    def compiled_module(self, target: object, compile_function: Callable[[Callable[..., Any]], Any]) -> object | None:
        """The compiled form of one of the library's own objects, such as a module."""
        return None

    def guarded_attributes(self, has_history: bool) -> Sequence[str]:
        """Those of a weight that the running trace depends on, given whether any of its results needs a gradient."""
        return ()

    def is_record(self, value: object) -> bool:
        """Whether code is known to keep state in such an argument. That saves the trace which would find it out."""
        return False

    def shared_state(self, value: object) -> Sequence[object]:
        """Library globals that the behaviour of `value` depends on."""
        return ()


_frontends: list[Frontend] = []
_waiting: dict[str, Callable[[], Frontend]] = {}
_lock = process_lock()


def register_frontend(library: str, load: Callable[[], Frontend]) -> None:
    """It is loaded once the user has imported the library."""
    _waiting[library] = load


def frontends() -> list[Frontend]:
    if _waiting and any(library in sys.modules for library in tuple(_waiting)):
        with _lock:
            for library in [library for library in _waiting if library in sys.modules]:
                _frontends.append(_waiting[library]())
                del _waiting[library]
    return _frontends


def frontend_of(kind: type) -> Frontend | None:
    return next((frontend for frontend in frontends() if issubclass(kind, frontend.tensor_type)), None)
