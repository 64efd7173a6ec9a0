"""The private PyTorch names that anyshape reads or calls, so that a new release is checked on import.

Those that it patches are in patches/table.py. The names of ATen's operators are in aten/, where one that PyTorch drops
is simply never looked up.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cache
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
    native_call, lazy_clone_operator = attrgetter("_op"), torch.ops.aten._lazy_clone.default
    below_autograd = _C._AutoDispatchBelowADInplaceOrView
    without_function_modes, without_dispatch_modes = _C.DisableTorchFunction, _C._DisableTorchDispatch
    count_function_modes, function_mode_at = _C._len_torch_function_stack, _C._get_function_stack_at
    are_subclasses_enabled = _C._is_torch_function_enabled
    pop_function_mode = _C._pop_torch_function_stack
    _push_mode, _pop_mode = _C._push_on_torch_dispatch_stack, _C._pop_torch_dispatch_stack

    make_wrapper_subclass, no_torch_function = torch.Tensor._make_wrapper_subclass, _C._disabled_torch_function_impl
    from_dlpack_capsule, is_zero_tensor = _C._from_dlpack, torch.Tensor._is_zerotensor
    version_of, identity_of_storage = attrgetter("_version"), attrgetter("_cdata")
    lazy_clone, is_copy_on_write, negated_view = torch._lazy_clone, _C._is_cow_tensor, torch._neg_view
    count_holders, count_storage_holders = _C.TensorBase._use_count, _C._storage_Use_Count
    base_of = attrgetter("_base")
    const_data_ptr = getattr(torch.Tensor, "const_data_ptr", None)  # Older releases lack it.

    set_grad_enabled, is_forward_grad_enabled = _C._set_grad_enabled, _C._is_fwd_grad_enabled
    is_any_autocast_enabled = _C._is_any_autocast_enabled
    saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
    backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
    current_backward, RUN_BACKWARD = _C._current_graph_task_id, torch.autograd.graph._engine_run_backward.__code__
    after_backward = torch.autograd.Variable._execution_engine.queue_callback
    tensor_hooks, node_class_of = attrgetter("_backward_hooks"), attrgetter("_backward_cls")
    REGISTER_HOOKS = _C._FunctionBase._register_hook_dict.__name__, "register_hook", "register_prehook"
    native_apply = vars(_C._FunctionBase)["apply"]

    count_dispatch_modes, is_jit_tracing = _C._len_torch_dispatch_stack, _C._is_tracing
    is_under_transform, with_keys = _C._are_functorch_transforms_active, _C._ForceDispatchKeyGuard
    included_keys, excluded_keys = _C._dispatch_tls_local_include_set, _C._dispatch_tls_local_exclude_set
    identity_of_tensor, _script_iterators = attrgetter("_cdata"), _C._jit_debug_module_iterators

    FUNCTION_NUMBERS = torch.autograd.function.AUTOGRAD_FUNCTION_COUNTER  # These only name new custom functions.
    CALL_WITH_HOOKS = _module.Module._call_impl.__name__
    GLOBAL_HOOKS = [x for name, x in vars(_module).items() if name.startswith("_global_") and name.endswith("_hooks")]
    TENSOR_CLASSES = _C.TensorBase, torch.Tensor, torch.nn.Parameter
    TENSOR_OBJECT_BYTES = _C.TensorBase.__basicsize__
    INERT_CLASSES = (
        _C.ScriptModule, _C.ModuleDict, _C.ParameterDict, _C.BufferDict, _C._InferenceMode,
        _C.DisableTorchFunctionSubclass, _C._VariableFunctionsClass,
    )  # fmt: skip
    _OPERATOR_SETS = _C._VariableFunctions, _C._nn, _C._linalg, _C._fft, _C._special, _C._sparse, _C._nested
    CHECKS = [vars(torch)[x] for x in ("_check", "_check_index", "_check_is_size", "_check_value") if x in vars(torch)]

    # Globals that change: `read(name)` gives each one's present value, and runs no Python.
    FORWARD_AD_LEVEL = vars(forward_ad).get, "_current_level"
    IS_CUDA_IN_USE = vars(torch.cuda).get, "_initialized"

    # These are used only later, so check here that they exist.
    caller_by_key(torch.ops.aten.add.Tensor), schema_of(torch.ops.aten.add.Tensor)
    native_call(torch.ops.aten.add.Tensor)
    (
        version_of(torch.Tensor),
        base_of(torch.Tensor),
        tensor_hooks(torch.Tensor),
        identity_of_storage(torch.UntypedStorage),
    )
    forward_ad._current_level, torch.cuda._initialized  # noqa: B018

READ_MEMORY = frozenset({"from_file", "frombuffer", "from_dlpack", "_from_dlpack"})
MACHINERY_MODULES = [
    f"torch.{name}"
    for name in ("_ops", "_library", "library", "_dynamo", "_compile", "jit", "_jit_internal", "_functorch.predispatch")
]
_PACKED_LINEAR = "__torch__.torch.classes.quantized.LinearPackedParamsBase"
_REFUSALS_OF_DOUBLES = {"fbgemm": "expected scalar type Float", "qnnpack": "Quantize only works on Float"}
LOGGING_MODULE = "torch._logging"
# What these read or set is part of a call's mode, is compared when a trace ends, or makes no difference to results.
FOLLOWED_CALLS = frozenset({
    "is_grad_enabled", "_set_grad_enabled", "is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype",
    "set_autocast_dtype", "is_autocast_cpu_enabled", "get_autocast_cpu_dtype", "get_autocast_gpu_dtype",
    "is_autocast_cache_enabled", "clear_autocast_cache", "set_autocast_cache_enabled", "autocast_increment_nesting",
    "autocast_decrement_nesting", "_is_autocast_available", "_is_any_autocast_enabled", "get_default_dtype",
    "_get_default_device", "_get_tracing_state", "_is_tracing", "_has_torch_function", "_has_torch_function_unary",
    "_has_torch_function_variadic", "_is_torch_function_enabled", "_is_torch_function_mode_enabled",
    "_is_torch_function_all_disabled", "_len_torch_function_stack", "_get_function_stack_at",
    "_push_on_torch_function_stack", "_pop_torch_function_stack", "_len_torch_dispatch_stack", "_get_dispatch_mode",
    "_get_dispatch_stack_at", "_log_api_usage_once", "_are_functorch_transforms_active", "unwrap_if_dead", "_parse_to",
    "_infer_size", "_disabled_torch_function_impl", "_add_docstr", "_get_privateuse1_backend_name", "_get_accelerator",
    "_accelerator_getAccelerator", "_is_fwd_grad_enabled", "_is_alias_of", "is_batchedtensor",
    "is_functorch_wrapped_tensor", "is_legacy_batchedtensor", "peek_interpreter_stack", "_get_cudnn_enabled",
    "_is_mkldnn_bf16_supported", "_is_mkldnn_fp16_supported", "_cuda_isCurrentStreamCapturing", "_jit_is_tracing",
    "_disabled_torch_dispatch_impl",
})  # fmt: skip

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


def is_operator(function: Any) -> bool:
    return any(getattr(owner, function.__name__, None) is function for owner in _OPERATOR_SETS)


def name_of_operator(function: object) -> str:
    """Returns the name of one of `torch.ops`, without its overload. For any other function it is empty."""
    packet = function.overloadpacket if isinstance(function, OpOverload) else function
    return packet._qualified_op_name if isinstance(packet, OpOverloadPacket) else ""


def is_packed_linear(value: Any) -> bool:
    return type(value) is torch.ScriptObject and value._type().qualified_name() == _PACKED_LINEAR


def engine_of(packed: Any, columns: int) -> str | None:
    """Returns the engine that packed a weight, which stays in charge of it. Only the words of its errors tell which."""
    try:
        torch.ops.quantized.linear_dynamic(torch.zeros(1, columns, dtype=torch.float64, device="cpu"), packed)
    except RuntimeError as error:
        return next((engine for engine, words in _REFUSALS_OF_DOUBLES.items() if words in str(error)), None)
    return None


def has_vnni() -> bool:
    return torch.cpu._is_vnni_supported()


def getter_of(setting: str) -> Any:
    """Returns the native function that reads what `_set_<setting>` sets, if there is one."""
    kernel = setting.removeprefix("sdp_use_")
    names = f"_get_{setting}", f"get_{setting}", f"_get_{kernel}_sdp_enabled"
    return next((vars(_C)[name] for name in names if name in vars(_C)), None)


def attributes_of_script(module: Any) -> list[tuple[str, Any]]:
    """Returns the attributes, parameters and buffers of a native TorchScript module and of all below it."""
    return _script_iterators(module)["named_attributes_r"]


def saved_by(node: Any) -> list[Any]:
    """Returns what a node of autograd has saved, once for each reference. No hook that would unpack it is run."""
    saved = []
    for name in _names_of_saved(node.__class__):
        with suppress(RuntimeError, AttributeError):  # A backward has freed it, or this release does not show it.
            found = getattr(node, name)
            saved += [one.data for one in (found if isinstance(found, tuple) else [found])]
    return saved


@cache
def _names_of_saved(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saves_first_operand(operator: str) -> bool:
    node = getattr(_C._functions, f"{operator.title().replace('_', '')}Backward0", None)
    return hasattr(node, "_saved_self") or hasattr(node, "_saved_input")


def has_parts(module: torch.nn.Module) -> bool:
    return bool(module._modules or module._parameters or module._buffers)


def own_tensors(module: torch.nn.Module) -> list[Any]:
    return [*module._parameters.values(), *module._buffers.values()]


def has_hooks(module: torch.nn.Module) -> bool:
    own = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(own) or any(GLOBAL_HOOKS)


def forward_hooks(module: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    """Returns the hooks that run before its `forward`, and those that run after."""
    before = [*_module._global_forward_pre_hooks.values(), *module._forward_pre_hooks.values()]
    return before, [*_module._global_forward_hooks.values(), *module._forward_hooks.values()]


def is_compiled_by_dynamo(module: torch.nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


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
