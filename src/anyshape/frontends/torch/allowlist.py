"""Which of PyTorch's native functions and objects a trace may use, and what each depends on."""

from __future__ import annotations

import re
from collections.abc import Sequence
from types import BuiltinFunctionType
from typing import Any

import torch

from anyshape.call.library import Reading
from anyshape.capture.allowlist import owner_of
from anyshape.capture.origins import Origin, set_origins
from anyshape.frontends.torch import private

set_origins(
    {
        "torch": Origin.LIBRARY,
        **dict.fromkeys(["torch.nn.modules.rnn", "torch.nn.modules.batchnorm"], Origin.USER),  # These fix numbers.
        # These call a model that is exported, whose state is found only through observed code.
        **dict.fromkeys([f"{__package__}.interop.{name}" for name in ("generation.calls", "pipeline")], Origin.USER),
        **dict.fromkeys(private.MACHINERY_MODULES, Origin.MACHINERY),
        private.LOGGING_MODULE: Origin.LOGGING,
    }
)

_VALUES = torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.finfo, torch.iinfo
_GETTER = re.compile(r"_?(is|are|get|has)_|_(cuda|mps|xpu|accelerator)_(get|is)|_autocast_supported|_is[A-Z]")
_SETTER = re.compile(r"_?set_(\w+)")
_EFFECTS_IN_SCRIPTS = re.compile(r"prim::(Print|SetAttr)|\^\w+\(|aten::(save|manual_seed)")
_CHANGES_CONTAINER = re.compile(r"aten::(append|_set_item|extend|pop|insert|clear|update|remove)\(")


def readings_of(native: Any) -> Sequence[Reading] | None:
    if type(native) is BuiltinFunctionType:
        return _readings_of_call(native)
    if isinstance(native, torch.ScriptFunction):
        return None if _EFFECTS_IN_SCRIPTS.search(str(native.inlined_graph)) else ()
    if isinstance(native, torch.ScriptMethod):
        return _readings_of_script(native)
    if private.is_packed_linear(native):  # It never changes.
        return ()
    # The operator that is given a generator refuses it. A script module is read through its methods.
    is_inert = isinstance(native, (*_VALUES, torch.Generator, *private.INERT_CLASSES))
    is_enum = str(type(native).__module__).startswith("torch") and hasattr(native, "__members__")
    return () if is_inert or is_enum or native is private.FUNCTION_NUMBERS else None


def _readings_of_call(function: Any) -> Sequence[Reading] | None:
    owner, name = owner_of(function), function.__name__
    # The function mode is told of each operator and of each method of a tensor.
    if isinstance(owner, (torch.Tensor, *_VALUES, *private.INERT_CLASSES)) or any(
        owner is x for x in private.TENSOR_CLASSES
    ):
        return ()
    if not str(function.__module__).startswith("torch") or name in private.READ_MEMORY:
        return None
    if name in private.FOLLOWED_CALLS or name in ("__enter__", "__exit__") or private.is_operator(function):
        return ()
    if setting := _SETTER.fullmatch(name):
        getter = private.getter_of(setting[1])
        return None if getter is None else [_reading(getter, function)]
    if _GETTER.match(name):
        try:
            function()
        except (TypeError, RuntimeError):
            return None
        return [_reading(function)]
    return None


def _reading(getter: Any, setter: Any = None) -> Reading:
    return Reading(f"PyTorch's `{getter.__name__}()`", getter, (), setter)


def _readings_of_script(method: Any) -> Sequence[Reading] | None:
    text, module = str(method.inlined_graph), method.owner
    has_containers = any(isinstance(value, list | dict) for _, value in private.attributes_of_script(module))
    if _EFFECTS_IN_SCRIPTS.search(text) or (has_containers and _CHANGES_CONTAINER.search(text)):
        return None
    return [Reading("an attribute of a TorchScript module", _state_of_script, (module,))]


def _state_of_script(module: Any) -> list[object]:
    return [_comparable(value) for _, value in private.attributes_of_script(module)]


def _comparable(value: Any) -> object:
    if isinstance(value, list | tuple | dict):
        return list(map(_comparable, value.items() if isinstance(value, dict) else value))
    if isinstance(value, torch.Tensor):
        return private.identity_of_tensor(value)
    return None if isinstance(value, torch.ScriptModule) else repr(value)
