"""Reverse-mode differentiation, as a dispatch key that outranks the tracer's."""

from anyshape.autograd.functional import grad, value_and_grad
from anyshape.autograd.recording import record, register_derivative
from anyshape.autograd.writes import record_write
from anyshape.dispatch import Alias, register_fallback
from anyshape.dispatch.keys import BACKEND_OF
from anyshape.ops.writes import overwrite

__all__ = ["grad", "register_derivative", "value_and_grad"]

for _key in BACKEND_OF:
    register_fallback(_key, record)
overwrite.provide(Alias.Autograd, record_write)
