"""Front ends: one for each kind of tensor that a compiled function accepts."""

from __future__ import annotations

import sys
from typing import Any

from anyshape.call.library import Frontend, register_frontend
from anyshape.dispatch import Key
from anyshape.dispatch.operator import Operator, foreign_callers
from anyshape.frontends.native import NativeFrontend
from anyshape.frontends.numpy import NumpyFrontend
from anyshape.ops import PRIMITIVES, Pattern
from anyshape.ops.writes import overwrite


def _load_torch() -> Frontend:
    from anyshape.frontends.torch import TorchFrontend

    return TorchFrontend()


def _call_with_torch_tensors(operator: Operator, arguments: list[Any]) -> Any:
    if not sys.modules.get("torch"):
        return NotImplemented
    from anyshape.frontends.torch.interop.custom import call_with_torch_tensors

    return call_with_torch_tensors(operator, arguments)


def _on_gpu(name: str, *args: Any) -> Any:
    """Calls a function of `eager_gpu`, which is imported only once a GPU is used."""
    from anyshape.frontends import eager_gpu

    return getattr(eager_gpu, name)(*args)


for _operator, _primitive in PRIMITIVES.items():
    if _primitive.pattern not in (Pattern.READ, Pattern.LOOP):
        _operator.provide(Key.CUDA, lambda *args, own=_primitive: _on_gpu("run_primitive", own, *args))
overwrite.provide(Key.CUDA, lambda *args: _on_gpu("overwrite", *args))

foreign_callers.append(_call_with_torch_tensors)
register_frontend("numpy", NumpyFrontend)
register_frontend("anyshape", NativeFrontend)
register_frontend("torch", _load_torch)
