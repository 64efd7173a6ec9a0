"""The mode that receives calls of PyTorch's Python functions while code is traced."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from anyshape.capture.observer import current_observer
from anyshape.errors import DTypeError, UnsupportedError
from anyshape.frontends.torch import private
from anyshape.frontends.torch.aten import TRANSLATIONS, Translation
from anyshape.frontends.torch.aten.complex import COMPLEX_METHODS
from anyshape.frontends.torch.tensors import is_wrapper, tensors_in
from anyshape.frontends.torch.tracing.autocast import Autocasts
from anyshape.frontends.torch.tracing.dim_orders import contiguous, note_results
from anyshape.frontends.torch.tracing.dispatch_mode import TracingDispatchMode
from anyshape.frontends.torch.tracing.flow import needs_grad, note_untracked_views, set_needs_grad
from anyshape.frontends.torch.tracing.inner_gradients import autograd_grad, guard_inference_mode
from anyshape.frontends.torch.tracing.literals import literal_tensor, with_sizes_read
from anyshape.frontends.torch.tracing.packed import packed_linear, takes_packed_weights
from anyshape.frontends.torch.tracing.plain_numbers import (
    as_operator_call,
    holds_float,
    may_fix_count,
    without_mode_test,
)
from anyshape.frontends.torch.tracing.proxy import ComplexProxy, Proxy
from anyshape.frontends.torch.tracing.questions import method_of_argument, note_answer
from anyshape.frontends.torch.tracing.strides import as_strided, is_contiguous, strides_of
from anyshape.frontends.torch.tracing.windowed import symbolic_translation
from anyshape.graph.tracer import running_tracer
from anyshape.introspect.observation import RunEagerly, current_observation, require_logged_text
from anyshape.shapes import Symbolic
from anyshape.support.pytree import instances_in
from anyshape.system.cpython import with_events, without_events
from anyshape.tensor import Tensor
from anyshape.tensor.core import needs_data


def _index(x: Tensor) -> int:
    if x.dtype.is_floating_point:
        raise DTypeError(f"a {x.dtype} tensor cannot be used as an index")
    return int(x.item())


_NEED_DATA = frozenset({"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage", "__reduce_ex__"})
_NEED_AUTOGRAD = frozenset({"backward", "register_hook", "retain_grad", "register_post_accumulate_grad_hook"})
_CHANGE_TENSOR = frozenset({"requires_grad_", "share_memory_", "detach_", "apply_", "map_", "map2_", "__deepcopy__"})
_ABOUT_MEMORY = frozenset({"is_contiguous", "storage_offset", "is_pinned", "is_shared", "is_inference", "_is_view"})
_DIRECT: dict[str, Translation] = {
    # PyTorch's own indexing asks whether each slice is the whole axis, and fixes a size that is used as an index.
    "__getitem__": Tensor.__getitem__,
    "__setitem__": Tensor.__setitem__,
    "item": Tensor.item,
    "__bool__": Tensor.__bool__,
    "__index__": _index,
    "tolist": Tensor.tolist,
    # PyTorch's `contiguous` would believe the nominal strides.
    "contiguous": contiguous,
}


class TracingFunctionMode(TorchFunctionMode):
    """Handles the few calls that PyTorch's bindings would answer, wrongly for us, before its dispatcher sees them.

    Any function mode also turns off the fused fast path of `nn.TransformerEncoderLayer`.
    """

    def __init__(self, dispatch: TracingDispatchMode) -> None:
        super().__init__()
        self._dispatch, dispatch.function_mode = dispatch, weakref.ref(self)
        self._asked_for_strides: list[Proxy] = []
        self._started_in_inference_mode = torch.is_inference_mode_enabled()
        self._started_with_grad = torch.is_grad_enabled()

    @without_events
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        self._dispatch.autocasts = Autocasts.current()
        if any(map(is_wrapper, types)) and private.are_subclasses_enabled():
            self._dispatch.wrappers.require_followed(tensors_in((*args, *kwargs.values())))
            return NotImplemented  # PyTorch now calls the subclass's own `__torch_function__`, with this mode on.
        if takes_packed_weights(function, args):
            return packed_linear(self._dispatch, function, *args, **kwargs)
        if name == "grad":
            if not self._started_in_inference_mode:  # Otherwise the code leaves that mode itself.
                guard_inference_mode()
            with self:
                return autograd_grad(*args, **kwargs)
        if kwargs.get("requires_grad") is True and name != "requires_grad_" and not isinstance(function, FunctionType):
            others = {option: value for option, value in kwargs.items() if option != "requires_grad"}
            made = self.__torch_function__(function, types, args, others)
            return self.__torch_function__(torch.Tensor.requires_grad_, types, (made,))
        # Inside PyTorch's own functions, `contiguous` goes unseen, so the strides there are not known.
        self._dispatch.checks_views = name in ("view", "view_as")
        observer = current_observer() if name in ("contiguous", "view") else None
        if observer and name == "view" and observer.is_in_try(sys._getframe(1)):
            raise RunEagerly("whether view() raises depends on strides, and the code would catch that")
        if (
            observer
            and name == "contiguous"
            and (observer.compares_identities(sys._getframe(1)) or self._copy_would_lose_grad(args[0]))
        ):  # Eager may return the very same tensor.
            with self:
                if args[0].is_contiguous(*args[1:], **kwargs):
                    return args[0]
        if name in _DIRECT and isinstance(args[0], torch.Tensor):
            takes_pairs = name in COMPLEX_METHODS and args[0].dtype.is_complex
            method = (COMPLEX_METHODS if takes_pairs else _DIRECT)[name]
            result = self._dispatch.run(name, method, args, kwargs, True, name == "__setitem__", takes_pairs)
            if name == "__getitem__":
                note_untracked_views(running_tracer(), args[0], result)
            return result
        if translation := symbolic_translation(function, args, kwargs):
            result = self._dispatch.run(name, translation, args, kwargs)
            note_results(running_tracer(), function, args, result)
            return tuple(result) if isinstance(result, list) else result
        args = with_sizes_read(name, args, lambda x: self._dispatch.run(name, Tensor.item, [x], {}))
        values = (*args, *kwargs.values())
        if (holds_float(values) or may_fix_count(function, values)) and not any(self._dispatch.autocasts):
            if isinstance(function, FunctionType) and (inner := without_mode_test(function)):
                with self:
                    return _call(inner, args, kwargs)
            if call := as_operator_call(function, args, kwargs):
                result = self._dispatch.__torch_dispatch__(call[0], (), *call[1:])
                return tuple(result) if len(private.schema_of(call[0]).returns) > 1 else result
        if (literal := literal_tensor(name, args, kwargs)) is not None:
            return literal
        if name in _NEED_DATA:
            raise needs_data(f"{name}()")
        if name in _NEED_AUTOGRAD:
            raise UnsupportedError(f"{name}() is not supported inside compiled code")
        if name in ("__get__", "__set__"):
            return self._access(function, args)
        if name in ("__repr__", "__format__"):
            if name == "__format__" and args[0].ndim == 0 and not current_observation().is_logged(sys._getframe(1)):
                return format(self._dispatch.run(name, Tensor.item, args[:1], {}), args[1])
            require_logged_text()
            return "tensor(...)" if isinstance(args[0], ComplexProxy) else self._dispatch.run(name, repr, args[:1], {})
        if args and isinstance(args[0], Proxy):
            return self._call_on_proxy(name, function, args, kwargs)
        if not (args and isinstance(args[0], torch.Tensor)):
            return _call(function, args, kwargs)
        if name in _CHANGE_TENSOR and not (name == "requires_grad_" and _keeps_requires_grad(*args, **kwargs)):
            raise RunEagerly(f"the code calls {name}() on a tensor from outside it")
        result = _call(function, args, kwargs)
        if not isinstance(result, torch.Tensor) and not instances_in(values, Proxy, Symbolic):
            self._note_answer(name, args[0], partial(function, *args, **kwargs), result)
        return result

    def _note_answer(self, name: str, tensor: torch.Tensor, ask: Callable[[], Any], answer: object) -> None:
        self._dispatch.wrappers.require_followed([tensor])
        if not self._dispatch.wrappers.is_new(tensor):
            note_answer(name, tensor, ask, answer)

    def _copy_would_lose_grad(self, tensor: torch.Tensor) -> bool:
        is_paused = self._started_with_grad and not (torch.is_grad_enabled() or running_tracer().flow.custom_depth)
        return is_paused and needs_grad(tensor)

    def _call_on_proxy(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        proxy, tracer = args[0], args[0].traced._traced.tracer
        if name == "stride" or (name == "as_strided" and any(proxy is x for x in self._asked_for_strides)):
            self._asked_for_strides.append(proxy)
            result = self._dispatch.run(
                name, partial(strides_of if name == "stride" else as_strided, tracer), args, kwargs
            )
            return tuple(result) if isinstance(result, list) else result
        is_about_memory = name in _ABOUT_MEMORY or (name == "is_conj" and isinstance(proxy, ComplexProxy))
        if is_about_memory and proxy._example is not None:
            return method_of_argument(proxy._example, name, args[1:], kwargs)
        if name == "is_contiguous":
            return self._dispatch.run(name, partial(is_contiguous, tracer), args, kwargs)
        if name == "requires_grad_":
            set_needs_grad(proxy, bool((*args[1:], *kwargs.values(), True)[0]))
            return proxy
        if is_about_memory or name in ("dim_order", "share_memory_"):
            raise UnsupportedError(f"{name}() is not supported inside compiled code, where tensors have no memory")
        return _call(function, args, kwargs)

    def _access(self, accessor: Any, args: Any) -> Any:
        attribute, tensor = getattr(accessor.__self__, "__name__", ""), args[0]
        if accessor.__name__ == "__set__":
            if attribute == "requires_grad" and isinstance(tensor, Proxy):
                set_needs_grad(tensor, args[1])
            elif attribute != "requires_grad" or not _keeps_requires_grad(*args):
                raise UnsupportedError(f"setting a tensor's `{attribute}` is not supported inside compiled code")
            return None
        if attribute == "data":
            return self._dispatch.run(attribute, TRANSLATIONS["detach"], args[:1], {}, keeps_grad=False)
        if attribute in ("grad", "_grad", "_version", "_base"):
            raise UnsupportedError(f"reading a tensor's `{attribute}` is not supported inside compiled code")
        if not isinstance(tensor, Proxy):
            self._note_answer(attribute, tensor, partial(accessor, tensor), answer := accessor(*args))
            return answer
        if attribute == "requires_grad":
            return tensor.needs_grad or ((base := tensor.viewed) is not None and self._access(accessor, [base]))
        if attribute in ("grad_fn", "is_leaf", "retains_grad") and tensor.needs_grad:
            raise UnsupportedError(
                f"reading `{attribute}` of a tensor that requires grad is not supported inside compiled code",
                fix="put any backward hook on a parameter, or on a result of the compiled code",
            )
        return accessor(*args)


def _call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The observer must see PyTorch's Python functions run, since they and those that they call can be patched."""
    if type(function) is FunctionType:
        return with_events(lambda: function(*args, **kwargs))
    return function(*args, **kwargs)


def _keeps_requires_grad(tensor: torch.Tensor, requires_grad: bool = True) -> bool:
    note_answer("requires_grad", tensor, partial(getattr, tensor, "requires_grad"), tensor.requires_grad)
    return tensor.requires_grad == requires_grad
