"""The state of autocast, which PyTorch keeps for each kind of device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from anyshape.frontends.torch import private


class Autocasts(NamedTuple):
    """The autocast dtype of each kind of device, or None where autocast is off."""

    cpu: torch.dtype | None
    cuda: torch.dtype | None

    @staticmethod
    def current() -> Autocasts:
        if not private.is_any_autocast_enabled():
            return NO_AUTOCAST
        kinds = Autocasts._fields
        return Autocasts._make(torch.get_autocast_dtype(x) if torch.is_autocast_enabled(x) else None for x in kinds)

    def set(self) -> None:
        for kind, dtype in self._asdict().items() if self != Autocasts.current() else ():
            torch.set_autocast_enabled(kind, dtype is not None)
            if dtype:
                torch.set_autocast_dtype(kind, dtype)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind, dtype in self._asdict().items():
                if dtype or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            yield


NO_AUTOCAST = Autocasts(None, None)
