"""CUDA tensors for a PyTorch that was built without CUDA. The simulated GPU's memory is the host's, so that PyTorch's
own CPU kernels can run on it."""

import ctypes
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.utils._device import _device_constructors

from anyshape.frontends.torch.interop.devices import TorchAllocator
from anyshape.frontends.torch.tracing.proxy import our_dtype
from anyshape.gpu import Allocator, DeviceArray, device_at
from anyshape.support.pytree import map_leaves


def install(monkeypatch):
    if torch.backends.cuda.is_built():  # Its own kernels would run, and they need the real driver.
        monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.skip("this needs a GPU, or PyTorch's CPU build"))
        return
    _register_kernels()
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda self, device=None: self.to("cuda:0"))
    _device_constructors()  # It is cached for good, and `torch.device("meta")` must go on knowing the real `tensor`.
    monkeypatch.setattr(torch, "tensor", _tensor_by_way_of_the_host)
    monkeypatch.setattr(TorchAllocator, "is_active", lambda self: True)
    monkeypatch.setattr(TorchAllocator, "stream", lambda self, device: 0)
    monkeypatch.setattr(TorchAllocator, "allocate", _allocate)


def _tensor_by_way_of_the_host(*args, make=torch.tensor, **options):
    """PyTorch's own version reaches our fallback below the Python key, which it does not expect while we trace."""
    if torch.device(device := options.get("device") or "cpu").type != "cuda":
        return make(*args, **options)
    return make(*args, **options | {"device": "cpu"}).to(device)


def _allocate(self, device, shape, dtype):
    address, owner = Allocator.allocate(self, device, shape, dtype)
    return address, _as_tensor(DeviceArray(device, address, shape, dtype, owner))


def _as_tensor(array):
    return torch._C._from_dlpack(array.__dlpack__(stream=-1))


@cache
def _register_kernels():
    # Many calls first make their tensor's device the current one. CUDA gets the CPU's way, which does nothing.
    core = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(core, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[1] or guards[0]
    libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    libraries[0].fallback(_on_the_host, "CUDA")
    libraries[1].impl("copy_", lambda *args: _on_the_host(torch.ops.aten.copy_.default, *args), "CUDA")
    return libraries


def _on_the_host(operator, *args, **kwargs):
    originals = []

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor) or not value.is_cuda:
            return value
        alias = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        if value.numel():
            memory = torch._C._construct_storage_from_data_pointer(value.data_ptr(), alias.device, 2**40)
            alias.set_(memory, 0, value.shape, value.stride())
        originals.append((value, alias))
        return alias

    def to_device(result):
        if not isinstance(result, torch.Tensor) or any(result is given for given in args):
            return result
        for original, alias in originals:
            if result is alias:
                if original.shape != alias.shape:  # An empty `out` was resized.
                    original.data = copied(alias)
                return original
            if result.untyped_storage() is alias.untyped_storage():
                return placed_like(result, result.data_ptr(), original)
        return copied(result)

    def copied(result):
        span = 1 + sum((size - 1) * step for size, step in zip(result.shape, result.stride(), strict=True))
        address, owner = Allocator().allocate(device_at(0), [max(span, 0)], our_dtype(result.dtype))
        to_host(placed := placed_like(result, address, owner)).copy_(result)
        return placed

    def placed_like(x, address, owner):
        return _as_tensor(DeviceArray(device_at(0), address, x.shape, our_dtype(x.dtype), owner, x.stride()))

    host_args, host_kwargs = map_leaves((args, kwargs), to_host)
    return map_leaves(operator(*host_args, **host_kwargs), to_device)
