"""`load`: a saved file as a function. It has no Python to fall back on, so a call that no trace serves is an error."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from anyshape.archive import Container, ContainerFile
from anyshape.call.arguments import Arguments
from anyshape.call.fast_path import NOT_TAKEN, FastPath
from anyshape.call.tree import Constant, leaves_in, walk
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
from anyshape.saved.coercion import Mismatch
from anyshape.saved.plan import Plan, PlanBuilder, uses_of
from anyshape.saved.variant import LoadedVariant
from anyshape.support.timing import stage, timed_compilation
from anyshape.system.forking import process_lock
from anyshape.tensor import Array, Tensor, TensorType
from anyshape.tensor.options import CPU

_MOST_FAST_PATHS, _MOST_KINDS_OF_CALL = 8, 64


def load(path: str | os.PathLike[str], /, *, device: Any = CPU) -> LoadedFunction:
    """Verify a file that `save` wrote, and compile it for this machine. It needs no PyTorch, and runs no Python.

    It runs on the device, such as "cuda", wherever it was traced. Its results go to where its arguments came from.
    """
    require_path(path, "load(path)")
    with naming_the_file(path):
        return LoadedFunction(ContainerFile(os.path.expanduser(path)), str(device))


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
        """The weights of a file are let go once they are prepacked. It is read again if they are asked for."""
        self._source, self._lock = source, process_lock()
        self.device = CPU if device.partition(":")[0] == CPU else device_named(device).name
        self.fallbacks: list[str] = []
        self._fast_paths: tuple[FastPath, ...] = ()
        self._calls_like: Counter[Hashable] = Counter()
        with timed_compilation("loading"):
            builder = PlanBuilder(self.device)
            with stage("reading and verifying"):
                container = self._read(builder.verify)
            self.attachments = container.attachments
            try:
                self._start(builder.finish(), container.tensors)
            except Exception as error:
                if isinstance(error, OSError | MemoryError | UnsupportedError | SettingError | DeviceError):
                    raise
                cause = error.cause if isinstance(error, Error) else repr(error)
                raise ArchiveError(f"its graph cannot be compiled: {cause}") from error

    def container(self) -> Container:
        """Returns what a file would hold, with the state as it is now."""
        with naming_the_file(getattr(self._source, "path", "the program"), "cannot read the weights again from"):
            container = self._read()
        with self._lock:
            container.tensors.update((name, x.to(CPU, copy=True).numpy()) for name, x in self._state.items())
        return container

    def _read(self, meanwhile: Callable[[str, dict[str, TensorType]], None] = lambda *_: None) -> Container:
        if isinstance(source := self._source, ContainerFile):
            return source.read(meanwhile)
        meanwhile(source.document, source.types)
        return source._replace(tensors=dict(source.tensors))

    def _start(self, plan: Plan, tensors: dict[str, Any]) -> None:
        contents = self._contents = plan.contents
        self.programs = plan.programs
        self.__name__ = contents.name
        self._state = {name: Tensor(tensors[name]).to(self.device) for name in contents.state}
        uses = uses_of(contents, plan.programs)
        returned = (
            leaf.which for trace, *_ in uses for leaf in leaves_in(trace.signature.result) if leaf.kind == "tensor"
        )
        kept = {name: Tensor(tensors[name]) for name in returned} | self._state
        tensors |= {name: x._resident for name, x in self._state.items() if x._resident}
        pairs = zip(uses, plan.weights.tables(tensors), strict=True)
        self._variants = [LoadedVariant(*use, contents.parameters, table, kept) for use, table in pairs]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for fast_path in self._fast_paths:
            if (result := fast_path.take(args, kwargs)) is not NOT_TAKEN:
                return result
        if current_tracer() is not None:
            raise UnsupportedError("compiled code cannot call a loaded function", fix="call it outside")
        try:
            named = self._contents.parameters.bind(args, kwargs)
            with self._lock if self._state else nullcontext():
                result, is_exact = self._serve(named)
            if is_exact and len(self._fast_paths) < _MOST_FAST_PATHS and len(self._calls_like) < _MOST_KINDS_OF_CALL:
                self._add_fast_paths(Arguments(args, kwargs), named)
            return result
        except Error as error:
            if isinstance(error, ShapeError | ArgumentError | DTypeError) and not isinstance(error, IndexError):
                error.because += ("it was saved for:", *(f"  {line}" for line in self._contents.describe_calls()))
            error.at = error.at or user_line()
            error.__traceback__ = without_machinery(error.__traceback__, False)
            raise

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
