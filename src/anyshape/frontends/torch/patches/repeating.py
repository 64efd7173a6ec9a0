"""While Python repeats a call, an operator of `torch.library` gives the results that it has already given for it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from anyshape.frontends.torch import private
from anyshape.frontends.torch.patches.replacing import SwapCode
from anyshape.frontends.torch.tensors import tensors_in
from anyshape.frontends.torch.tracing.library import Answering, LibraryRun, bound, has_own_derivative
from anyshape.graph import current_tracer
from anyshape.support.journal import current_journal, once


def _from_journal(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    call = partial(private.native_call(operator), *args, **kwargs)
    aliases = (result.alias_info for result in private.schema_of(operator).returns)
    if operator.namespace == "aten" or any(alias and not alias.is_write for alias in aliases):
        return call()
    given = bound(operator, args, kwargs)
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(given))
    return call() if is_recorded and not has_own_derivative(operator) else once(LibraryRun(operator, given), call)


def call_operator(original: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if str(operator).startswith("aten."):
        return original(operator, *args, **kwargs)
    with Answering(_from_journal):
        return original(operator, *args, **kwargs)


class WhileRepeating(SwapCode):
    when = "while Python repeats a call"

    def applies(self) -> object:
        journal = current_journal()
        if not (journal and journal.is_last_pass and journal.position < len(journal.runs)):
            return False
        return current_tracer() is None and not private.count_dispatch_modes()
