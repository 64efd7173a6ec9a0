"""Front ends: one for each kind of tensor that a compiled function accepts."""

from __future__ import annotations

from anyshape.frontends.native import NativeFrontend
from anyshape.frontends.numpy import NumpyFrontend
from anyshape.jit.frontend import Frontend, register_frontend


def _load_torch() -> Frontend:
    from anyshape.frontends.torch import TorchFrontend

    return TorchFrontend()


register_frontend("numpy", NumpyFrontend)
register_frontend("anyshape", NativeFrontend)
register_frontend("torch", _load_torch)
