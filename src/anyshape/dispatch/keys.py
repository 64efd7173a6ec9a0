"""Dispatch keys. A key set is an int with one bit for each key; the highest bit wins."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, IntEnum


class Key(IntEnum):
    """The keys that a call can select, lowest priority first. The value is the key set's bit length."""

    Undefined = 0
    CPU = 1
    CUDA = 2
    Meta = 3
    Custom = 4
    Tracer = 5
    AutogradOther = 6
    AutogradCPU = 7
    AutogradCUDA = 8
    AutogradMeta = 9

    @property
    def bit(self) -> int:
        return 1 << self >> 1

    @property
    def below(self) -> int:
        """The set of every key of lower priority."""
        return max(self.bit - 1, 0)


class Alias(Enum):
    """Keys for registration only: each stands for several runtime keys."""

    Autograd = "Autograd"
    CompositeExplicitAutograd = "CompositeExplicitAutograd"
    CompositeImplicitAutograd = "CompositeImplicitAutograd"


AUTOGRAD_KEY_OF = {
    Key.CPU: Key.AutogradCPU,
    Key.CUDA: Key.AutogradCUDA,
    Key.Meta: Key.AutogradMeta,
    Key.Custom: Key.AutogradOther,
}
BACKEND_OF = {autograd: backend for backend, autograd in AUTOGRAD_KEY_OF.items()}
COVERED_BY = {
    Alias.Autograd: frozenset(BACKEND_OF),
    Alias.CompositeExplicitAutograd: frozenset({Key.Undefined, *AUTOGRAD_KEY_OF}),
    Alias.CompositeImplicitAutograd: frozenset({Key.Undefined, *AUTOGRAD_KEY_OF, *BACKEND_OF}),
}

# The keys that this thread adds to every call, and the mask of those that it lets through.
local_keys: ContextVar[tuple[int, int]] = ContextVar("anyshape_local_keys", default=(0, -1))


@contextmanager
def adjust_keys(include: int = 0, exclude: int = 0) -> Iterator[None]:
    included, allowed = local_keys.get()
    token = local_keys.set((included | include, allowed & ~exclude))
    try:
        yield
    finally:
        local_keys.reset(token)
