"""A compiled function: runs each call as a program if it can, and otherwise in Python, with its modules compiled."""

from __future__ import annotations

import functools
import logging
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from operator import sub
from threading import get_ident
from time import perf_counter
from typing import TYPE_CHECKING, Any

from anyshape.backends.llvm.toolchain import IMPORTING
from anyshape.call.arguments import Arguments
from anyshape.call.fast_path import NOT_TAKEN
from anyshape.call.library import COMPILED_ATTRIBUTE, Frontend, frontends
from anyshape.capture.recorder import NewStatefulKind, Recorder
from anyshape.errors import ArgumentError, Error, UnsupportedError
from anyshape.graph import current_tracer
from anyshape.introspect.frames import user_line, without_machinery
from anyshape.jit.claims import PythonRun
from anyshape.jit.fallbacks import fallbacks_in
from anyshape.jit.history import History
from anyshape.jit.options import Options
from anyshape.jit.outer_calls import OuterCalls
from anyshape.jit.parts import Family, Parts
from anyshape.jit.uncompiled import Uncompiled, may_stand_in
from anyshape.jit.variant import Variant
from anyshape.jit.variants import Variants
from anyshape.runtime import Program
from anyshape.shapes.profiling import Observations
from anyshape.support.journal import Journal, start_pass

if TYPE_CHECKING:
    from anyshape.jit.report import Report

logger = logging.getLogger(__name__)

_is_split: ContextVar[bool] = ContextVar("anyshape_is_split", default=False)
_STEADY_CALLS = 32  # After this many alike ran in Python, as many more go there without a look at their arguments.


def compiled_function_of(compiled: object, caller: str) -> CompiledFunction:
    """Returns the function behind what `compile` returned, which may be a module or have become a method."""
    function = compiled.__func__ if isinstance(compiled, types.MethodType) else compiled
    function = getattr(type(function), COMPILED_ATTRIBUTE, function)
    if not isinstance(function, CompiledFunction):
        kind = type(compiled).__name__
        raise ArgumentError(f"{caller} takes what compile returned, not a plain {kind}", fix="compile it, and call it")
    return function


def _last_pass(journal: Journal) -> ExitStack:
    """Python takes the results of the operators that a trace or a program has already run for this call."""
    start_pass()
    journal.is_last_pass, stack = True, ExitStack()
    for frontend in frontends() if journal.runs else ():
        stack.enter_context(frontend.repeating())
    return stack


class CompiledFunction:
    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        owner: Frontend | None = None,
        whole: CompiledFunction | None = None,
    ) -> None:
        """`owner` is a front end that the function needs whatever its arguments are. It may be a part of a `whole`."""
        functools.update_wrapper(self, function, updated=())
        self._function, self._options, self._owner = function, options, owner
        self._name: str = getattr(self, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]
        self._whole = whole and weakref.ref(whole)  # A cycle would keep the weights until a collection.
        self._family: Family
        self._start(whole._family if whole else Family(History(self._name)))

    def _start(self, family: Family) -> None:
        self._family, self.eager_calls = family, 0
        part = self._name if self._whole else None
        self._variants = Variants(self._function, self._name, self._options, self._owner, family, part)
        self.outer_calls = OuterCalls(self._variants)
        self._parts: Parts[CompiledFunction] | None = None
        self._steady: Uncompiled | None = None
        self._steady_calls = 0

    @property
    def programs(self) -> list[Program]:
        """The native programs built so far, with those of the modules that its split calls reach."""
        return list(self._family.programs.values())

    @property
    def fallbacks(self) -> list[str]:
        """The operators that PyTorch runs for these programs, because we lack them."""
        return list(dict.fromkeys(name for program in self.programs for name in fallbacks_in(program.graph)))

    def explain(self) -> Report:
        """Reports each program, what it serves and why it was compiled. Print it, or call its `to_html(path)`."""
        with IMPORTING:
            from anyshape.jit.report import build_report

        with self._family.lock:
            return build_report(self._family.history, self.programs, self._options.shapes, self.fallbacks)

    @contextmanager
    def profiling(self) -> Iterator[None]:
        """Calls that are made meanwhile, on any thread, time each kernel for the report."""
        with (family := self._family).lock:
            family.profilers += 1
            for function in self, *(self.parts if self._whole or self._parts else ()):
                function._variants.fast_paths = ()
        try:
            yield
        finally:
            with family.lock:
                family.profilers -= 1

    @contextmanager
    def paused(self) -> Iterator[tuple[list[Variant], Recorder, list[str]]]:
        """Gives its variants, the means to trace more, and why calls cannot be whole. Nothing compiles meanwhile."""
        with self._family.lock:
            yield list(self._variants), self._variants.recorder, self._variants.obstacles()

    def reset(self) -> None:
        """Forgets every trace, program and prepacked weight, and all that was learned about shapes."""
        with (old := self._family).lock:
            self._whole = None
            self._start(Family(History(self._name), old.lock))

    @property
    def parts(self) -> Parts[CompiledFunction]:
        if whole := self._whole and self._whole():
            return whole.parts
        if self._parts is None:
            own = self._options
            options = Options(max_programs=own.max_programs, strict=own.strict, precision=own.precision)
            weak, owner, submodules = weakref.ref(self), self._owner, getattr(self._function, "submodules", frozenset)
            self._parts = Parts(lambda call: CompiledFunction(call, options, owner, weak()), submodules)
        return self._parts

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for fast_path in self._variants.fast_paths:
            if (result := fast_path.take(args, kwargs)) is not NOT_TAKEN:
                return result
        if current_tracer() is not None:  # Inside another compiled function, this one is part of its graph.
            return self._function(*args, **kwargs)
        try:
            with Journal() as journal:
                if type(result := self._serve(args, kwargs)) is not Uncompiled:
                    return result
                with _last_pass(journal):
                    return self._run_in_python(args, kwargs, result)
        except Exception as error:
            if isinstance(error, Error) and (error.at is None or error.at.is_in_library):
                error.at = user_line() or error.at
            if not logger.isEnabledFor(logging.INFO):
                error.__traceback__ = without_machinery(error.__traceback__, not isinstance(error, Error))
            raise

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        module: object = sys.modules.get(self.__module__)
        if functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is self:
            return name  # As a decorator, it has taken the name by which the function would be found.
        return CompiledFunction, (self._function, self._options, self._owner)

    def __repr__(self) -> str:
        return f"<compiled {self._function!r}>"

    def _serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the result of a program, or else an `Uncompiled`."""
        if self._steady and self._steady_calls > _STEADY_CALLS:  # Under a mode, its parts would be eager too.
            self._steady_calls = (self._steady_calls + 1) % (2 * _STEADY_CALLS) or _STEADY_CALLS
            return self._steady
        for frontend in frontends():
            if mode := frontend.unfollowed():
                return Uncompiled(f"it is called under {mode}")
        while True:
            try:
                result = self._variants.serve(args, kwargs)
                break
            except NewStatefulKind:
                pass
        is_steady = type(result) is Uncompiled and result.refusal and not result.has_failed and not any(self._variants)
        self._steady, self._steady_calls = (result, self._steady_calls + 1) if is_steady else (None, 0)
        return result

    def _run_in_python(self, args: tuple[Any, ...], kwargs: dict[str, Any], how: Uncompiled) -> Any:
        if self._options.strict and not (how.should_profile or how.is_bail_out or how.follows):
            raise UnsupportedError(f"this call cannot be one program, because {how}", fix="leave out strict=True")
        family, start, is_counted, parts = self._family, perf_counter(), True, self.parts
        before = parts.tally()
        if not (how.has_failed or how.should_profile):
            self._warn(how)
        running = PythonRun(get_ident(), family.reach, how.follows, how.has_failed)
        try:
            running.start()
            result = self._run_observed(args, kwargs) if how.should_profile else self._run(args, kwargs, how)
        except BaseException as error:
            if how.has_failed:  # The call itself is wrong, and so says nothing about the next.
                is_counted = False
                self._variants.forgive(how)
            if how.error and may_stand_in(how.error, error):
                raise how.error from None
            for note in how.notes:
                error.add_note(note)
            raise
        finally:
            running.end()
            if how.refusal and how.has_failed:
                how.refusal.tested_by = None
            how.error = None  # Its traceback holds the frames that hold `how`.
            if is_counted:
                self.eager_calls += 1
                seconds, native, eager = map(sub, parts.tally(), before)
                family.history.note_eager_call(start, str(how), how.is_bail_out, native > 0, self._variants.part)
                if how.refusal and how.may_split:
                    how.refusal.note_split(seconds, native, eager)
        if how.has_failed:
            self._warn(how)
        return result

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], how: Uncompiled) -> Any:
        if not (how.may_split or _is_split.get()):
            return self._function(*args, **kwargs)
        with self.splitting(how.may_split):
            return self._function(*args, **kwargs)

    @contextmanager
    def splitting(self, is_on: bool = True) -> Iterator[None]:
        """While it is on, each module that this thread calls is compiled as a part of this function."""
        parts = self.parts if is_on else None
        with ExitStack() as stack:
            stack.callback(_is_split.reset, _is_split.set(is_on))
            for frontend in frontends():
                stack.enter_context(frontend.splitting(parts))
            yield
        if parts and not self._whole:
            parts.is_first_call = False

    def _warn(self, how: Uncompiled) -> None:
        if not (self._family.has_warned or how.is_quiet):
            self._family.has_warned = True
            message = f"anyshape runs {self._name} uncompiled for this call and others like it: {how}"
            message += ". Any modules that it calls are compiled one by one" * how.may_split
            warnings.warn_explicit(message, RuntimeWarning, *(user_line() or ("<unknown>", 0)))

    def _run_observed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = Arguments(args, kwargs, self._variants.recorder.stateful_kinds)
        run, observations = arguments.shapes(arguments.names(self._function)), Observations()
        with observations.active(), self.splitting(is_on=False), ExitStack() as stack:
            for frontend in frontends():
                stack.enter_context(frontend.observing())
            result = self._function(*args, **kwargs)
        with self._family.lock:
            self._variants.shapes.note_uncompiled_call(run, observations)
        return result
