"""What one trace knows about its sizes, and the four ways to ask about them.

| Question  | With an example | With none (unbacked)  | If a later call disagrees | The graph may rely on it |
|-----------|-----------------|-----------------------|---------------------------|--------------------------|
| `known`   | ignores it      | false, unless proved  | cannot happen             | yes                      |
| `guard`   | follows it      | an error              | another trace             | no                       |
| `assume`  | follows it      | false, unless proved  | another trace             | yes                      |
| `require` | follows it      | true, and tested      | an error                  | yes                      |

A guard adds no fact, so two traces that differ only in their guards can share a program.
In a branch of `cond`, which may not run, a requirement on outer sizes is not a fact: see `_require_in_branch`.
Size hints are invisible to this module.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from anyshape.errors import OR_BY_DYNAMO, DataDependentError, Error, ShapeError, UnsupportedError
from anyshape.introspect.bytecode import tested_expression
from anyshape.introspect.frames import user_line
from anyshape.shapes.checks import BindingPoint, ErrorTemplate, SizeCheck
from anyshape.shapes.conditions import Condition, eq, holds, negate, symbols_in
from anyshape.shapes.expr import Atom, Size, Symbol, evaluate, symbol, symbols_of
from anyshape.shapes.knowledge import Knowledge
from anyshape.shapes.wording import plain


class ShapeEnvironment(Knowledge):
    def __init__(self) -> None:
        self._stages: dict[Symbol, int] = {}
        super().__init__(self._stages)
        self.examples: dict[Symbol, int] = {}
        self.origins: dict[Symbol, str] = {}  # Describes where each unbacked symbol comes from.
        self.facts: list[Condition] = []  # The facts that are tested on entry.
        self._binding_points = [BindingPoint()]
        # The checks are in trace order, since each is meaningful only if all earlier ones hold.
        self.checks = self._binding_points[0].checks
        self.entry_symbols = self._binding_points[0].symbols
        self._names: set[str] = set()
        self._unused_names: dict[str, Iterator[str]] = {}
        self._example_values: dict[Atom, int] = {}
        self._last_guarded_stage = 0
        self._guarded: set[Condition] = set()
        self.guesses: list[tuple[Size, Size]] = []
        # A front end sets this to speculate on unbacked symbols. It returns their values in the traced call, or None.
        self.speculate: Callable[[frozenset[Symbol]], Mapping[Symbol, int] | None] = lambda unbacked: None
        self._branches: list[int] = []  # The stage at which each open branch starts.

    @staticmethod
    def without_examples(symbols: Iterable[Symbol]) -> ShapeEnvironment:
        environment = ShapeEnvironment()
        environment._stages.update(dict.fromkeys(symbols, 0))
        return environment

    def new_symbol(self, wanted: Symbol, example: int | str, binding_point: BindingPoint | None = None) -> Symbol:
        """Adds `wanted`, renamed if its name is taken. For an unbacked symbol, `example` describes its origin."""
        names = itertools.chain([wanted.text], (f"{wanted}_{number}" for number in itertools.count(2)))
        name = next(name for name in self._unused_names.setdefault(wanted.text, names) if name not in self._names)
        self._names.add(name)
        new = symbol(name, wanted.low, wanted.high, wanted.is_float)
        binding_point = binding_point or self._binding_points[0]
        binding_point.symbols.append(new)
        stages = itertools.chain([0], reversed(range(len(self._binding_points))))
        self._stages[new] = next(stage for stage in stages if self._binding_points[stage] is binding_point)
        if isinstance(example, str):
            self.origins[new] = example
        else:
            self.examples[new] = example
        return new

    def new_binding_point(self) -> BindingPoint:
        self._binding_points.append(BindingPoint())
        return self._binding_points[-1]

    def open_branch(self) -> None:
        """Marks the code after the newest binding point as a branch, which may not run."""
        self._branches.append(len(self._binding_points) - 1)

    def close_branch(self) -> None:
        self._branches.pop()

    def is_backed(self, symbols: frozenset[Symbol]) -> bool:
        if not symbols <= self._stages.keys():
            raise _escaped()
        return symbols <= self.examples.keys()

    def guard(self, condition: Condition) -> bool:
        condition = self.reduce(condition)
        if isinstance(condition, bool):
            return condition
        on_entry = (check for stage in self._branches for check in self._binding_points[stage].checks)
        tested = {check.condition for check in on_entry if check.error_template}
        if condition in tested or negate(condition) in tested:
            return condition in tested
        if (values := self._values_of(symbols_in(condition))) is None:
            test = tested_expression() or plain(condition)
            otherwise = f"choose with where() or torch.cond, {OR_BY_DYNAMO}"
            fix = f"if it always holds, put `anyshape.check({test})` before this line; if not, {otherwise}"
            raise self._data_dependent(f"cannot decide whether `{test}`", symbols_in(condition), fix)
        outcome = self._holds(condition) if values is self.examples else holds(condition, values)
        taken = condition if outcome else negate(condition)
        if taken not in self._guarded:
            self._guarded.add(taken)
            self._add_check(taken, None, is_speculated=values is not self.examples)
        return outcome

    def assume(self, condition: Condition, error_template: ErrorTemplate | None = None) -> bool:
        condition = self.reduce(condition)
        if isinstance(condition, bool):
            return condition
        if error_template and self._is_from_outside_branch(condition):
            return self._require_in_branch(condition, error_template)
        if not self._may_hold(condition, error_template):
            return False
        if not self._add_check(condition, error_template):
            self.facts.append(condition)
        for consequence in self.learn(condition):
            self.assume(consequence, error_template)
        return True

    def expect(self, condition: Condition, error_template: ErrorTemplate) -> bool:
        """Handles a condition that nearly always holds: a guard if the example meets it, a requirement if unbacked."""
        condition = self.reduce(condition)
        if isinstance(condition, bool):
            return condition
        if not self.is_backed(symbols_in(condition)):
            return self.assume(condition, error_template)
        return self._holds(condition) and self.guard(condition)

    def take_as_given(self, condition: Condition) -> None:
        """Learns a fact that follows from how a symbol gets its value, and so needs no runtime check."""
        self.learn(condition)

    def specialise(self, size: Size, is_float: bool = False) -> int:
        size = self.simplify(size)
        if not self.is_backed(symbols_of(size)):
            for guessed, usual in self.guesses:
                if self.simplify(guessed) == size:
                    value = self.specialise(usual)
                    checks = self._binding_points[self._add_check(eq(size, value), None)].checks
                    checks[-1] = replace(checks[-1], is_guess=True)
                    return value
        # A float from the data is seldom the same twice, so a program for one value would serve no other call.
        is_fleeting = is_float and any(one.is_float and one not in self.examples for one in symbols_of(size))
        if is_fleeting or (values := self._values_of(symbols_of(size))) is None:
            example = f", such as `torch.arange({size})`" if str(size).isidentifier() else ""
            fix = f"work on whole tensors{example}, move this step out of the compiled code, {OR_BY_DYNAMO}"
            raise self._data_dependent(f"Python needs the value of `{size}`", symbols_of(size), fix)
        value = evaluate(size, values)
        self.guard(eq(size, value))
        return value

    def _holds(self, condition: Condition) -> bool:
        return holds(condition, self.examples, self._example_values)

    def _values_of(self, symbols: frozenset[Symbol]) -> Mapping[Symbol, int] | None:
        return self.examples if self.is_backed(symbols) else self.speculate(symbols.difference(self.examples))

    def _is_from_outside_branch(self, condition: Condition) -> bool:
        return self._stage_of(condition) > self.stage_of(symbols_in(condition))

    def _require_in_branch(self, condition: Condition, error_template: ErrorTemplate) -> bool:
        """Guards if the example meets the condition. If not, checks it on branch entry, and learns no fact."""
        if not self.assume(condition):
            self._add_check(condition, error_template)
        return True

    def _stage_of(self, condition: Condition) -> int:
        """Returns the earliest stage at which failing the condition is an error."""
        return max([self.stage_of(symbols_in(condition)), *self._branches])

    def _may_hold(self, condition: Condition, error_template: ErrorTemplate | None) -> bool:
        return self._holds(condition) if self.is_backed(symbols_in(condition)) else error_template is not None

    def _add_check(
        self, condition: Condition, error_template: ErrorTemplate | None, is_speculated: bool = False
    ) -> int:
        """Adds the check at the binding point of its last symbol, and returns that stage."""
        stage = self._stage_of(condition) if error_template else self.stage_of(symbols_in(condition))
        if stage < self._last_guarded_stage:
            error_template = None  # A guard at a later stage may yet show that the code requiring this never runs.
        elif error_template is None:
            self._last_guarded_stage = stage
        self._binding_points[stage].checks.append(
            SizeCheck(condition, user_line(), error_template, False, is_speculated)
        )
        return stage

    def _data_dependent(self, cause: str, symbols: frozenset[Symbol], fix: str) -> Error:
        because = [f"{size} is {origin}" for size, origin in self.origins.items() if size in symbols]
        error = DataDependentError(f"{cause}, which is not known until the program runs", because=because, fix=fix)
        error.is_about_mark = any(size in self.origins for size in symbols.intersection(self.entry_symbols))
        return error

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[ShapeEnvironment | None] = ContextVar("anyshape_shape_environment", default=None)


def current_environment() -> ShapeEnvironment:
    environment = _current.get()
    if environment is None:
        raise _escaped()
    return environment


def _escaped() -> Error:
    return UnsupportedError(
        "a symbolic size was used outside the trace that made it",
        fix="return the size from the compiled function instead of storing it",
    )


def simplify(size: Size) -> Size:
    environment = None if isinstance(size, int) else _current.get()
    return environment.simplify(size) if environment else size


def known(condition: Condition) -> bool:
    """Returns whether the condition is proved. False means "not proved", so that path must be right regardless."""
    if isinstance(condition, bool):
        return condition
    environment = _current.get()
    return environment is not None and environment.reduce(condition) is True


def guard(condition: Condition) -> bool:
    return condition if isinstance(condition, bool) else current_environment().guard(condition)


def can_guard(condition: Condition) -> bool:
    if isinstance(condition, bool):
        return True
    environment = current_environment()
    return environment.is_backed(symbols_in(environment.reduce(condition)))


def assume(condition: Condition) -> bool:
    """Makes the condition a fact if the example meets it. A result of False records and promises nothing."""
    return condition if isinstance(condition, bool) else current_environment().assume(condition)


def decide(condition: Condition) -> bool:
    """Makes the condition or its negation a fact, whichever the example meets, and returns which."""
    return assume(condition) or (not assume(negate(condition)) and guard(condition))


def specialise(size: Size, is_float: bool = False) -> int:
    return size if isinstance(size, int) else current_environment().specialise(size, is_float)


def offer_guess(size: Size, usual: Size) -> None:
    """If Python needs this unbacked size, it gets `usual`, and a call with another value bails out."""
    if not isinstance(size, int):
        current_environment().guesses.append((size, usual))


def require(
    condition: Condition, template: str, *details: Any, error: type[Error] = ShapeError, fix: str | None = None
) -> None:
    """Raises where eager would. The message is `template.format(*details)`, with sizes shown as their values."""
    if condition is True:
        return
    environment = _current.get() if condition is False else current_environment()
    if environment and environment.reduce(condition) is True:  # Most are, and finding the user's line is slow.
        return
    error_template = ErrorTemplate(
        error, template, details, user_line(), condition, fix, environment.origins if environment else {}
    )
    if environment is None:
        raise error_template.to_error({})
    if not environment.assume(condition, error_template):
        environment.guard(condition)  # The caller may catch the error and go on.
        raise error_template.to_error(environment.examples)
