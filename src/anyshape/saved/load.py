"""A saved file as a function. It has no Python to fall back on, so a call that no trace serves is an error."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from anyshape.archive import Container, ContainerFile, Contents
from anyshape.archive.container import FUNCTION, Meanwhile
from anyshape.call.arguments import Arguments
from anyshape.call.fast_path import NOT_TAKEN, FastPath
from anyshape.call.repetition import Repetition
from anyshape.call.state import State
from anyshape.call.stateful_runner import states_of
from anyshape.call.tree import Constant, Leaf, Node, leaves_in, walk
from anyshape.errors import (
    ArchiveError,
    ArgumentError,
    DeviceError,
    DTypeError,
    Error,
    SettingError,
    ShapeError,
    UnsupportedError,
)
from anyshape.gpu import device_named
from anyshape.graph import current_tracer
from anyshape.introspect.frames import user_line, without_machinery
from anyshape.runtime import Program
from anyshape.runtime.fixed_weights import WeightStore
from anyshape.saved.coercion import Mismatch
from anyshape.saved.plan import Plan, PlanBuilder, uses_of
from anyshape.saved.stateful_variant import StatefulVariant
from anyshape.saved.variant import LoadedVariant
from anyshape.support.timing import stage, timed_compilation
from anyshape.system.forking import process_lock
from anyshape.tensor import Array, Tensor, TensorType
from anyshape.tensor.options import CPU

_MOST_FAST_PATHS, _MOST_KINDS_OF_CALL = 8, 64
_NOT_ABOUT_THE_GRAPH = ArchiveError, OSError, MemoryError, UnsupportedError, SettingError, DeviceError


def require_path(path: object, usage: str) -> None:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"the path must be text or a Path, not {type(path).__name__}", fix=f"call {usage}")


@contextmanager
def naming_the_file(path: str | os.PathLike[str], failure: str = "cannot load") -> Iterator[None]:
    try:
        yield
    except ArchiveError as error:
        error.args = (cause := f"{failure} {os.fspath(path)}: {error.cause}",)
        error.cause = cause
        raise


class LoadedFunction:
    """Takes the arguments of the function that was saved, as arrays, tensors or nested lists."""

    eager_calls = 0

    def __init__(self, source: ContainerFile | Container, device: str = CPU) -> None:
        """The weights of a file are let go once they are prepacked. It is read again if they are asked for.

        If it has more functions, each is verified and compiled at its first use, and so is this one.
        """
        self._source, self._lock = source, process_lock()
        self.device = CPU if device.partition(":")[0] == CPU else device_named(device).name
        self._reset()

        def verify(document: str, types: dict[str, TensorType], attachments: Mapping[str, str]) -> None:
            self._document, self._types, self.attachments = document, types, attachments
            if not self.function_names:
                self._verified()

        with timed_compilation("loading"):
            with stage("reading and verifying"):
                tensors: Any = _read(source, verify).tensors
            self._weights = WeightStore(tensors, lambda: _read(source).tensors)
            if not self.function_names:
                self._start()
                del self._weights

    def _reset(self) -> None:
        self.fallbacks: list[str] = []
        self._fast_paths: tuple[FastPath | StatefulVariant, ...] = ()
        self._calls_like: Counter[Hashable] = Counter()
        self._functions: dict[str, LoadedFunction] = {}
        self._builder: PlanBuilder | None = None
        self._variants: list[LoadedVariant] = []
        self._state: dict[str, Tensor] = {}

    @property
    def function_names(self) -> list[str]:
        """The names of the file's other functions, such as the steps of generation."""
        return [name.removeprefix(FUNCTION) for name in self.attachments if name.startswith(FUNCTION)]

    def function(self, name: str) -> LoadedFunction:
        """Returns another function of the file, which shares this one's weights."""
        with self._lock:
            if name not in self._functions:
                if FUNCTION + name not in self.attachments:
                    raise ArchiveError(f"the file has no function {name!r}")
                other = object.__new__(LoadedFunction)
                other._source, other._lock, other.device = self._source, self._lock, self.device
                other._document, other._types, other.attachments = self.attachments[FUNCTION + name], self._types, {}
                other._weights = self._weights
                other._reset()
                self._functions[name] = other
            return self._functions[name]

    def new_state(self, name: str | None = None) -> State:
        """Returns what to pass for a stateful argument: the object as it was before the first compiled call."""
        self._prepare()
        first = self._contents.first_states
        name = next(iter(first)) if name is None and len(first) == 1 else name
        if name is None or name not in first:
            cause = (
                "name one of its stateful arguments: " + ", ".join(first) if first else "it has no stateful argument"
            )
            raise ArgumentError(cause)
        items = (self._kept[x.which].numpy() if isinstance(x, Leaf) else x.value for x in first[name].children)  # type: ignore[union-attr]
        return State(first[name].option, dict(zip(first[name].keys or (), items, strict=True)))

    @property
    def programs(self) -> list[Program]:
        self._prepare()
        return self._programs

    @property
    def __name__(self) -> str:
        return self._contents.name

    @property
    def _contents(self) -> Contents:
        if self._builder:
            return self._builder.contents
        with self._lock, self._naming_the_file():
            return self._verified().contents

    def container(self) -> Container:
        """Returns what a file would hold, with the state as it is now."""
        with self._naming_the_file("cannot read the weights again from"):
            container = _read(self._source)._replace(document=self._document, attachments=self.attachments)
        with self._lock:
            container.tensors.update((name, x.to(CPU, copy=True).numpy()) for name, x in self._state.items())
        return container

    def _naming_the_file(self, failure: str = "cannot load") -> AbstractContextManager[None]:
        return naming_the_file(getattr(self._source, "path", "the program"), failure)

    def _verified(self) -> PlanBuilder:
        if self._builder is None:
            (builder := PlanBuilder(self.device)).verify(self._document, self._types)
            self._builder = builder
        return self._builder

    def _prepare(self) -> None:
        if not self._variants:
            with self._lock, self._naming_the_file(), timed_compilation("loading"):
                if not self._variants:
                    self._start()

    def _start(self) -> None:
        builder = self._verified()
        try:
            self._link(builder.finish(), self._weights)
        except Exception as error:
            if isinstance(error, _NOT_ABOUT_THE_GRAPH):
                raise
            cause = error.cause if isinstance(error, Error) else repr(error)
            raise ArchiveError(f"its graph cannot be compiled: {cause}") from error

    def _link(self, plan: Plan, weights: WeightStore) -> None:
        contents, uses = plan.contents, uses_of(plan.contents, plan.programs)
        signatures = [trace.signature for trace, *_ in uses]
        trees = [*(x.result for x in signatures), *(one.source for x in signatures for one in x.mutations)]
        leaves = leaves_in(Node(tuple, (*trees, *contents.first_states.values())))
        returned = {leaf.which for leaf in leaves if leaf.kind == "tensor"}
        weights.require(returned | contents.state)
        tensors: Any = weights.arrays
        self._state = {name: Tensor(tensors[name]).to(self.device) for name in contents.state}
        self._kept = {name: Tensor(tensors[name]) for name in returned} | self._state
        tensors |= {name: x._resident for name, x in self._state.items() if x._resident}
        self._programs, variants = plan.programs, []
        for use, signature, table in zip(uses, signatures, plan.weights.tables(weights), strict=True):
            kind = StatefulVariant if states_of(signature) else LoadedVariant
            variants.append(kind(*use, contents.parameters, table, self._kept))
        stateful = tuple(x for x in variants if isinstance(x, StatefulVariant))
        self._has_stateful_arguments = bool(stateful)
        self._fast_paths = stateful if len(stateful) == len(variants) else ()
        self._variants = variants

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for fast_path in self._fast_paths:
            if (result := fast_path.take(args, kwargs)) is not NOT_TAKEN:
                return result
        if current_tracer() is not None:
            raise UnsupportedError("compiled code cannot call a loaded function", fix="call it outside")
        self._prepare()
        try:
            named = self._contents.parameters.bind(args, kwargs)
            with self._lock if self._state else nullcontext():
                result, is_exact = self._serve(named)
            is_exact &= not self._has_stateful_arguments
            if is_exact and len(self._fast_paths) < _MOST_FAST_PATHS and len(self._calls_like) < _MOST_KINDS_OF_CALL:
                self._add_fast_paths(Arguments(args, kwargs), named)
            return result
        except Error as error:
            if isinstance(error, ShapeError | ArgumentError | DTypeError) and not isinstance(error, IndexError):
                error.because += ("it was saved for:", *(f"  {line}" for line in self._contents.describe_calls()))
            error.at = error.at or user_line()
            error.__traceback__ = without_machinery(error.__traceback__, False)
            raise

    def repetition(self, *args: Any) -> Repetition | None:
        """Returns a cheaper way to make this stateful call many times, if it is like the state's last one."""
        variants = (x for x in self._fast_paths if isinstance(x, StatefulVariant))
        return next(filter(None, (variant.repetition(args) for variant in variants)), None)

    def _serve(self, named: dict[str, Any]) -> tuple[Any, bool]:
        """Returns the result, and whether the arguments needed no conversion."""
        closest: Mismatch | None = None
        tried: list[LoadedVariant] = []
        for may_convert in (False, True):
            for variant in self._variants:
                try:
                    if variant not in tried:
                        matched = variant.matcher.match(named, may_convert)
                        tried.append(variant)
                        return variant.run(matched), not may_convert
                except Mismatch as mismatch:
                    if (may_convert or variant in tried) and (closest is None or mismatch.progress > closest.progress):
                        closest = mismatch
        assert closest is not None
        raise closest.error(closest.cause, fix=closest.fix) from None

    def _add_fast_paths(self, arguments: Arguments, named: dict[str, Any]) -> None:
        """At the second call of a kind, so that the first is quick, each variant that fits it gets one, in order."""
        if any(isinstance(tree, Constant) and tree.is_object for root in arguments.spec for _, tree in walk(root)):
            return
        self._calls_like[arguments.spec] += 1
        for variant in self._variants if self._calls_like[arguments.spec] == 2 else ():
            with suppress(Mismatch):
                if not (fast_path := variant.fast_path(arguments, variant.matcher.match(named, may_convert=False))):
                    return
                self._fast_paths += (fast_path,)

    def __reduce__(self) -> tuple[Any, ...]:
        document, tensors, attachments = self.container()
        return _unpickled, (document, tensors, self.device, attachments, type(self))

    def __repr__(self) -> str:
        return f"<loaded {self.__name__}>"

    def __str__(self) -> str:
        return "\n".join(self._contents.describe_calls())


def _read(source: ContainerFile | Container, meanwhile: Meanwhile = lambda *_: None) -> Container:
    if isinstance(source, ContainerFile):
        return source.read(meanwhile)
    meanwhile(source.document, source.types, source.attachments)
    return source._replace(tensors=dict(source.tensors))


def _unpickled(
    document: str,
    tensors: dict[str, Array],
    device: str = CPU,
    attachments: Mapping[str, str] | None = None,
    kind: type[LoadedFunction] = LoadedFunction,
) -> LoadedFunction:
    """Arrays that were pickled out of band are read-only, or are still the sender's."""
    owned = {name: x if x.flags.owndata else x.copy() for name, x in tensors.items()}
    return kind(Container(document, owned, attachments or {}), device)
