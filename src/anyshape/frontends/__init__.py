"""Front ends: one for each kind of tensor that a compiled function accepts."""

from __future__ import annotations

import sys
from typing import Any

from anyshape.dispatch.operator import Operator, foreign_callers
from anyshape.frontends.native import NativeFrontend
from anyshape.frontends.numpy import NumpyFrontend
from anyshape.jit.frontend import Frontend, register_frontend


def _load_torch() -> Frontend:
    from anyshape.frontends.torch import TorchFrontend

    return TorchFrontend()


def _call_with_torch_tensors(operator: Operator, arguments: list[Any]) -> Any:
    if "torch" not in sys.modules:
        return NotImplemented
    from anyshape.frontends.torch.custom import call_with_torch_tensors

    return call_with_torch_tensors(operator, arguments)


foreign_callers.append(_call_with_torch_tensors)
register_frontend("numpy", NumpyFrontend)
register_frontend("anyshape", NativeFrontend)
register_frontend("torch", _load_torch)
