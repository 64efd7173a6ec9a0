"""The PyTorch front end: it translates ATen calls into our operators, and nothing more."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.modules import module as module_globals

from anyshape.frontends.torch.gradients import refuse_backward
from anyshape.frontends.torch.libraries import optimiser_steps, teach_transformers
from anyshape.frontends.torch.modes import intercepting
from anyshape.frontends.torch.proxy import Proxy, readable_dtype
from anyshape.frontends.torch.sizes import SizeNode, to_torch_size
from anyshape.frontends.torch.stand_in import stand_in_for
from anyshape.graph import Tracer
from anyshape.jit.frontend import Frontend
from anyshape.runtime.exchange import dlpack_capsule
from anyshape.shapes import Size
from anyshape.tensor import DType, Tensor


class TorchFrontend(Frontend):
    tensor_type = torch.Tensor

    def describe(self, tensor: torch.Tensor) -> Hashable:
        # Whatever `readable_dtype` refuses must differ here from all that it accepts.
        plain = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
        return type(tensor), plain, tensor.dtype, tensor.ndim, tensor.requires_grad

    def mode(self) -> Hashable:
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        return torch.is_grad_enabled(), autocast, torch.get_default_dtype()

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
        return [
            (t.data_ptr(), t.is_inference() or t._version, t.shape, t.stride(), t.dtype, optimiser_steps.get(id(t)))
            for t in tensors
        ]

    def tracing(self, tracer: Tracer) -> AbstractContextManager[object]:
        teach_transformers()
        return intercepting(tracer)

    def proxy(self, traced: Tensor, example: torch.Tensor) -> Proxy:
        return Proxy(traced, example.requires_grad)

    def traced_tensor(self, value: object) -> Tensor | None:
        return value.traced if isinstance(value, Proxy) else None

    def traced_size(self, value: object) -> Size | None:
        return value.node.size if isinstance(value, torch.SymInt) and isinstance(value.node, SizeNode) else None

    def size_proxy(self, size: Size) -> int | torch.SymInt:
        return to_torch_size(size)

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

    def shared_state(self, value: object) -> Sequence[object]:
        if not isinstance(value, torch.nn.Module):
            return ()
        return module_globals._global_forward_hooks, module_globals._global_forward_pre_hooks
