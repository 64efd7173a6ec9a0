"""The PyTorch front end: it translates ATen calls into our operators, and nothing more."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals

from anyshape.errors import UnsupportedError
from anyshape.frontends.torch.gradients import refuse_backward
from anyshape.frontends.torch.libraries import optimiser_steps, teach_transformers
from anyshape.frontends.torch.modes import intercepting
from anyshape.frontends.torch.proxy import Proxy, readable_dtype
from anyshape.frontends.torch.stand_in import stand_in_for
from anyshape.graph import Tracer
from anyshape.jit.frontend import Frontend
from anyshape.runtime.exchange import dlpack_capsule
from anyshape.tensor import DType, Tensor

_version = attrgetter("_version")
# `p.data = ...` changes these and leaves the version as it was.
_LAYOUT_READERS: tuple[Callable[[torch.Tensor], Any], ...] = (
    torch.Tensor.data_ptr,
    torch.Tensor.stride,
    attrgetter("shape"),
    attrgetter("dtype"),
)


class TorchFrontend(Frontend):
    tensor_type = torch.Tensor
    value_types = (torch.device, torch.dtype)

    def describe(self, tensor: torch.Tensor) -> Hashable:
        # Whatever `readable_dtype` refuses must differ here from all that it accepts.
        plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
        return type(tensor), plain, tensor.dtype, tensor.ndim, tensor.requires_grad

    def mode(self) -> Hashable:
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        return torch.is_grad_enabled(), autocast, torch.get_default_dtype(), forward_ad._current_level

    def dtype_of(self, tensor: torch.Tensor) -> DType:
        return readable_dtype(tensor)

    def address(self, tensor: torch.Tensor) -> int:
        return tensor.data_ptr()

    def dense(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_contiguous() and not tensor.is_neg():
            return tensor
        return tensor.detach().resolve_neg().contiguous()

    def pinned(self, tensor: torch.Tensor) -> object:
        return tensor.detach()

    def adopt(self, block: int, dtype: DType) -> torch.Tensor:
        return torch._C._from_dlpack(dlpack_capsule(block))

    def stamps(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        try:
            stamps = list(map(_version, tensors))
        except RuntimeError:  # A tensor made under inference mode has no version counter.
            stamps = [tensor.is_inference() or tensor._version for tensor in tensors]
        for read in _LAYOUT_READERS:
            stamps += map(read, tensors)
        if optimiser_steps:
            stamps += map(optimiser_steps.get, map(id, tensors))
        return stamps

    def tracing(self, tracer: Tracer) -> AbstractContextManager[object]:
        if forward_ad._current_level >= 0:
            raise UnsupportedError("forward-mode differentiation of compiled code is not supported")
        teach_transformers()
        return intercepting(tracer)

    def proxy(self, traced: Tensor, example: torch.Tensor) -> Proxy:
        return Proxy(traced, example.requires_grad)

    def traced_tensor(self, value: object) -> Tensor | None:
        return value.traced if isinstance(value, Proxy) else None

    def finisher(
        self, proxies: Sequence[Any], weights: Sequence[Any]
    ) -> Callable[[list[Any], Sequence[Any]], None] | None:
        positions = [
            position for position, proxy in enumerate(proxies) if isinstance(proxy, Proxy) and proxy.needs_grad
        ]
        if not positions:
            return None
        return lambda results, arguments: refuse_backward(results, positions, [*arguments, *weights])

    def stand_in(self, target: object, compile_function: Callable[[Callable[..., Any]], Any]) -> object | None:
        return stand_in_for(target, compile_function) if isinstance(target, torch.nn.Module) else None

    def watched_attributes(self) -> Sequence[str]:
        return ("requires_grad",) if torch.is_grad_enabled() else ()

    def shared_state(self, value: object) -> Sequence[object]:
        if not isinstance(value, torch.nn.Module):
            return ()
        return module_globals._global_forward_hooks, module_globals._global_forward_pre_hooks
