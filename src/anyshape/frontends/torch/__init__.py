"""The PyTorch front end: it translates ATen calls into our operators, and nothing more."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from operator import attrgetter, getitem
from typing import Any

import torch

from anyshape.call.library import Frontend, Parts, Reading
from anyshape.call.trampoline import TensorAccess
from anyshape.errors import OutOfMemoryError, UnsupportedError
from anyshape.frontends.torch import private, storages
from anyshape.frontends.torch.allowlist import readings_of
from anyshape.frontends.torch.autograd.gradients import TorchAutograd, refuse_backward
from anyshape.frontends.torch.interop.compiled_module import compile_module
from anyshape.frontends.torch.interop.devices import TorchAllocator
from anyshape.frontends.torch.interop.kv_cache import TorchKVCacheViews
from anyshape.frontends.torch.interop.splitting import splitting
from anyshape.frontends.torch.modes import intercepting, not_intercepting
from anyshape.frontends.torch.patches.seeding import leave_seeded_draws_to_pytorch
from anyshape.frontends.torch.patches.table import repeating_patches
from anyshape.frontends.torch.resizable import find_storage_fields
from anyshape.frontends.torch.tensors import VIEWS, as_pairs, is_wrapper, tensor_of
from anyshape.frontends.torch.tracing.autocast import Autocasts
from anyshape.frontends.torch.tracing.flow import refuse_if_history_is_lost
from anyshape.frontends.torch.tracing.profiling import Observer
from anyshape.frontends.torch.tracing.proxy import ComplexProxy, Proxy, Translator, dtype_of_parts, readable_dtype
from anyshape.frontends.torch.weight_guards import guard_weights
from anyshape.gpu import DeviceArray, lend_allocator
from anyshape.graph import Tracer
from anyshape.graph.dim_orders import Order, order_in_memory
from anyshape.graph.tracer import running_tracer
from anyshape.runtime.adapter import MemoryExtent, dlpack_capsule
from anyshape.runtime.c_api import TensorFunctions
from anyshape.runtime.guard_table import GuardTable
from anyshape.tensor import Array, DType, Tensor

_COMPARED_WHOLE = 64 << 10  # In bytes.


def _default_device() -> torch.device | None:
    """Reads the mode stack, since `with torch.device(...)` leaves no other mark."""
    for position in reversed(range(private.count_function_modes())):
        if isinstance(mode := private.function_mode_at(position), private.DeviceContext):
            return mode.device
    return None


class TorchFrontend(Frontend):
    tensor_type = torch.Tensor
    views = VIEWS
    autograd = TorchAutograd()
    value_types = (torch.device, torch.dtype)
    kv_cache_views = TorchKVCacheViews()

    def __init__(self) -> None:
        lend_allocator(TorchAllocator())
        self._storage_fields = fields = find_storage_fields()
        if functions := TensorFunctions.of(torch.Tensor):
            self.access = TensorAccess(
                functions, self.dense, attrgetter("requires_grad"), torch.Tensor.is_neg, storage_fields=fields
            )
        self._complex = _ComplexReader(self)

    def reader_of(self, tensor: torch.Tensor) -> Frontend:
        return self._complex if tensor.dtype.is_complex else self

    def shape_of(self, tensor: torch.Tensor) -> tuple[int, ...]:
        return () if tensor.is_nested else tuple(tensor.shape)  # A nested one has none, and no program reads it.

    def can_read(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu and tensor.dtype.is_complex == self.reads_pairs

    def describe(self, tensor: torch.Tensor) -> Hashable:
        # Whatever `readable_dtype` refuses must differ here from all that it accepts.
        plain = tensor.layout is torch.strided and not tensor.is_nested
        return type(tensor), plain, tensor.is_cpu or tensor.device, tensor.dtype, tensor.ndim, tensor.requires_grad

    def device_of(self, tensor: torch.Tensor) -> str:
        return str(tensor.device)

    def device_of_proxy(self, proxy: Any) -> str:
        return str(proxy.device)

    def from_device(self, array: DeviceArray) -> torch.Tensor:
        return array.owner

    def mode(self) -> tuple[Any, ...]:
        # A factory takes its device from the last two.
        return (
            torch.is_grad_enabled(), Autocasts.current(), torch.get_default_dtype(), private.forward_ad_level(),
            _default_device() if private.count_function_modes() else None,
            private.is_cuda_in_use() and private.current_gpu(),
        )  # fmt: skip

    def guard_mode(self, guards: GuardTable, mode: Any) -> None:
        has_grad, autocast, dtype, level, _, _ = mode
        # A transform needs no guard, since the tensors that it concerns have no memory for the fast path to read.
        guards.same(0, private.count_dispatch_modes)
        guards.same(False, private.is_jit_tracing)
        if any(autocast) or private.count_function_modes() or private.is_cuda_in_use():
            guards.same(None, self.unfollowed)
            return super().guard_mode(guards, mode)
        # The usual case runs no Python.
        guards.same(has_grad, torch.is_grad_enabled)
        guards.same(False, private.is_any_autocast_enabled)
        guards.same(dtype, torch.get_default_dtype)
        guards.same(level, *private.FORWARD_AD_LEVEL)
        guards.same(0, private.count_function_modes)
        guards.same(False, *private.IS_CUDA_IN_USE)

    def unfollowed(self) -> str | None:
        if private.count_dispatch_modes():
            return "a TorchDispatchMode"
        for position in range(private.count_function_modes()):
            if not isinstance(mode := private.function_mode_at(position), private.DeviceContext):
                return f"the TorchFunctionMode {type(mode).__name__}"
        if private.is_under_transform():
            return "a transform such as vmap or grad"
        if private.forward_ad_level() >= 0:
            return "forward-mode differentiation"
        return "torch.jit.trace" if private.is_jit_tracing() else None

    def settings(self) -> dict[str, object]:
        needs_grad, autocast, dtype, level, device, gpu = self.mode()
        return {
            "PyTorch's gradient mode": "on" if needs_grad else "off",
            "autocast": autocast.cpu or "off",
            "autocast on GPUs": autocast.cuda or "off",
            "PyTorch's default device": device or "cpu",
            "the current GPU": int(gpu),
            "PyTorch's default dtype": dtype,
            "the level of forward-mode differentiation": level,
        }

    @contextmanager
    def in_mode(self, mode: Any) -> Iterator[None]:
        has_grad, autocast = mode[:2]
        with torch.set_grad_enabled(has_grad), autocast.restored():
            yield

    def precision_of(self, mode: Any) -> Hashable:
        return mode[1:3]

    def has_grad_enabled(self) -> bool:
        return torch.is_grad_enabled()

    def draw_seed(self) -> torch.Tensor:
        leave_seeded_draws_to_pytorch()
        return torch.empty((), dtype=torch.int64, device="cpu").random_()

    def peek_seed(self) -> int:
        generator = torch.default_generator.clone_state()
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))

    def from_array(self, array: Array) -> torch.Tensor:
        return tensor_of(array)

    def dtype_of(self, tensor: torch.Tensor) -> DType:
        return readable_dtype(tensor)

    def address(self, tensor: torch.Tensor) -> int:
        try:
            return storages.address_of(tensor)
        except RuntimeError:
            cause = "compiled code cannot take a tensor that has no memory, such as those of torch.vmap and torch.func"
            raise UnsupportedError(cause, fix="give it the whole batch, and differentiate with backward()") from None

    def addresses(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        return list(map(private.const_data_ptr or storages.address_of, tensors))

    def is_dense(self, tensor: torch.Tensor) -> bool:
        return tensor.is_contiguous() and not tensor.is_neg()

    def dense(self, tensor: torch.Tensor) -> torch.Tensor:
        storages.require_storage(tensor, is_contiguous := tensor.is_contiguous())
        if is_contiguous and not tensor.is_neg():
            return tensor
        try:
            return tensor.detach().resolve_neg().contiguous()
        except RuntimeError as error:  # On a CPU, PyTorch has no class for it.
            if not any(words in str(error) for words in ("allocate", "overflow")):
                raise
            cause = f"a copy of a tensor of shape {list(tensor.shape)} needs more memory than can be allocated"
            raise OutOfMemoryError(cause, fix="pass smaller inputs, or split the batch") from None

    def negates(self, tensor: torch.Tensor) -> Hashable:
        return tensor.is_neg(), tensor.is_conj()

    def pinned(self, tensor: torch.Tensor) -> object:
        return tensor.untyped_storage()  # An alias would count as one more who may write.

    def wrap_output(self, block: int, dtype: DType) -> torch.Tensor:
        tensor = private.from_dlpack_capsule(dlpack_capsule(block))
        if self._storage_fields:
            self._storage_fields.make_resizable(tensor)
        return tensor

    def add_guards(self, guards: GuardTable, tensors: Sequence[torch.Tensor], are_copied: bool) -> None:
        guard_weights(guards, tensors, are_copied)

    def memory_extent(self, tensor: torch.Tensor) -> MemoryExtent:
        dtype = readable_dtype(tensor)
        storages.require_storage(tensor)
        is_read_only = tensor.is_neg() or (tensor.is_inference() and not torch.is_inference_mode_enabled())
        strides = [step * dtype.itemsize for step in tensor.stride()]
        return MemoryExtent(storages.address_of(tensor), tensor.shape, strides, dtype, is_read_only)

    def fingerprint(self, tensor: torch.Tensor) -> Hashable:
        """A write through `.data` leaves the version as it is, so a small tensor is compared whole."""
        if tensor.is_cpu and tensor.nbytes <= _COMPARED_WHOLE and tensor.is_contiguous():
            storages.require_storage(tensor)
            return ctypes.string_at(storages.address_of(tensor), tensor.nbytes)
        return super().fingerprint(tensor) if tensor.is_inference() else private.version_of(tensor)

    def dense_span(self, tensor: torch.Tensor) -> tuple[int, int] | None:
        if not tensor.is_contiguous() or tensor.is_neg() or tensor.is_inference():
            return None
        return (start := self.address(tensor)), start + tensor.nbytes

    def dim_order(self, tensor: torch.Tensor) -> Order:
        with private.without_function_modes():
            return order_in_memory(tensor.shape, tensor.stride())

    def overwrite(self, target: torch.Tensor, region: Sequence[Any], value: torch.Tensor, records_grad: bool) -> None:
        with nullcontext() if records_grad == torch.is_grad_enabled() else torch.set_grad_enabled(records_grad):
            reduce(getitem, region, target).copy_(value)

    def stack(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.stack(list(tensors))

    def observing(self) -> AbstractContextManager[object]:
        return Observer()

    def repeating(self) -> AbstractContextManager[object]:
        return repeating_patches

    @contextmanager
    def not_tracing(self) -> Iterator[None]:
        with private.without_function_modes(), private.without_dispatch_modes():
            yield

    def tracing(self, tracer: Tracer) -> AbstractContextManager[object]:
        return intercepting(tracer)

    def outside_tracing(self) -> AbstractContextManager[object]:
        return not_intercepting()

    def splitting(self, parts: Parts | None) -> AbstractContextManager[object]:
        return splitting(parts)

    def readings_of(self, native: object) -> Sequence[Reading] | None:
        return readings_of(native)

    def attributes_of_proxy(self, proxy: Any) -> Collection[str]:
        return proxy.attributes_given if isinstance(proxy, Proxy) else ()

    def proxy(self, traced: Tensor, example: torch.Tensor) -> Proxy:
        proxy = (ComplexProxy if example.dtype.is_complex else Proxy)(traced, example.requires_grad, example.device)
        proxy._example = example
        with self.not_tracing():
            if example.is_contiguous():
                traced._traced.tracer.layouts.note_row_major(traced._traced.alias)
        return proxy

    def traced_tensor(self, value: object) -> Tensor | None:
        return value.traced if isinstance(value, Proxy) else None

    def is_complex(self, proxy: Any) -> bool:
        return isinstance(proxy, ComplexProxy)

    def wrap(self, traced: Tensor, needs_grad: bool, device: str) -> Proxy:
        return Proxy(traced, needs_grad, torch.device(device))

    def unwrap(self, value: torch.Tensor) -> Tensor:
        return Translator(running_tracer()).to_ours(value)

    def needs_grad(self, proxy: Any) -> bool:
        refuse_if_history_is_lost(proxy)
        return proxy.needs_grad if isinstance(proxy, Proxy) else False

    def finisher(
        self, needing_grad: Sequence[int], weights: Sequence[Any]
    ) -> Callable[[list[Any], Sequence[Any]], None] | None:
        if not needing_grad:
            return None
        why = "backward through the result of a saved program is not supported", "compile the original model to train"
        return lambda results, arguments: refuse_backward(results, needing_grad, [*arguments, *weights], why)

    def compiled_module(self, target: object, compile_function: Callable[[Callable[..., Any]], Any]) -> object | None:
        return compile_module(target, compile_function) if isinstance(target, torch.nn.Module) else None

    def guarded_attributes(self, has_history: bool) -> Sequence[str]:
        return ("requires_grad",) if has_history or torch.is_grad_enabled() else ()

    def is_stateful(self, value: object) -> bool:
        return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))

    def is_model(self, value: object) -> bool:
        return issubclass(type(value), torch.nn.Module)

    def is_weight(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.nn.Parameter) or self.is_wrapper(tensor)

    def is_wrapper(self, tensor: Any) -> bool:
        return is_wrapper(type(tensor))


class _ComplexReader(TorchFrontend):
    """Shows complex arguments and weights to programs as pairs of real numbers. No program writes to them."""

    reads_pairs = True
    kv_cache_views = None  # type: ignore[assignment]

    def __init__(self, real: TorchFrontend) -> None:
        self._real, self._storage_fields = real, real._storage_fields

    def reader_of(self, tensor: torch.Tensor) -> Frontend:
        return self._real.reader_of(tensor)

    def dtype_of(self, tensor: torch.Tensor) -> DType:
        return dtype_of_parts(tensor)

    def shape_of(self, tensor: torch.Tensor) -> tuple[int, ...]:
        return (*tensor.shape, 2)

    def is_dense(self, tensor: torch.Tensor) -> bool:
        return super().is_dense(tensor) and not tensor.is_conj()

    def dense(self, tensor: torch.Tensor) -> torch.Tensor:
        return as_pairs(super().dense(tensor).detach())

    def memory_extent(self, tensor: torch.Tensor) -> MemoryExtent:
        dtype = dtype_of_parts(tensor)
        storages.require_storage(tensor)
        strides = [*(step * tensor.itemsize for step in tensor.stride()), dtype.itemsize]
        return MemoryExtent(storages.address_of(tensor), self.shape_of(tensor), strides, dtype, True)

    def dim_order(self, tensor: torch.Tensor) -> Order:
        return (*super().dim_order(tensor), tensor.ndim)

    def placed(self, array: Array, device: str) -> torch.Tensor:
        pairs = super().placed(array, device)
        return torch.complex(pairs[..., 0], pairs[..., 1])
