"""Runs the user's Python on tensors without data, and keeps what is needed to do without it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any

from anyshape.call.arguments import Arguments, is_plain_object
from anyshape.call.library import Frontend, frontends
from anyshape.call.tree import Constant, Node, Tree, walk
from anyshape.capture.attempt import Attempt, Settings
from anyshape.capture.examples import Example
from anyshape.capture.outcomes import Abandoned, Captured, NewStatefulKinds
from anyshape.capture.shape_policy import ShapePolicy
from anyshape.capture.state.sources import Slot
from anyshape.capture.state.stateful_arguments import may_become_stateful
from anyshape.errors import ConstraintViolationError, DataDependentError, ShapeError
from anyshape.graph.aliases import NeedsStrides
from anyshape.introspect.observation import Retrace, RunEagerly, Signal

_MOST_ATTEMPTS = 32
_LARGEST_IN_A_BATCH = 1 << 16


class NewStatefulKind(Exception):
    """An argument has turned out to be stateful, or another thread has changed one, so the call must start again."""


@dataclass
class Recorder:
    function: Callable[..., Any]
    owner: Frontend | None  # The function needs this front end whatever its arguments are.
    shapes: ShapePolicy
    padding: str | int | None = None
    speculates: bool = True
    reorder: Callable[[Tree], Tree] | None = None  # It changes the spec from which the code's arguments are built.
    to_lift: dict[Hashable, Slot] = field(default_factory=dict)
    set_from_outside: dict[Hashable, Slot] = field(default_factory=dict)  # These are lifted too, except for a file.
    stateful_kinds: set[type] = field(default_factory=set)
    first_stateful: Example | None = None  # A file's new states begin as the stateful arguments of this call did.
    _set_under_lock: set[Hashable] = field(default_factory=set)
    _changed_names: set[Hashable] = field(default_factory=set)  # Other threads had to leave this state alone.
    _first_of_kind: dict[type, weakref.ref[Any]] = field(default_factory=dict)

    def record(self, arguments: Arguments, is_for_file: bool = False) -> Captured:
        """Traces a call, and tries again where a trace shows that the code needs more than it was given."""
        objects = [tree.value for tree in _subtrees(arguments) if isinstance(tree, Constant) and tree.is_object]
        self._learn_stateful_kinds(() if is_for_file else filter(self._is_known_by_structure, objects))
        settings = Settings(
            self.function,
            self.owner,
            self.shapes,
            self.padding,
            self.speculates,
            is_for_file,
            self._set_under_lock,
            self.reorder,
        )
        settings.lessons.excluded |= self._changed_names
        has_lifted = has_waited = False
        for attempts in range(_MOST_ATTEMPTS, -1, -1):
            slots = self.to_lift | ({} if is_for_file else self.set_from_outside)
            attempt = Attempt(settings, arguments, slots.values())
            try:
                captured = copy_context().run(attempt.run)
            except NewStatefulKinds as found:
                self._learn_stateful_kinds(found.objects)
                settings.copies_may_escape = True  # Its kind is stateful already, and yet it was copied.
                continue
            except Abandoned as abandoned:
                if not (attempts and _learn_from(abandoned, settings, bool(arguments.numbers or slots))):
                    raise
                continue
            finally:
                arguments.lift(())
                attempt.close()
                self._changed_names.update(x for x in settings.lessons.excluded if type(x) is str)
            self._forget_slots(attempt.unreached)
            is_news = not captured.rebound.keys() <= self.to_lift.keys()
            for slot in (*captured.rebound.values(), *captured.lifted):
                slot.contents = _outline(slot.contents)  # Each call reads it anew, so its tensors need not stay alive.
            self.to_lift |= captured.rebound
            if is_news and not has_lifted:  # A second trace costs less than a program for one call.
                has_lifted = True
            elif attempt.is_out_of_date and not has_waited:  # An import or a cache has changed what it read.
                has_waited = True
            else:
                self._set_under_lock |= attempt.set_under_lock
                if captured.is_speculated and sum(map(math.prod, captured.example.shapes)) <= _LARGEST_IN_A_BATCH:
                    captured.example = captured.example.with_data(arguments)  # `save` can take this branch again.
                if self.first_stateful is None and any(x.target.kind != "state" for x in captured.signature.mutations):
                    self.first_stateful = captured.example.with_states(arguments) if arguments.objects else None
                return captured
        raise Abandoned(RunEagerly("each trace of it needed another"))

    def keep_slots(self, identities: Container[Hashable]) -> None:
        """Forgets the other slots, each of which holds its owner."""
        self.to_lift = {key: slot for key, slot in self.to_lift.copy().items() if key in identities}
        self.set_from_outside = {key: slot for key, slot in self.set_from_outside.copy().items() if key in identities}

    def _forget_slots(self, identities: Iterable[Hashable]) -> None:
        for identity in identities:
            self.to_lift.pop(identity, None)
            self.set_from_outside.pop(identity, None)

    def _is_known_by_structure(self, value: object) -> bool:
        """An object that may hold weights is known by its identity, until a second one of its class is passed."""
        if any(frontend.is_stateful(value) for frontend in frontends()):
            return is_plain_object(value) or may_become_stateful(value)
        if not is_plain_object(value, may_be_callable=True) or any(own.is_model(value) for own in frontends()):
            return False
        if self._first_of_kind.setdefault(type(value), weakref.ref(value))() is not value:
            return True
        is_self = hasattr(type(value), getattr(self.function, "__name__", ""))
        return not is_self and _is_batch(value)

    def _learn_stateful_kinds(self, objects: Iterable[object]) -> None:
        if kinds := set(map(type, objects)) - self.stateful_kinds:
            self.stateful_kinds |= kinds
            raise NewStatefulKind


def _outline(value: Any) -> Any:
    """Keeps only the nesting of sequences, and what is None."""
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_outline, value))
    return None if value is None else True


def _is_batch(value: object) -> bool:
    """Tells whether an object holds tensors, and none that is worth prepacking."""
    parts = Arguments((value,), {}, {type(value)})
    others = (tree.value for tree in _subtrees(parts) if isinstance(tree, Constant))
    pairs = zip(parts.frontends, parts.tensors, strict=True)
    has_weights = any(own.is_weight(x) or math.prod(x.shape) > _LARGEST_IN_A_BATCH for own, x in pairs)
    return bool(parts.tensors) and not has_weights and not any(own.is_model(x) for x in others for own in frontends())


def _subtrees(arguments: Arguments) -> Iterator[Tree]:
    return (tree for _, tree in walk(Node(tuple, arguments.spec)))


def _learn_from(abandoned: Abandoned, settings: Settings, has_numbers: bool) -> bool:
    """Returns whether another attempt may do better, and changes the settings for it."""
    cause = abandoned.cause
    if isinstance(cause, NeedsStrides):
        if settings.knows_strides:
            abandoned.cause = RunEagerly(f"what {cause} does depends on strides that cannot be told")
            return False
        settings.knows_strides = True
        return True
    if isinstance(cause, Signal | ShapeError | DataDependentError | ConstraintViolationError):
        return isinstance(cause, Retrace)
    may_help = has_numbers and abandoned.has_started and not settings.fixes_numbers
    settings.fixes_numbers = True  # Some library may accept only a real int or float.
    return may_help
