"""What other libraries must be told while we trace, and what they must tell us."""

from __future__ import annotations

import sys
from collections import Counter
from functools import cache
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from anyshape.frontends.torch.proxy import Proxy

# By parameter id. Fused optimisers write without raising the version.
optimiser_steps: Counter[int] = Counter()


def _count_step(optimiser: Any, args: object, kwargs: object) -> None:
    optimiser_steps.update(id(parameter) for group in optimiser.param_groups for parameter in group["params"])


register_optimizer_step_post_hook(_count_step)


def teach_transformers() -> None:
    if "transformers.utils.import_utils" in sys.modules:
        _patch_tensor_test()


@cache
def _patch_tensor_test() -> None:
    """It must see our tensors as traced, or it reads their values. Its compiling flag would leak to other threads."""
    utilities: Any = sys.modules["transformers.utils.import_utils"]
    original = getattr(utilities, "is_fake_tensor", None)
    if original is not None:
        utilities.is_fake_tensor = lambda tensor: isinstance(tensor, Proxy) or original(tensor)
