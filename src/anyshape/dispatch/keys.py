"""Dispatch keys. A key set is an int with one bit for each key; the highest bit wins."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, IntEnum

from anyshape.errors import ArgumentError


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
    Placement = 10  # Tensors on a GPU have it. It decides the result's device.

    @property
    def bit(self) -> int:
        return 1 << self >> 1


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
_BY_NAME: dict[str, Key | Alias] = {**Key.__members__, **Alias.__members__}


def as_key(key: Key | Alias | str) -> Key | Alias:
    if isinstance(key, Key | Alias):
        return key
    if isinstance(key, str) and key in _BY_NAME:
        return _BY_NAME[key]
    raise ArgumentError(f"there is no dispatch key {key!r}; the keys are {', '.join(_BY_NAME)}")


def covered_by(key: Key | Alias) -> frozenset[Key]:
    return COVERED_BY[key] if isinstance(key, Alias) else frozenset({key})


def autograd_key_of(key: Key | Alias) -> Key | None:
    """Returns the autograd key of a backend key, and None for any other key."""
    return AUTOGRAD_KEY_OF.get(key) if isinstance(key, Key) else None


def keys_of(value: object) -> int:
    """Returns the key set of a tensor, or of all the tensors in a tuple. Anything else has an empty set."""
    if type(value) is not tuple:
        return getattr(value, "_keys", 0)
    keys = 0
    for item in value:
        keys |= keys_of(item)
    return keys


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
