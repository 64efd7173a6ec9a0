"""What `compile` needs from each tensor library. Front ends register themselves here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from anyshape.call.trampoline import TensorAccess
from anyshape.call.views import ViewFunctions
from anyshape.graph import Tracer
from anyshape.graph.dim_orders import Order, order_in_memory
from anyshape.runtime import TensorAdapter
from anyshape.runtime.guard_table import GuardTable
from anyshape.system.forking import process_lock
from anyshape.tensor import Array, DType, Tensor
from anyshape.tensor.options import CPU

COMPILED_ATTRIBUTE = "_anyshape_compiled"  # A compiled module's class keeps its compiled function under this name.


Kept = Callable[[], Sequence[Any]]  # It returns the tensors that a node keeps, or raises if they are freed or changed.
Backward = Callable[[Kept, Any], list[Any]]  # It takes a result's gradient, or None, and returns those of the sources.
# It takes what `asked_for` gave, and tells whether anyone would see the gradient of a result.
Watcher = Callable[[Collection[Any] | None], bool]


class BackwardPass(NamedTuple):
    """One run of a library's autograd engine."""

    identity: Hashable
    keeps_graph: bool
    is_recorded: bool  # If so, the gradients need a history of their own.


class Reading(NamedTuple):
    """State that only a function can tell: `read(*arguments)`. If the code may set it, `write` puts it back."""

    name: str
    read: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    write: Callable[[Any], object] | None = None
    about: Hashable = None  # It tells apart readings of one name that have no arguments.

    @property
    def identity(self) -> Hashable:
        return self.name, self.about, *map(id, self.arguments)


class Parts(Protocol):
    """The compiled forms of the modules that a split call reaches."""

    def call(self, module: Any, wrap: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a module's call. `wrap(module)` is a function that makes the call in Python."""


class Autograd:
    """A library's own autograd, of which a compiled backward becomes a part."""

    def link(self, result: Any, sources: Sequence[Any], kept: Sequence[Any] | None, backward: Backward) -> Any:
        """Returns the result, or an empty tensor for None, with a node that leads to the sources and holds `kept`."""
        raise NotImplementedError

    def history_of(self, tensor: Any) -> Any:
        """Returns a tensor whose gradient goes to this one, and that does not keep its data alive."""
        raise NotImplementedError

    def in_backward(self, is_recorded: bool) -> AbstractContextManager[object]:
        """Sets the modes in which the library would run a derivative."""
        raise NotImplementedError

    def kept_by(self, result: Any) -> Sequence[Any]:
        raise NotImplementedError

    def current_pass(self) -> BackwardPass:
        raise NotImplementedError

    def after_pass(self, action: Callable[[], object]) -> None:
        raise NotImplementedError

    def asked_for(self) -> Collection[Any] | None:
        """Returns the nodes whose gradients the running pass is to return, or None if that cannot be told."""
        raise NotImplementedError

    def watcher(self, result: Any) -> Watcher:
        raise NotImplementedError

    def is_linked(self, result: Any) -> bool:
        """Says whether a result still has the history that `link` gave it."""
        raise NotImplementedError

    def copy(self, tensor: Any) -> Any:
        raise NotImplementedError

    def versions(self, tensors: Sequence[Any]) -> list[Hashable]:
        """Returns a value for each tensor that differs once the tensor has been written to."""
        raise NotImplementedError

    def intercepts_saving(self) -> bool:
        raise NotImplementedError


class KVCacheViews:
    """Makes a library's tensors into views of KV-cache buffers. In the buffers' arrays, bfloat16 is int16."""

    def layout(self, tensors: Sequence[Any]) -> Hashable:
        """Returns equal values for tensors of one shape and dtype that show the same memory in the same way."""
        raise NotImplementedError

    def as_array(self, tensor: Any) -> Array:
        raise NotImplementedError

    def over(self, array: Array, dtype: DType) -> Sequence[Any]:
        """Returns a tensor for each item of the first axis. They keep this very array alive, as do all their views."""
        raise NotImplementedError

    def relocate(self, tensor: Any, like: Any) -> None:
        """Gives a tensor the other's memory."""
        raise NotImplementedError


class Frontend(TensorAdapter):
    tensor_type: type
    views: ViewFunctions
    autograd: Autograd | None = None
    value_types: tuple[type, ...] = ()  # These are immutable, so equal values may share a trace.
    access: TensorAccess | None = None  # The fast path needs this.
    defers_fast_path = False  # If so, a function gets its fast path at its second call, to keep the first one short.
    kv_cache_views: KVCacheViews | None = None  # Appending in place needs this.
    reads_pairs = False  # If so, it shows a complex tensor to programs as a real one with a last axis of two.

    def __reduce__(self) -> tuple[Any, ...]:
        return frontend_of, (self.tensor_type,)

    def reader_of(self, tensor: Any) -> Frontend:
        """Returns the front end through which programs read this tensor's memory."""
        return self

    def describe(self, tensor: Any) -> Hashable:
        """Returns all that a trace may assume of an argument: everything but its sizes and its values."""
        raise NotImplementedError

    def mode(self) -> Hashable:
        """Returns the library's global settings that a trace depends on."""
        return None

    def guard_mode(self, guards: GuardTable, mode: Any) -> None:
        """Adds guards that fail once `mode` would give something else."""
        if mode is not None:
            guards.equal(mode, self.mode)

    def traits(self, tensor: Any) -> dict[str, object]:
        """Returns what `describe` tells apart, by name, for reports."""
        return {"dtype": str(tensor.dtype).rpartition(".")[2], "rank": tensor.ndim} | (
            {"requires_grad": tensor.requires_grad, "device": self.device_of(tensor)}
            if hasattr(tensor, "requires_grad")
            else {}
        )

    def settings(self) -> dict[str, object]:
        """Returns what `mode` tells apart, by name, for reports."""
        return {}

    def in_mode(self, mode: Any) -> AbstractContextManager[object]:
        """Restores, for a while, the settings that `mode` once returned."""
        return nullcontext()

    def precision_of(self, mode: Any) -> Hashable:
        """Returns the part of a mode that changes results."""
        return None

    def has_grad_enabled(self) -> bool:
        return False

    def draw_seed(self) -> Any:
        """Returns one int64 from the library's generator, as a tensor without axes on the host."""
        raise NotImplementedError

    def peek_seed(self) -> int:
        """Returns what `draw_seed` would give next, and leaves the generator as it is."""
        raise NotImplementedError

    def tracing(self, tracer: Tracer) -> AbstractContextManager[object]:
        return nullcontext()

    def not_tracing(self) -> AbstractContextManager[object]:
        """Undoes `tracing` for a while, for code that is to run on real tensors."""
        return nullcontext()

    def outside_tracing(self) -> AbstractContextManager[object]:
        """Undoes `tracing` wholly, for the user's own code, which also needs the library's autograd."""
        return self.not_tracing()

    def observing(self) -> AbstractContextManager[object]:
        """Reports to the running observations the sizes that uncompiled code finds in data."""
        return nullcontext()

    def repeating(self) -> AbstractContextManager[object]:
        """Makes uncompiled code take the results of the library's operators from the call's journal."""
        return nullcontext()

    def overwrite(self, target: Any, region: Sequence[Any], value: Any, records_grad: bool) -> None:
        """Finishes a write to one of the caller's tensors, which is indexed by each key of the region in turn."""
        raise NotImplementedError

    def stack(self, tensors: Sequence[Any]) -> Any:
        raise NotImplementedError

    def proxy(self, traced: Tensor, example: Any) -> Any:
        """Returns what the user's code gets in place of an argument."""
        return traced

    def traced_tensor(self, value: object) -> Tensor | None:
        """Returns the traced tensor behind one of this front end's proxies."""
        return None

    def device_of_proxy(self, proxy: Any) -> str:
        """Returns the device of the tensor that a proxy stands for."""
        return CPU

    def is_complex(self, proxy: Any) -> bool:
        """If so, the traced tensor holds its parts, and the view `complex` joins them."""
        return False

    def dense_span(self, tensor: Any) -> tuple[int, int] | None:
        """Returns the addresses between which a tensor lies, if it is quickly seen to be row-major and writable."""
        return None

    def dim_order(self, tensor: Any) -> Order:
        extent = self.memory_extent(tensor)
        return order_in_memory(extent.shape, extent.strides)

    def wrap(self, traced: Tensor, needs_grad: bool, device: str) -> Any:
        """Returns a proxy for a tensor that the trace has computed."""
        return traced

    def unwrap(self, value: Any) -> Tensor:
        """Returns the traced tensor of a proxy or a weight."""
        return value

    def needs_grad(self, proxy: Any) -> bool:
        return False

    def finisher(
        self, needing_grad: Sequence[int], weights: Sequence[Any]
    ) -> Callable[[list[Any], Sequence[Any]], None] | None:
        """Returns a function that takes a call's outputs and arguments, and makes a backward through them raise."""
        return None

    def compiled_module(self, target: object, compile_function: Callable[[Callable[..., Any]], Any]) -> object | None:
        """Returns the compiled form of one of the library's own objects, such as a module."""
        return None

    def guarded_attributes(self, has_history: bool) -> Sequence[str]:
        """Returns the attributes of a weight that the trace depends on, given whether its results need gradients."""
        return ()

    def is_stateful(self, value: object) -> bool:
        """Tells whether code is known to keep state in such an argument, which saves a trace to find that out."""
        return False

    def is_model(self, value: object) -> bool:
        """Tells whether a value is one of the library's modules, whose tensors are weights."""
        return False

    def is_weight(self, tensor: Any) -> bool:
        return False

    def is_wrapper(self, tensor: Any) -> bool:
        """Tells whether a tensor only holds others, so that its class and its attributes say what it means."""
        return False

    def unfollowed(self) -> str | None:
        """Names a mode or a transform that is active on this thread, and that only eager code obeys."""
        return None

    def readings_of(self, native: object) -> Sequence[Reading] | None:
        """Returns what a function or an object that is written in C depends on, or None if that is not known."""
        return None

    def attributes_of_proxy(self, proxy: Any) -> Collection[str]:
        """Returns the names of the attributes that the code has given to a proxy."""
        return ()

    def splitting(self, parts: Parts | None) -> AbstractContextManager[object]:
        """Passes this thread's calls of the library's modules to `parts` for a while. None leaves them alone."""
        return nullcontext()


_frontends: list[Frontend] = []
_waiting: dict[str, Callable[[], Frontend]] = {}
_lock = process_lock()


def register_frontend(library: str, load: Callable[[], Frontend]) -> None:
    """The front end is loaded once the user has imported its library."""
    _waiting[library] = load


def frontends() -> list[Frontend]:
    if _waiting and any(map(sys.modules.get, tuple(_waiting))):
        with _lock:
            for library in [library for library in _waiting if sys.modules.get(library)]:
                _frontends.append(_waiting[library]())
                del _waiting[library]
    return _frontends


def reader_of(tensor: object) -> Frontend:
    frontend = frontend_of(type(tensor))
    assert frontend is not None
    return frontend.reader_of(tensor)


def frontend_of(kind: type) -> Frontend | None:
    return next((frontend for frontend in frontends() if issubclass(kind, frontend.tensor_type)), None)
