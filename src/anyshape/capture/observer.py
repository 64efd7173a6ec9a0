"""Watches the frames that run during a trace. It finds the state that they use, and stops what cannot be replayed."""

from __future__ import annotations

import builtins
import inspect
import re
import sys
from abc import ABCMeta
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Sequence
from contextlib import ExitStack, suppress
from contextvars import Context
from functools import partial
from importlib.util import resolve_name
from traceback import clear_frames
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any, TypeVar, get_type_hints

from anyshape.call.library import Frontend, Reading, frontends
from anyshape.capture import allowlist, finalizers
from anyshape.capture.builtins import REFLECTION
from anyshape.capture.origins import Origin, origin_of
from anyshape.capture.other_threads import Exclusion
from anyshape.capture.redirection import Redirection, hidden_names, redirect_from_the_start
from anyshape.capture.state.definitions import has_finalizer
from anyshape.capture.state.discovery import CALL_RESULT, Discovery
from anyshape.capture.state.guards import ArgumentGuard
from anyshape.capture.state.sources import Attribute, Slot
from anyshape.capture.stores import Stores
from anyshape.errors import Error
from anyshape.graph import Tracer
from anyshape.introspect.callers import is_in_print_or_log, is_under_except
from anyshape.introspect.observation import Observation, Retrace, RunEagerly, Signal, current_observation, observation
from anyshape.introspect.rewriting import code_objects, original_code
from anyshape.introspect.summary import ANY_NAME, Summary, summary_of
from anyshape.runtime.guard_table import profile_hook_address
from anyshape.shapes import Symbol, Symbolic, symbols_of
from anyshape.shapes.arguments import sizes_in
from anyshape.support.pytree import leaves_of
from anyshape.system import cpython
from anyshape.system.gc import collector_paused

T = TypeVar("T")

_OURS, _STANDARD, _USER = Origin.OURS, Origin.STANDARD, Origin.USER
_OBSERVED = Origin.USER, Origin.LIBRARY
# Python calls these when an object dies, in whichever frame is running.
_CALLBACKS = frozenset(
    {"WeakKeyDictionary.__init__.<locals>.remove", "WeakValueDictionary.__init__.<locals>.remove"}
    | {"WeakSet.__init__.<locals>._remove", "finalize.__call__"}
)
_OF_PROXIES = re.compile(r"Proxy\b|\b(Torch|Sym)(Numpy)?(Int|Float|Bool)\b|NumpyScalar|[Ss]ymbolic")
_ABOUT_DEFINITIONS = frozenset({
    "register", "__instancecheck__", "__subclasscheck__", "signature", "getfullargspec", "getmembers", "get_type_hints",
})  # fmt: skip
_CLEAN_UP = "__exit__", "__del__"  # Stopping one of these would leave a lock held or a mode set.


class Lessons:
    """What earlier attempts to trace one call have taught."""

    def __init__(self) -> None:
        self.hashes_numbers = False
        self.fixed: set[str] = set()  # These symbols must be plain numbers, since they are keys of a cache.
        self.excluded: set[Hashable] = set()  # Other threads must leave this state alone from the start.


class Observer(Observation):
    def __init__(
        self,
        tracer: Tracer,
        outside: Context,
        on_frontend: Callable[[Frontend], None],
        exclusion: Exclusion,
        apart: Container[int] = (),
        lifted: Collection[Slot] = (),
        lessons: Lessons | None = None,
    ) -> None:
        """`outside` is the context in which the trace was started. The caller must end the exclusion."""
        self._tracer, self._outside, self._on_frontend = tracer, outside, on_frontend
        self._lessons, self._redirection = lessons or Lessons(), Redirection()
        self.state, self._apart = Discovery(apart, lifted, self._redirection.add, on_frontend), apart
        self.arguments: Sequence[Any] = ()  # These are the call's real tensors.
        self.argument_guards: list[ArgumentGuard] = []
        self.tensors_asked: dict[int, Reading] = {}  # A weight's shape and dtype are checked anyway.
        self.stores = Stores(self.state, exclusion, self._lessons.excluded)
        self.compared: set[str] = set()
        self.takes_locks = self.has_unguarded_text = self.uses_numpy = False
        self.has_started = False
        self.signal: BaseException | None = None
        self._refusals: list[Exception] = []
        self._origins: dict[int, tuple[Origin, CodeType]] = {}
        self._summaries: dict[int, Summary] = {}
        self._scopes: set[tuple[int, int]] = set()
        self._nested: set[int] = set()  # A function with one of these codes may have been made during the trace.
        self._entered: dict[int, FunctionType] = {}
        self._allowed: dict[int, object] = {}
        self._standard: set[int] = set()  # These are the ids of the standard library's frames that are observed.
        self._suspended: FrameType | None = None
        self._resume, self._is_logging = ExitStack(), False
        self._unhashed: FrameType | None = None
        self._references: list[Any] | None = None  # These weak references are older than any that the code can make.
        self.is_in_handler, self.asks_for_exception = sys.exception() is not None, False

    def run(self, function: Callable[[], T], roots: Iterable[object]) -> T:
        """Calls the code that is to be traced. It can get hold of the roots without naming them."""
        token = observation.set(self)
        on_call, on_error, on_return, on_native_call = map(
            _signalling, (self._on_call, self._on_error, self._on_return, self._on_native_call)
        )
        # The events are numbered as `PyTrace_CALL` and its kin are.
        handlers = (on_call, None, None, on_return, on_native_call, None, None, None), (None, on_error, *[None] * 6)
        try:
            # A collection would run finalizers and callbacks in the code's frames.
            with self._redirection, collector_paused(makes_all_old=False):
                for root in roots:
                    self.state.reach(root)
                self.has_started = True
                self._finish()
                try:
                    result = cpython.with_hooks(profile_hook_address(), *handlers, function)
                finally:
                    self._refuse_callbacks()
        except Exception as error:
            self._raise_if_spoiled(error)
            raise
        finally:
            self._resume.close()
            observation.reset(token)
            self._suspended = None
        self._raise_if_spoiled()
        return result

    def close(self) -> None:
        """Lets go of all that it found. It is part of several cycles, which only a collection would free."""
        if self.signal:
            clear_frames(self.signal.__traceback__)
        vars(self.state).clear()
        vars(self).clear()

    def weakly_held(self, weights: Iterable[object]) -> str | None:
        """Names something that the code has only by a weak reference, and that a guard would keep alive."""
        state = self.state
        if not state.weak_only:
            return None
        owners = (x.owner for x in state.sources.values() if isinstance(x, Slot))
        held = {*map(id, weights), *self.tensors_asked, *self._entered, *state.sources}
        held.update(id(x) for x in owners if not isinstance(x, type | FunctionType))
        return next((state.paths[x] for x in state.weak_only & held), None)

    def position_of(self, tensor: object) -> int:
        return next(position for position, own in enumerate(self.arguments) if own is tensor)

    @cpython.without_events
    def unobserved(self, function: Callable[[], T]) -> T:
        """Calls a function of ours on real tensors."""
        with ExitStack() as stack:
            for frontend in frontends():
                stack.enter_context(frontend.not_tracing())
            return function()

    def compares_identities(self, frame: FrameType | None) -> bool:
        """Tells whether the nearest frame of the user's has an `is` test that might be between two tensors."""
        while frame and self._origin(frame) is not _USER:
            frame = frame.f_back
        return bool(frame and (summary := self._summaries.get(id(frame.f_code))) and summary.compared)

    def is_in_try(self, frame: FrameType) -> bool:
        """Tells whether the user's frame that called into PyTorch would catch an error from there."""
        while frame.f_back and self._origin(frame) is not _USER:
            frame = frame.f_back
        return is_under_except(frame)

    def note_signal(self, signal: Signal) -> None:
        self.signal = self.signal or signal

    def note_refusal(self, error: Exception) -> None:
        self._refusals.append(error)

    @cpython.without_events
    def note_attribute(self, owner: object, name: object, stores: bool) -> None:
        if type(name) is not str or self._suspended:
            return
        if stores and self.stores.is_state(owner):
            self.stores.note_names([name])
        elif stores:
            self.stores.on_new_objects.add(name)
        self.stores.touched.add(name)
        if name == "__dict__":
            self.state.open(owner)
        elif isinstance(owner, ModuleType):
            self.state.read_chain(vars(owner), [name])
        if name not in self.state.mentioned:
            self.state.mention([name])
        self._finish()

    @cpython.without_events
    def note_all_attributes(self, owner: object) -> None:
        if any(frontend.traced_tensor(owner) is not None for frontend in frontends()):
            raise RunEagerly("the code reads the attributes of a traced tensor")
        self.stores.touched.add(id(getattr(owner, "__dict__", None)))
        self.state.open(owner)
        self._finish()

    def is_logged(self, writer: FrameType) -> bool:
        if self._is_logging:
            return True
        while writer.f_back and self._origin(writer) in (_OURS, Origin.LIBRARY) and not is_in_print_or_log(writer):
            writer = writer.f_back
        self.has_unguarded_text |= (is_logged := is_in_print_or_log(writer))
        return is_logged

    def refuses_hash(self, asker: FrameType) -> bool:
        """Such code goes round its `lru_cache`, and calls the wrapped function. If it does not, it is traced again."""
        code = asker.f_code
        if self._lessons.hashes_numbers or not ("TypeError" in code.co_names and self.state.caches):
            return False
        self._unhashed = asker
        return True

    def _raise_if_spoiled(self, passing: Exception | None = None) -> None:
        if self._unhashed and not self.signal:
            self._lessons.hashes_numbers, self._unhashed = True, None
            self.signal = Retrace()
        for error in self._refusals:
            # A traceback starts at the frame that caught the error.
            catcher = error.__traceback__ and error.__traceback__.tb_frame
            if not self.signal and error is not passing and catcher and self._origin(catcher) is not _OURS:
                self.signal = error
        if self.signal and self.signal is not passing:
            raise self.signal

    def _finish(self, frame: FrameType | None = None) -> None:
        self.state.finish()
        if self.state.can_make_references and self._references is None:
            self._references = finalizers.young_references()
        if self.state.obstacle and not self.signal:
            signal = RunEagerly(self.state.obstacle)
            if not (frame and frame.f_code.co_name in _CLEAN_UP):
                raise signal

    def _origin(self, frame: FrameType) -> Origin:
        code = frame.f_code
        if (known := self._origins.get(id(code))) is None:
            known = self._origins[id(code)] = origin_of(frame.f_globals.get("__name__")), code
        return known[0]

    def _is_observed(self, frame: FrameType | None) -> bool:
        return frame is not None and (self._origin(frame) in _OBSERVED or id(frame) in self._standard)

    def _on_call(self, frame: FrameType, _: object) -> None:
        if self._suspended or (origin := self._origin(frame)) is _OURS:
            return
        if origin is Origin.MACHINERY:
            return self._on_machinery(frame) if frame.f_code.co_name in _ABOUT_DEFINITIONS else None
        if origin is Origin.IMPORTING:
            return self._suspend(frame) if frame.f_code.co_name != "_handle_fromlist" else None
        if origin not in _OBSERVED and (not self._is_observed(frame.f_back) or frame.f_code.co_qualname in _CALLBACKS):
            return
        if origin is Origin.LOGGING:
            self._suspended, self._is_logging = frame, True
            return
        function = cpython.function_of(frame)
        if id(function) in self.state.caches:
            if self.state.is_miss(function) and frame.f_back is not self._unhashed:
                return self._fill_cache(frame)
            self._unhashed = None
        if frame.f_code.co_name == "__init__" and frame.f_code.co_argcount:
            self._refuse_finalizer(frame.f_locals.get(frame.f_code.co_varnames[0]))
        if origin is _STANDARD:
            self._standard.add(id(frame))
        if id(function) not in self._entered:
            self._enter(frame, function, origin)
        summary = self._summaries[id(frame.f_code)]
        if (summary.stored_on or summary.stores_items) and frame.f_code.co_name not in _CLEAN_UP:
            self.stores.note_call(frame, summary, origin)
        elif summary.stored_on:
            self.stores.names.update(*summary.stored_on.values())
        if summary.is_reflective or summary.opened:
            self._reflect(frame, summary)
        if self.signal or self._refusals:
            self._stop_if_spoiled(frame)

    def _on_machinery(self, frame: FrameType) -> None:
        """These few functions answer from what Python keeps about a class or a function."""
        if not self._is_observed(frame.f_back):
            return
        code, variables = frame.f_code, frame.f_locals
        if code is ABCMeta.register.__code__:
            raise RunEagerly("the code registers a class with an abstract class", is_once=True)
        if code is ABCMeta.__instancecheck__.__code__:
            self.state.note_subclass_test(variables["instance"].__class__, variables["cls"])
        elif code is ABCMeta.__subclasscheck__.__code__:
            self.state.note_subclass_test(variables["subclass"], variables["cls"])
        elif code is inspect.getmembers.__code__:
            raise RunEagerly("the code calls inspect.getmembers")
        elif code is get_type_hints.__code__:
            self.state.mention(["__annotations__"])
            self._finish(frame)
        elif frame.f_globals is vars(inspect):
            self.state.read_signature(variables[code.co_varnames[0]])
            self._finish(frame)

    def _refuse_finalizer(self, new: object) -> None:
        """Its `__del__` would run once for each trace, as well as for each call."""
        if has_finalizer(type(new)) and not self.state.has_reached(new) and id(new) not in self._apart:
            cpython.skip_finalizer(new)
            raise RunEagerly(f"the code makes a {type(new).__name__}, which has a `__del__`")

    def _refuse_callbacks(self) -> None:
        """A replay would make no such weak reference, and the trace's own must not fire. Making one gives no event."""
        if self._references is None:
            return
        older, existing = set(map(id, self._references)), self.state.existing()
        for reference in finalizers.young_references():
            target = finalizers.behind(callback := cpython.callback_of(reference))
            code = original_code(target.__code__) if type(target) is FunctionType else None
            is_own = id(target) in existing or id(code) in self._nested  # Or else another thread has made it.
            if id(reference) not in older and is_own and finalizers.is_users(callback):
                cpython.skip_callback(reference)
                self.note_signal(RunEagerly("the code makes a weak reference with a callback", is_once=True))

    def _stop_if_spoiled(self, frame: FrameType) -> None:
        """Code that has swallowed a signal or a refusal must not go on. Handlers and clean-up may finish."""
        may_clean_up = frame.f_code.co_name in _CLEAN_UP or frame.f_code.co_flags & inspect.CO_GENERATOR
        if sys.exception() is None and not (may_clean_up or self._unhashed):
            try:
                self._raise_if_spoiled()
            except Exception:
                raise Signal from None
            self._refusals.clear()

    def _enter(self, frame: FrameType, function: FunctionType, origin: Origin) -> None:
        state, code = self.state, original_code(frame.f_code)
        summary = self._summaries[id(frame.f_code)] = summary_of(code, id(code))
        self._entered[id(function)] = function
        if is_new := (id(code), id(function.__globals__)) not in self._scopes:
            self._scopes.add((id(code), id(function.__globals__)))
            self._nested.update(id(inner) for inner in code.co_consts if type(inner) is CodeType)
            state.note_nested(summary.nested)
            if origin is _USER:
                self.compared |= summary.compared | {"id"}.intersection(code.co_names)
            self._read_globals(function.__globals__, summary)
            state.mention(summary.names, summary.appended)
            state.read_runs(summary.runs)
        if id(function) in state.paths or id(code) not in self._nested:
            if origin is _USER and code is frame.f_code and hidden_names(function):
                self._redirect_next_time(function)
            self._read_closure(function, code)
        self._finish(frame)
        if origin is _USER and "__context__" in code.co_names:
            self._note_question_of_exception(frame)
        if is_new:
            self.stores.note_function(code, summary, origin is _USER and code.co_name not in _CLEAN_UP)

    def _read_globals(self, scope: dict[str, Any], summary: Summary) -> None:
        for chain in sorted(summary.chains):
            self.state.read_chain(scope, *chain)
            if chain.names[0] not in scope:
                self.state.read_chain(vars(builtins), *chain)
        for name, level, imported in summary.imports:
            with suppress(ImportError):
                name = resolve_name("." * level + name, scope.get("__package__"))
            if module := sys.modules.get(name):
                for one in imported:
                    self.state.read_chain(vars(module), [one])
                if not imported:
                    self.state.reach(module)
                    self.state.reach(sys.modules.get(name.partition(".")[0]))

    def _read_closure(self, function: FunctionType, code: CodeType) -> None:
        if id(function) not in self.state.paths:
            self.state.reach(function, function.__name__)
        for name in cpython.FUNCTION_FIELDS:  # A notebook's reload replaces these.
            self.state.read_attribute(function, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
            slot = Attribute(cell, "cell_contents", name, cpython.CELL_CONTENTS)
            may_be_log = isinstance(slot.contents[0], list | dict)
            summaries = [summary_of(x, id(x)) for x in code_objects(code)] if may_be_log else []
            self.state.note_nested({name for summary in summaries for name in summary.nested})
            is_read = not may_be_log or any(name in summary.locals_read for summary in summaries)
            self.state.add_slot(slot, is_appended=not is_read)

    def _redirect_next_time(self, function: FunctionType) -> None:
        if id(original_code(function.__code__)) not in self._nested and redirect_from_the_start(function):
            raise Retrace
        raise RunEagerly(f"the builtins that `{function.__name__}` calls cannot be observed")

    def _reflect(self, frame: FrameType, summary: Summary) -> None:
        variables = frame.f_locals
        if summary.is_reflective:
            names = [value for value in variables.values() if type(value) is str]
            self.state.mention(names)
            if frame.f_code.co_name in ("__setattr__", "__delattr__") or summary.stores_items:
                self.stores.names.update(names)
        for name in summary.opened:
            code = frame.f_code
            if name in variables and name in (*code.co_varnames[: code.co_argcount], *code.co_freevars):
                self.stores.touched.add(id(getattr(variables[name], "__dict__", None)))
                self.state.open(variables[name])
            else:
                self.stores.names.add(ANY_NAME)
                self.state.open_all()
        self._finish(frame)

    def _on_return(self, frame: FrameType, result: object) -> None:
        if self._suspended:
            return self._end_suspension(frame, result) if frame is self._suspended else None
        if (summary := self._summaries.get(id(frame.f_code))) is None:
            return
        if self._origin(frame) is _STANDARD:
            if id(frame) not in self._standard:
                return
            self._standard.remove(id(frame))
        if summary.stores_items:
            self.stores.touched.update(map(id, frame.f_locals.values()))
        if (callers := self._summaries.get(id(frame.f_back and frame.f_back.f_code))) and callers.stores_items:
            self.stores.touched.add(id(result))
        if summary.is_reflective:
            self._reflect(frame, summary)

    def _on_error(self, frame: FrameType, raised: tuple[type, BaseException, TracebackType | None]) -> None:
        """No handler may get an error that eager's would differ from: one of ours, or C code's refusal of a proxy."""
        _, error, traceback = raised
        if not isinstance(error, TypeError | RuntimeError | ValueError) or self._unhashed or self._suspended:
            return
        while traceback and traceback.tb_next:
            traceback = traceback.tb_next
        source = traceback.tb_frame if traceback else frame
        is_about_number = self._origin(source) not in (_USER, _OURS) and any(
            isinstance(value, Symbolic) for value in source.f_locals.values()
        )
        if self._origin(frame) is _USER and (
            isinstance(error, Error) or is_about_number or _OF_PROXIES.search(str(error))
        ):
            self._refusals.append(error)

    def _on_native_call(self, frame: FrameType, function: Any) -> None:
        if self._suspended or id(function) in self._allowed or not self._is_observed(frame):
            return
        if id(function) in REFLECTION:
            self._redirect_next_time(cpython.function_of(frame))
        if function is __import__:
            self.state.reach(sys.modules)
            self._finish()
        if function is sys.exc_info or function is sys.exception:
            return self._note_question_of_exception(frame)
        if function is globals:
            self.stores.touched.add(id(frame.f_globals))
            self.state.reach(frame.f_globals)
            return self._finish()
        owner, readings = allowlist.owner_of(function), allowlist.readings_of_call(function)
        for frontend in frontends() if readings is None else ():
            if readings is None and (readings := frontend.readings_of(function)) is not None:
                self._on_frontend(frontend)
        if readings is None:
            raise RunEagerly(f"the code calls {allowlist.name_of(function).removeprefix('builtins.')}")
        self.state.add_readings(readings)
        self.takes_locks |= isinstance(owner, allowlist.LOCKS)
        if owner is None and allowlist.may_change_arguments(function):
            self.stores.exclude((), map(id, frame.f_locals.values()))
            self.stores.touched.update(frame.f_code.co_names, map(id, frame.f_locals.values()))
        elif owner is None:
            self._allowed[id(function)] = function
        elif function.__name__ not in ("get", "items", "keys", "values", "copy", "index", "count"):
            if function.__name__ in allowlist.CHANGING_METHODS and self._origin(frame) is not Origin.LIBRARY:
                self.stores.exclude((), [id(owner)])
            self.stores.touched.add(id(owner))

    def _note_question_of_exception(self, frame: FrameType) -> None:
        if frame.f_globals.get("__name__") != "contextlib":  # It asks only in order to chain a new exception.
            self.asks_for_exception = True
            if self.is_in_handler:
                raise RunEagerly("the code can read the exception that its caller is handling")

    def _fill_cache(self, frame: FrameType) -> None:
        """A cache keeps its result for every later caller, so the function runs for real, on real arguments."""
        given = leaves_of(list(frame.f_locals.values()))
        numbers: list[Any] = [x.expression for x in given if isinstance(x, Symbolic)]
        symbols: frozenset[Symbol] = symbols_of(*sizes_in(tuple(numbers)))
        is_traced = any(own.traced_tensor(x) is not None for own in frontends() for x in given)
        if is_traced or self._tracer.written or not symbols <= self._tracer.environment.examples.keys():
            raise RunEagerly(f"the code fills the cache of `{frame.f_code.co_name}`", is_once=not is_traced)
        if numbers:
            if self._lessons.fixed.issuperset(map(str, symbols)):
                raise RunEagerly(f"the code fills the cache of `{frame.f_code.co_name}`")
            self._lessons.fixed.update(map(str, symbols))
            raise Retrace
        self._suspend(frame)

    def _suspend(self, frame: FrameType) -> None:
        for frontend in frontends():
            self._resume.enter_context(frontend.outside_tracing())
        cpython.enter_context(context := self._outside.copy())
        self._resume.callback(cpython.exit_context, context)
        self._resume.callback(self._note_outside_changes, self.state.fingerprints())
        self._suspended = frame

    def _note_outside_changes(self, before: dict[Hashable, list[int]]) -> None:
        self.stores.changed_outside.update(key for key, now in self.state.fingerprints().items() if now != before[key])

    def _end_suspension(self, frame: FrameType, result: object) -> None:
        self._resume.close()
        was_logging, caller, code = self._is_logging, frame.f_back, frame.f_code
        self._suspended, self._is_logging = None, False
        if caller is None or not self._is_observed(caller):
            return
        if was_logging and isinstance(result, int):  # The code asks whether a level is on, and may branch on that.
            given = [frame.f_locals[name] for name in code.co_varnames[: code.co_argcount]]
            read = partial(cpython.function_of(frame), *given)
            self.state.add_readings([Reading(f"the answer of `{code.co_name}` for {given}", read)])
        if not was_logging and (summary := self._summaries.get(id(caller.f_code))):
            self._read_globals(caller.f_globals, summary)  # It may have imported a module.
        self.state.reach(result, f"{code.co_name}()", CALL_RESULT)
        self._finish()


def _signalling(handler: Callable[[FrameType, Any], None]) -> Callable[[FrameType, Any], None]:
    """Looking into an object can run its own code, whose errors must not be taken for those of the traced code."""

    def handle(frame: FrameType, detail: Any) -> None:
        try:
            handler(frame, detail)
        except Exception as error:
            raise RunEagerly(f"looking at its state raised {error!r}") from error

    return handle


def current_observer() -> Observer | None:
    found = current_observation()
    return found if isinstance(found, Observer) else None
