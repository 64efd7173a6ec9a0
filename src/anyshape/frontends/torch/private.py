"""The private PyTorch names that anyshape reads or calls, so that a new release is checked on import.

Those that it patches are in patches/table.py. The names of ATen's operators are in aten/, where one that PyTorch drops
is simply never looked up.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch

from anyshape.system.versions import relying_on

with relying_on("torch", torch.__version__):
    from torch._ops import OpOverload, OpOverloadPacket
    from torch.autograd import forward_ad
    from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction
    from torch.jit._fuser import optimized_execution
    from torch.nn.modules import module as _module
    from torch.nn.modules._functions import BackwardHookFunction
    from torch.utils._device import DeviceContext
    from torch.utils._python_dispatch import TorchDispatchMode as _TorchDispatchMode

    _C: Any = torch._C

    DispatchKey, excluding_key = _C.DispatchKey, _C._SetExcludeDispatchKeyGuard
    has_kernel, has_kernel_for_key = _C._dispatch_has_kernel, _C._dispatch_has_kernel_for_dispatch_key
    caller_by_key, schema_of = attrgetter("_op_dk"), attrgetter("_schema")
    below_autograd = _C._AutoDispatchBelowADInplaceOrView
    without_function_modes, without_dispatch_modes = _C.DisableTorchFunction, _C._DisableTorchDispatch
    count_function_modes, function_mode_at = _C._len_torch_function_stack, _C._get_function_stack_at
    _push_mode, _pop_mode = _C._push_on_torch_dispatch_stack, _C._pop_torch_dispatch_stack

    make_wrapper_subclass, no_torch_function = torch.Tensor._make_wrapper_subclass, _C._disabled_torch_function_impl
    from_dlpack_capsule, is_zero_tensor = _C._from_dlpack, torch.Tensor._is_zerotensor
    version_of, identity_of_storage = attrgetter("_version"), attrgetter("_cdata")

    set_grad_enabled, is_forward_grad_enabled = _C._set_grad_enabled, _C._is_fwd_grad_enabled
    is_any_autocast_enabled = _C._is_any_autocast_enabled
    saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
    backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
    native_apply = vars(_C._FunctionBase)["apply"]

    GLOBAL_FORWARD_HOOKS = _module._global_forward_hooks, _module._global_forward_pre_hooks
    CHECKS = [vars(torch)[x] for x in ("_check", "_check_index", "_check_is_size", "_check_value") if x in vars(torch)]

    # Globals that change: `read(name)` gives each one's present value, and runs no Python.
    FORWARD_AD_LEVEL = vars(forward_ad).get, "_current_level"
    IS_CUDA_IN_USE = vars(torch.cuda).get, "_initialized"

    # These are used only later, so check here that they exist.
    caller_by_key(torch.ops.aten.add.Tensor), schema_of(torch.ops.aten.add.Tensor)
    version_of(torch.Tensor), identity_of_storage(torch.UntypedStorage)
    forward_ad._current_level, torch.cuda._initialized  # noqa: B018

__all__ = [
    "BackwardHookFunction", "DeviceContext", "OpOverload", "OpOverloadPacket", "SingleLevelFunction",
    "optimized_execution",
]  # fmt: skip


class DispatchMode(_TorchDispatchMode):
    """A dispatch mode that skips PyTorch's process-wide flags, which traces on two threads would leave set."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports Dynamo at the first operator.

    def __enter__(self) -> None:
        _push_mode(self)

    def __exit__(self, *exception: object) -> None:
        _pop_mode(None)


def forward_ad_level() -> int:
    return forward_ad._current_level


def is_cuda_in_use() -> bool:
    return torch.cuda._initialized


def current_gpu() -> int:
    return _C._cuda_getDevice()  # A build for CPUs lacks this one, and the next.


def current_stream(gpu: int) -> int:
    return _C._cuda_getCurrentRawStream(gpu)


def is_static_for_dynamo(tensor: object) -> bool:
    return bool(getattr(tensor, "_dynamo_static_input_type", None))
