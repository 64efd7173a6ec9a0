"""The mode that receives calls of PyTorch's Python functions while code is traced."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from anyshape.errors import DTypeError, UnsupportedError
from anyshape.frontends.torch import private
from anyshape.frontends.torch.aten import TRANSLATIONS, Translation
from anyshape.frontends.torch.aten.complex import item_of_pairs
from anyshape.frontends.torch.tracing.autocast import Autocasts
from anyshape.frontends.torch.tracing.dispatch_mode import TracingDispatchMode
from anyshape.frontends.torch.tracing.flow import note_grad_fn, set_needs_grad
from anyshape.frontends.torch.tracing.literals import literal_tensor, with_sizes_read
from anyshape.frontends.torch.tracing.plain_numbers import (
    as_operator_call,
    holds_float,
    may_fix_count,
    without_mode_test,
)
from anyshape.frontends.torch.tracing.proxy import ComplexProxy, Proxy
from anyshape.frontends.torch.tracing.speculation import is_in_transformers
from anyshape.frontends.torch.tracing.strides import as_strided, strides_of
from anyshape.frontends.torch.tracing.windowed import symbolic_translation
from anyshape.tensor import Tensor
from anyshape.tensor.core import needs_data


def _index(x: Tensor) -> int:
    if x.dtype.is_floating_point:
        raise DTypeError(f"a {x.dtype} tensor cannot be used as an index")
    return int(x.item())


_NEED_DATA = frozenset({"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage"})
_NEED_AUTOGRAD = frozenset({"backward", "grad", "register_hook", "retain_grad"})
_DIRECT: dict[str, Translation] = {
    # PyTorch's own indexing asks whether each slice is the whole axis, and fixes a size that is used as an index.
    "__getitem__": Tensor.__getitem__,
    "__setitem__": Tensor.__setitem__,
    "item": Tensor.item,
    "__bool__": Tensor.__bool__,
    "__index__": _index,
    "tolist": Tensor.tolist,
    # PyTorch's `contiguous` would believe the nominal strides.
    "contiguous": lambda x, *memory_format, **options: x.contiguous(),
}


class TracingFunctionMode(TorchFunctionMode):
    """Handles the few calls that PyTorch's bindings would answer, wrongly for us, before its dispatcher sees them.

    Any function mode also turns off the fused fast path of `nn.TransformerEncoderLayer`.
    """

    def __init__(self, dispatch: TracingDispatchMode) -> None:
        super().__init__()
        self._dispatch = dispatch
        self._asked_for_strides: list[Proxy] = []

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        self._dispatch.autocasts = Autocasts.current()
        if name == "__getitem__" and isinstance(args[0], ComplexProxy):
            return self._dispatch.run(name, item_of_pairs, args, {}, takes_pairs=True)
        if name in _DIRECT and isinstance(args[0], torch.Tensor):
            return self._dispatch.run(name, _DIRECT[name], args, {}, writes=name == "__setitem__")
        if translation := symbolic_translation(function, args, kwargs):
            result = self._dispatch.run(name, translation, args, kwargs)
            return tuple(result) if isinstance(result, list) else result
        args = with_sizes_read(name, args, lambda x: self._dispatch.run(name, Tensor.item, [x], {}))
        values = (*args, *kwargs.values())
        if (holds_float(values) or may_fix_count(function, values)) and not any(self._dispatch.autocasts):
            if isinstance(function, FunctionType) and (inner := without_mode_test(function)):
                with self:
                    return inner(*args, **kwargs)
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
        if name == "__format__" and args[0].ndim == 0 and is_in_transformers():  # It may be the name of a layer.
            return format(self._dispatch.run(name, Tensor.item, args[:1], {}), args[1])
        if name in ("__repr__", "__format__"):
            return self._dispatch.run(name, repr, args[:1], {})
        if args and isinstance(args[0], Proxy):
            if name == "stride" or (name == "as_strided" and any(args[0] is x for x in self._asked_for_strides)):
                self._asked_for_strides.append(args[0])
                translation = partial(strides_of if name == "stride" else as_strided, args[0].traced._traced.tracer)
                result = self._dispatch.run(name, translation, args, kwargs)
                return tuple(result) if isinstance(result, list) else result
            if name == "storage_offset":
                raise UnsupportedError(f"{name}() is not supported inside compiled code, where tensors have no strides")
            if name == "is_contiguous":
                return True
            if name == "requires_grad_":
                set_needs_grad(args[0], bool((*args[1:], *kwargs.values(), True)[0]))
                return args[0]
        return function(*args, **kwargs)

    def _access(self, accessor: Any, args: Any) -> Any:
        attribute, tensor = getattr(accessor.__self__, "__name__", ""), args[0]
        if accessor.__name__ == "__set__":
            if attribute != "requires_grad" or not isinstance(tensor, Proxy):
                raise UnsupportedError(f"setting a tensor's `{attribute}` is not supported inside compiled code")
            set_needs_grad(tensor, args[1])
            return None
        if attribute == "data":
            return self._dispatch.run(attribute, TRANSLATIONS["detach"], args[:1], {}, keeps_grad=False)
        if attribute == "grad_fn" and isinstance(tensor, Proxy):
            note_grad_fn(tensor)
        if attribute == "grad":
            raise UnsupportedError("reading a tensor's `grad` is not supported inside compiled code")
        return tensor.needs_grad if attribute == "requires_grad" and isinstance(tensor, Proxy) else accessor(*args)
