"""What other libraries must be told while we trace, and what they must tell us."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from anyshape.errors import CheckError, Error, UnsupportedError
from anyshape.frontends.torch import private
from anyshape.frontends.torch.patches.replacing import replaces
from anyshape.frontends.torch.tracing.proxy import Proxy
from anyshape.graph import current_tracer
from anyshape.introspect.callers import takes_conditions
from anyshape.shapes.queries import check_with

# By parameter id. Fused optimisers write without raising the version.
optimiser_steps: Counter[int] = Counter()


def _count_step(optimiser: Any, args: object, kwargs: object) -> None:
    optimiser_steps.update(id(parameter) for group in optimiser.param_groups for parameter in group["params"])


register_optimizer_step_post_hook(_count_step)


def _check_with(error_type: Any, cond: Any, message: Any) -> None:
    """Behind `torch._check` and its kin. PyTorch's own would import sympy, and could only guard."""
    if current_tracer() is None or not isinstance(cond, bool):
        private.check_with(error_type, cond, message)
    else:
        check_with(_catchable_as(error_type), cond, message)


@cache
def _catchable_as(kind: type[Exception]) -> type[Error]:
    return CheckError if issubclass(CheckError, kind) else type("CheckError", (Error, kind), {})


private.replace_check_with(_check_with)
for _function in private.CHECKS:
    takes_conditions(_function)


# By these, transformers spells one attention in several ways, to suit PyTorch's kernels. Each would be a program.
_CHOICES_OF_KERNEL = (
    ("transformers.masking_utils", "_ignore_causal_mask_sdpa", False),
    ("transformers.integrations.sdpa_attention", "use_gqa_in_sdpa", True),
)
# By this, it keeps a model's tables of positions out of a cache, whose key would fix each size.
_BYPASS_OF_CACHES = "transformers.pytorch_utils", "is_torchdynamo_compiling", True
# With no callback, a function from `torch.compile` runs as it was written, and Dynamo does not try to compile us.
_DYNAMO = *private.DYNAMO_CALLBACK, None


def teach_libraries() -> None:
    if "transformers.utils.import_utils" in sys.modules:
        _patch_tensor_test()
    for module, name, answer in *_CHOICES_OF_KERNEL, _BYPASS_OF_CACHES, _DYNAMO:
        if module in sys.modules:
            _settle_choice(module, name, answer)


@cache
def _patch_tensor_test() -> None:
    """It must see our tensors as traced, or it reads their values. Its compiling flag would leak to other threads."""
    utilities: Any = sys.modules["transformers.utils.import_utils"]
    original = getattr(utilities, "is_fake_tensor", None)
    if original is not None:
        utilities.is_fake_tensor = lambda tensor: isinstance(tensor, Proxy) or original(tensor)


@cache
def _settle_choice(module: str, name: str, answer: bool | None) -> None:
    original = getattr(sys.modules[module], name, None)

    def choose(*args: Any, **kwargs: Any) -> Any:
        # Dynamo reads this code too, and would cut its graph at a context variable.
        assert original is not None
        return answer if not torch.compiler.is_dynamo_compiling() and current_tracer() else original(*args, **kwargs)

    if original is not None:
        setattr(sys.modules[module], name, choose)


@replaces(private.apply_to_module)
def _leave_as_it_is(_: object, module: torch.nn.Module, fn: Callable[..., Any], recurse: bool = True) -> Any:
    """Behind `module.to(x.dtype)` and its kin, which in a `forward` seldom have anything to do."""
    if any(fn(tensor) is not tensor for tensor in (*module.parameters(recurse), *module.buffers(recurse))):
        raise UnsupportedError(
            "converting or moving a module is not supported inside compiled code", fix="do so before"
        )
    return module
