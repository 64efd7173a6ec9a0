"""The facts of a report, which its text and its page both show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from anyshape.graph import Graph, Value
from anyshape.introspect.frames import SourceLine
from anyshape.jit.history import CallRecord, History, VariantStats
from anyshape.jit.report.arena import describe_arena
from anyshape.jit.report.kernels import KernelGroup, kernel_groups
from anyshape.runtime import Program
from anyshape.schedule import Schedule
from anyshape.shapes import Condition, SizeCheck
from anyshape.shapes.wording import implies, plain
from anyshape.system.forking import cached_property
from anyshape.training.joint_graph import TrainingProgram, programs_of

_MOST_COMPARED = 40  # This limits the conditions that are compared, since each is compared with every other.


class Rule(NamedTuple):
    kind: str
    condition: str
    at: SourceLine | None
    origin: str  # The line, or what else made it.


@dataclass(frozen=True)
class ProgramFindings:
    number: int
    graph: Graph
    schedule: Schedule
    traces: list[VariantStats]
    calls: int
    profiled_calls: int
    nanoseconds: list[int]
    policy: str
    training_programs: list[TrainingProgram]

    @property
    def training(self) -> list[str]:
        def describe(one: TrainingProgram) -> str:
            outputs = len(one.program.graph.outputs)
            gives = f"saves {outputs - len(self.graph.outputs)}" if one.kind == "forward" else f"gives {outputs}"
            return f"a {one.kind} of {len(one.program.schedule.launches)} kernel launches, which {gives} tensors"

        return list(map(describe, self.training_programs))

    @property
    def serves(self) -> list[str]:
        numbers = [f"{n}: {'float' if n.is_float else 'int'}" for n in self.graph.numbers]
        return [*map(_describe_input, self.graph.inputs), *numbers]

    @property
    def rung(self) -> str:
        """Says whether it serves whole calls or parts of split ones, and whether it speculates."""
        parts = dict.fromkeys(trace.part for trace in self.traces if trace.part)
        how = "speculated" if any(trace.is_speculated for trace in self.traces) else "whole"
        return f"{how}, for {', '.join(parts)}" if parts else how

    @property
    def arena(self) -> str:
        return describe_arena(self.schedule.memory)

    @cached_property
    def kernels(self) -> list[KernelGroup]:
        groups = kernel_groups(self.schedule, self.nanoseconds)
        for program in (one.program for one in self.training_programs if one.kind == "backward"):
            own = kernel_groups(program.schedule, program.profile.nanoseconds)
            groups += [replace(group, operators=f"backward: {group.operators or group.kind}") for group in own]
        return sorted(groups, key=lambda group: -group.nanoseconds)

    @cached_property
    def total_nanoseconds(self) -> int:
        return max(sum(group.nanoseconds for group in self.kernels), 1)

    @cached_property
    def shared_rules(self) -> list[Rule]:
        """Returns the rules that all traces share, if there are several, and those that are tested in mid-program."""
        first, *others = self._rules.values() or [[]]
        checks = (check for node in self.graph.nodes if node.binding_point for check in node.binding_point.checks)
        shared = [rule for rule in first if others and all(rule in rules for rules in others)]
        return shared + [_rule(check, " in mid-program") for check in checks]

    def own_rules(self, trace: VariantStats) -> list[Rule]:
        return [rule for rule in self._rules[trace] if rule not in self.shared_rules]

    @cached_property
    def _rules(self) -> dict[VariantStats, list[Rule]]:
        return {trace: self._rules_of(trace) for trace in self.traces}

    def _rules_of(self, trace: VariantStats) -> list[Rule]:
        own = {id(check) for check in trace.checks[: trace.own_checks]}
        mark = "a mark" if self.policy == "dynamic" else f'shapes="{self.policy}", or a mark'
        return [_rule(check, "", mark if id(check) in own else None) for check in _without_implied(trace.checks)]


@dataclass(frozen=True)
class Findings:
    name: str
    programs: list[ProgramFindings]
    fallbacks: list[str]
    bail_outs: Counter[str]
    other_eager_calls: Counter[str]
    split_calls: Counter[str]
    uncompiled_parts: Counter[str]
    recent_calls: list[CallRecord]

    @property
    def native_calls(self) -> int:
        return sum(program.calls for program in self.programs)

    @property
    def eager_calls(self) -> int:
        return self.bail_outs.total() + self.other_eager_calls.total() + self.split_calls.total()

    @property
    def compile_seconds(self) -> float:
        return sum(sum(trace.seconds.values()) for program in self.programs for trace in program.traces)


def gather(history: History, programs: Sequence[Program], policy: str, fallbacks: Sequence[str]) -> Findings:
    found = []
    for number, program in enumerate(programs, 1):
        traces = [replace(trace) for trace in history.traces if trace.program == number]
        calls = history.calls_of_forgotten_traces[number] + sum(trace.calls for trace in traces)
        training_programs = programs_of(program)
        forwards = [x.program for x in training_programs if x.kind == "forward"]
        shown = forwards[-1] if forwards and (forwards[-1].profile.calls or not program.is_compiled) else program
        profile = shown.profile.calls, shown.profile.nanoseconds
        found.append(
            ProgramFindings(number, program.graph, shown.schedule, traces, calls, *profile, policy, training_programs)
        )
    recent = list(map(CallRecord._make, history.calls.copy()))
    eager = history.bail_outs.copy(), history.other_eager_calls.copy()
    split = history.split_calls.copy(), history.uncompiled_parts.copy()
    return Findings(history.name, found, list(fallbacks), *eager, *split, recent)


def _describe_input(value: Value) -> str:
    sizes = ("any" if str(size) == f"{value.name}.shape[{i}]" else str(size) for i, size in enumerate(value.sizes))
    return f"{value.name}: {value.dtype}[{', '.join(sizes)}]"


def _rule(check: SizeCheck, suffix: str, origin: str | None = None) -> Rule:
    kind, at = "requirement" if check.error_template else "guard", None if origin else check.at
    return Rule(kind + suffix, str(plain(check.condition)), at, origin or (at.short if at else "anyshape"))


def _without_implied(checks: Sequence[SizeCheck]) -> Iterator[SizeCheck]:
    """Leaves out a check that cannot fail once one before it has passed."""
    passed: list[Condition] = []
    for check in checks:
        condition = plain(check.condition)
        if not any(implies(earlier, condition) for earlier in passed[:_MOST_COMPARED]):
            passed.append(condition)
            yield check
