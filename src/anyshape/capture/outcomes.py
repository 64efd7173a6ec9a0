"""What an attempt to trace a call can end in."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from anyshape.call.signature import CallSignature
from anyshape.call.tree import Tree
from anyshape.capture.examples import Example
from anyshape.capture.state.guards import ArgumentGuards, StateGuards
from anyshape.capture.state.sources import Slot, Source
from anyshape.errors import DataDependentError, UnsupportedError
from anyshape.graph import Value
from anyshape.graph.flow import Flow
from anyshape.introspect.observation import Signal
from anyshape.runtime import Weight
from anyshape.shapes import Symbol
from anyshape.shapes.size_classes import Run


@dataclass
class Captured:
    """The outcome of one trace. What the code did to Python's state has been undone, and each call does it again."""

    signature: CallSignature
    weights: list[Weight]
    written: list[Source]  # The signature's mutations of state refer to these.
    lifted: list[Slot]  # These supply the signature's lifted state.
    state_guards: StateGuards  # They cover the state that the code started from, apart from what is lifted.
    argument_guards: ArgumentGuards
    rebound: dict[Hashable, Slot]  # The next trace should lift these slots.
    run: Run  # These are the shapes that the trace saw.
    own_checks: int  # This many of the first checks come from the marks and the policy.
    example: Example
    state: frozenset[int]  # These are the ids of all that the code could reach without its stateful arguments.
    shared_objects: dict[int, int]  # It could reach these nodes of its stateful arguments that way too.
    leaves: dict[Value, int]  # The arguments that need gradients have these positions among the call's tensors.
    flow: Flow
    sizes: Mapping[Symbol, int]  # These are the values that the symbols had in the traced call.
    views: list[tuple[Value, Tree]]  # These results need gradients, and are views of other tensors.
    is_speculated: bool
    changed: frozenset[int]  # These are the ids of the containers that the code changes.


@dataclass(eq=False)
class Abandoned(Exception):
    """The trace cannot be kept. Its cause is a signal, a refusal, or any error that the code raised."""

    cause: BaseException
    state_guards: StateGuards | None = None  # While these hold, another trace would start in the same way.
    has_started: bool = False  # If not, the arguments themselves were refused.
    is_conditional: bool = False  # If so, a call with other sizes or data might not meet the cause.
    changed: frozenset[int] = frozenset()  # These are the ids of what holds the state that it has changed.
    mentioned: frozenset[str] = frozenset()  # The code that it reached has these names and strings in it.


@dataclass(eq=False)
class NewStatefulKinds(Exception):
    objects: list[object]


def is_refusal(cause: BaseException) -> bool:
    """Tells whether eager code would not have raised this."""
    return isinstance(cause, Signal | UnsupportedError | DataDependentError)
