"""The parts of a split call: each module that its Python calls is a compiled function of its own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

from anyshape.jit.claims import Reach
from anyshape.jit.history import History
from anyshape.jit.sweeping import watch
from anyshape.runtime import Program
from anyshape.runtime.bindings import Bindings
from anyshape.system.forking import process_lock


class Part(Protocol):
    eager_calls: int

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...


F = TypeVar("F", bound=Part)


@dataclass
class Family:
    """What a compiled function shares with its parts, so that layers which are alike share a program."""

    history: History
    lock: Any = field(default_factory=process_lock)
    programs: dict[Any, Program] = field(default_factory=dict)
    bindings: Bindings = field(default_factory=Bindings)
    profilers: int = 0
    has_warned: bool = False
    traces: int = 0  # It counts each start and each end of a trace.
    reach: Reach = field(default_factory=Reach)


class Parts(Generic[F]):
    def __init__(self, make: Callable[[Callable[..., Any]], F], submodules: Callable[[], Container[int]]) -> None:
        self._make, self._submodules = make, submodules
        self._each: dict[int, F] = {}
        self._modules: dict[int, object] = {}  # A part keeps its module, and so the module's id.
        self._seen: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.is_first_call = True
        self.native_seconds, self.native_calls, self.eager_calls = 0.0, 0, 0

    def __iter__(self) -> Iterator[F]:
        return iter(list(self._each.values()))

    def tally(self) -> tuple[float, int, int]:
        return self.native_seconds, self.native_calls, self.eager_calls

    def part_for(self, module: Any, wrap: Callable[[Any], Any]) -> F:
        if id(module) not in self._each:
            self._each.setdefault(id(module), self._make(wrap(module)))
            self._modules[id(module)] = module
            watch(self)
        return self._each[id(module)]

    def suspects(self) -> list[object]:
        with suppress(RuntimeError):  # Another thread may be changing the model.
            own = self._submodules()
            return [module for at, module in self._modules.copy().items() if at not in own]
        return []

    def forget(self, dead: Collection[int]) -> None:
        for at in dead:
            self._each.pop(at, None)
            self._modules.pop(at, None)

    def call(self, module: Any, wrap: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (part := self._each.get(id(module))):
            if not self._is_lasting(module):
                return wrap(module)(*args, **kwargs)
            part = self.part_for(module, wrap)
        before, start = part.eager_calls, perf_counter()
        result = part(*args, **kwargs)
        if part.eager_calls == before:
            self.native_seconds += perf_counter() - start
            self.native_calls += 1
        else:
            self.eager_calls += 1
        return result

    def _is_lasting(self, module: Any) -> bool:
        """Code may make a new module at each call. So one that is no submodule is compiled when it is met again."""
        if self.is_first_call or self._seen.pop(id(module), None) is module or id(module) in self._submodules():
            return True
        self._seen[id(module)] = module
        return False
