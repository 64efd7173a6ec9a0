"""Traces the linear layers that `quantize_dynamic` makes, whose weights are packed in a script object.

Such an object never changes: new weights come in a new one, which the guards on Python's state notice. So it is
unpacked once, into tensors that are weights like any other. Its bias is an ordinary tensor, which it only refers to.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from anyshape.capture.observer import current_observer
from anyshape.errors import DTypeError, UnsupportedError
from anyshape.frontends.torch import private
from anyshape.frontends.torch.aten import TRANSLATIONS
from anyshape.frontends.torch.aten.quantised import dynamic_linear, require_input
from anyshape.frontends.torch.tracing.dispatch_mode import TracingDispatchMode
from anyshape.frontends.torch.tracing.proxy import Proxy
from anyshape.graph.tracer import running_tracer
from anyshape.ops.pointwise import convert
from anyshape.tensor import DType, Tensor

_OPERATORS = frozenset(f"quantized::linear{relu}_dynamic{half}" for relu in ("", "_relu") for half in ("", "_fp16"))


class _Unpacked(NamedTuple):
    engine: str | None
    weight: torch.Tensor  # It is int8, or else float16 with no scales.
    scales: torch.Tensor | None = None
    zero_points: torch.Tensor | None = None  # None stands for zeros.


# Each entry is under the id of its script object, which has no hash, and goes when that dies.
_unpacked: dict[int, tuple[weakref.ref[Any], _Unpacked]] = {}


def takes_packed_weights(function: Callable[..., Any], args: Any) -> bool:
    is_known = private.name_of_operator(function) in _OPERATORS
    return is_known and len(args) > 1 and private.is_packed_linear(args[1])


def packed_linear(dispatch: TracingDispatchMode, function: Any, x: Any, packed: Any, reduce_range: bool = False) -> Any:
    name, observer = private.name_of_operator(function), current_observer()
    if observer is None or not observer.state.has_reached(packed) or not x.is_cpu:
        raise UnsupportedError(f"the operator {name} is not supported in this form")
    if x.dtype is not torch.float32:
        raise DTypeError(f"a dynamically quantised layer takes float32, not {x.dtype}", fix="convert it with float()")
    unpacked, bias = observer.unobserved(lambda: (_unpack(packed), packed.bias()))
    tensors = unpacked[1:]
    for field, tensor in zip((*_Unpacked._fields[1:], "bias"), (*tensors, bias), strict=True):
        observer.state.reach(tensor, f"{observer.state.paths[id(packed)]}.{field}")  # This names it in a file.
    observer.state.finish()
    is_half = unpacked.weight.dtype is torch.float16
    if is_half != name.endswith("_fp16"):
        raise UnsupportedError(f"the operator {name} is not supported with weights that were packed for another")
    highest = None if is_half else _highest_code(unpacked.engine, reduce_range)
    if bias is not None and not is_half:  # Only the half-precision layer adds its bias where autograd sees that.
        bias = dispatch.run("aten::detach", TRANSLATIONS["detach"], [bias], {}, keeps_grad=False)
    result = dispatch.run(name, partial(_linear, highest, "_relu" in name), [x, *tensors, bias], {})
    assert isinstance(result, Proxy)
    running_tracer().layouts.note_row_major(running_tracer().alias_of(result.traced))
    return result


def _linear(
    highest: int | None, has_relu: bool, x: Tensor, weight: Tensor, scales: Any, zero_points: Any, bias: Any
) -> Tensor:
    require_input(x, weight)
    running_tracer().flow.stop(running_tracer().value_of(x := x.detach()))  # Eager has no derivative for it.
    if highest is None:
        result = x @ convert(weight.T, DType.float32)
    else:
        result = dynamic_linear(x, weight, scales, zero_points, highest)
    result = result if bias is None else result + bias
    return result.relu() if has_relu else result


def _highest_code(engine: str | None, reduce_range: bool) -> int:
    if engine == "qnnpack":  # It ignores `reduce_range`.
        return 255
    if engine != "fbgemm":
        cause = "dynamically quantised layers are supported only for the engines x86, fbgemm and qnnpack"
        raise UnsupportedError(cause, fix="set torch.backends.quantized.engine before quantising")
    if not (reduce_range or private.has_vnni()):
        cause = "without `reduce_range`, PyTorch's quantised products saturate on this CPU, and compiled ones do not"
        raise UnsupportedError(cause, fix="load the state_dict with its `_metadata`, or quantise the model again")
    return 127 if reduce_range else 255


def _unpack(packed: Any) -> _Unpacked:
    if id(packed) not in _unpacked:
        with torch.inference_mode(False):
            unpacked = _read(packed)
        _unpacked.setdefault(id(packed), (weakref.ref(packed, partial(_unpacked.pop, id(packed))), unpacked))
    return _unpacked[id(packed)][1]


def _read(packed: Any) -> _Unpacked:
    weight = packed.unpack()[0]
    if not weight.is_quantized:
        return _Unpacked(None, weight.half().contiguous())
    if weight.qscheme() == torch.per_tensor_affine:
        scales, zero_points = torch.tensor(weight.q_scale(), dtype=torch.float64), torch.tensor(weight.q_zero_point())
    else:
        scales, zero_points = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
    engine = private.engine_of(packed, weight.shape[1])
    codes, scales = weight.int_repr().contiguous(), scales.to(torch.float32, copy=True)
    return _Unpacked(engine, codes, scales, zero_points.to(torch.int32, copy=True) if zero_points.any() else None)
