"""The dispatch table: which kernel serves each key of an operator. It is computed at registration, never in a call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias
from weakref import WeakSet

from anyshape.dispatch.keys import BACKEND_OF, COVERED_BY, Alias, Key, as_key, autograd_key_of, covered_by
from anyshape.dispatch.revisions import invalidate_traces, registration_lock
from anyshape.errors import ArgumentError, SchemaError, UnsupportedError

# A kernel takes every argument of its schema by position.
Kernel: TypeAlias = Callable[..., Any]
# A fallback serves every operator: it gets the `Operator`, the call's key set and the arguments.
Fallback: TypeAlias = Callable[[Any, int, list[Any]], Any]

_EXPLICIT, _IMPLICIT = Alias.CompositeExplicitAutograd, Alias.CompositeImplicitAutograd


class Handle:
    """One registration. As a context manager, it is removed at the end of the block."""

    def __init__(self, function: Kernel, on_remove: Callable[[Handle], None]) -> None:
        self.function = function
        self._on_remove: Callable[[Handle], None] | None = on_remove

    def remove(self) -> None:
        on_remove, self._on_remove = self._on_remove, None
        if on_remove is not None:
            with registration_lock:
                on_remove(self)

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def fallthrough(operator: Any, keys: int, arguments: list[Any]) -> Any:
    """Skips the key, as a kernel or a fallback. Tables mask such keys out, so a call pays nothing for it."""
    return operator.redispatch(keys, Key(keys.bit_length()), arguments)


_fallbacks: dict[Key, list[Handle]] = {key: [] for key in Key}  # Newest last.
_tables: WeakSet[Table] = WeakSet()


class Table:
    def __init__(self, operator_name: str) -> None:
        self._operator_name = operator_name
        self.registered: dict[Key | Alias, list[Handle]] = {}  # Newest last, and never empty.
        # These three are indexed by key, and changed in place because calls hold on to them.
        self.sources: list[Key | Alias | str] = ["missing"] * len(Key)
        self.kernels: list[Kernel | None] = [None] * len(Key)
        self.fallbacks: list[Fallback | None] = [None] * len(Key)
        self.handled = 0  # The keys that do not fall through.
        for key in Key:
            self._recompute(key)
        _tables.add(self)

    def add(self, key: Key | Alias, kernel: Kernel, on_change: Callable[[], None] = lambda: None) -> Handle:
        if {key, *self.registered} >= {_EXPLICIT, _IMPLICIT}:
            raise SchemaError(f"{self._operator_name} cannot have both {_EXPLICIT.name} and {_IMPLICIT.name} kernels")

        def remove(handle: Handle) -> None:
            self.registered[key].remove(handle)
            if not self.registered[key]:
                del self.registered[key]
            self.update(key)
            on_change()

        handle = Handle(kernel, remove)
        self.registered.setdefault(key, []).append(handle)
        self.update(key)
        on_change()
        return handle

    def update(self, changed: Key | Alias) -> None:
        for key in covered_by(changed):
            self._recompute(key)
        if (autograd_key := autograd_key_of(changed)) is not None:
            self._fix_up(autograd_key)

    def no_kernel_error(self, key: Key) -> UnsupportedError:
        """Returns the error of a call that selects a key with neither a kernel nor a fallback."""
        if self.sources[key] == "ambiguous":
            return UnsupportedError(
                f"the kernel of {self._operator_name} for {key.name} is ambiguous",
                because=[f"it has kernels for both {_IMPLICIT.name} and {BACKEND_OF[key].name}"],
                fix=f"register a kernel for {key.name}",
            )
        because = [f"it has kernels for {', '.join(other.name for other in self.registered) or 'no key'}"]
        if key is Key.Undefined:
            because.append("the call has no tensor that selects a backend, so it needs a composite kernel")
        return UnsupportedError(f"the kernel of {self._operator_name} for {key.name} is missing", because=because)

    def _fix_up(self, autograd_key: Key) -> None:
        """Recomputes an autograd key, since whether the implicit composite serves it depends on its backend key."""
        self._recompute(autograd_key)

    def _recompute(self, key: Key) -> None:
        source = self.sources[key] = self._resolve(key)
        kernel = None if isinstance(source, str) else self.registered[source][-1].function
        fallback = _fallbacks[key][-1].function if source == "fallback" else None
        if kernel is fallthrough or fallback is fallthrough:
            self.handled &= ~key.bit
            self.kernels[key] = self.fallbacks[key] = None
        else:
            self.kernels[key], self.fallbacks[key] = kernel, fallback
            self.handled |= key.bit

    def _resolve(self, key: Key) -> Key | Alias | str:
        registered = self.registered
        if key in registered:
            return key
        if _EXPLICIT in registered and key in COVERED_BY[_EXPLICIT]:
            return _EXPLICIT
        if _IMPLICIT in registered and key in COVERED_BY[_IMPLICIT]:
            # The composite would hide the backend's own kernel from autograd.
            if BACKEND_OF.get(key) not in registered:
                return _IMPLICIT
            if key is Key.AutogradOther:
                return "ambiguous"
        if Alias.Autograd in registered and key in BACKEND_OF:
            return Alias.Autograd
        return "fallback" if _fallbacks[key] else "missing"


def register_fallback(key: Key | Alias | str, fallback: Fallback) -> Handle:
    """Serves `key`, or each key that an alias covers, for every operator that has no kernel for it."""
    key = as_key(key)
    if not callable(fallback):
        raise ArgumentError(f"a fallback for {key.name} must be callable, not {type(fallback).__name__}")

    def change(edit: Callable[[list[Handle], Handle], None], handle: Handle) -> None:
        for covered in covered_by(key):
            edit(_fallbacks[covered], handle)
        for table in list(_tables):
            table.update(key)
        invalidate_traces()

    handle = Handle(fallback, lambda handle: change(list.remove, handle))
    with registration_lock:
        change(list.append, handle)
    return handle
