"""A report for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anyshape.jit.history import VariantStats
from anyshape.jit.report.findings import Findings, ProgramFindings, Rule
from anyshape.support.timing import describe_duration, describe_stages

_SLOWEST_SHOWN = 5
_LONGEST_FORMULA = 200  # Characters. That of a convolutional network would fill the screen.
_LABEL_WIDTH = 14


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_text(findings: Findings) -> str:
    summary = (
        f"{findings.name}: {counted(len(findings.programs), 'program')}, "
        f"{counted(findings.native_calls, 'native call')}, {counted(findings.eager_calls, 'uncompiled call')}"
    )
    lines = [summary]
    for program in findings.programs:
        lines += ["", *_program_lines(program)]
    lines += ["", *_labelled("fallbacks", findings.fallbacks or ["none"], 0)]
    rungs = ("split", findings.split_calls), ("uncompiled", findings.other_eager_calls)
    for label, counts in ("bail-outs", findings.bail_outs), *rungs, ("parts", findings.uncompiled_parts):
        reasons = [f"{counted(count, 'call')}: {reason}" for reason, count in counts.items()]
        lines += _labelled(label, reasons or ["none"] * (label == "bail-outs"), 0)
    return "\n".join(lines)


def _program_lines(program: ProgramFindings) -> Iterator[str]:
    yield f"program {program.number}: {counted(program.calls, 'call')} served"
    yield from _labelled("serves", program.serves or ["a call with no tensors"])
    yield from _labelled("runs", [program.rung])
    is_short = len(arena := program.arena) <= _LONGEST_FORMULA
    yield from _labelled("arena", [arena if is_short else "a long formula, which the report's page shows"])
    yield from _labelled("training", program.training)
    yield from _labelled("remarks", program.graph.remarks)
    yield from _rule_lines(program.shared_rules, 2)
    for number, trace in enumerate(program.traces, 1):
        if len(program.traces) > 1:
            yield f"  trace {number}: {counted(trace.calls, 'call')} served"
        yield from _trace_lines(trace, program.own_rules(trace), 4 if len(program.traces) > 1 else 2)
    if program.profiled_calls:
        whole = program.total_nanoseconds
        slowest = [
            f"{group.nanoseconds / whole:4.0%} {describe_duration(group.nanoseconds / 1e9 / program.profiled_calls):>8}"
            f"  {group.operators or group.kind}{f'  # {group.lines[0].short}' if group.lines else ''}"
            for group in program.kernels[:_SLOWEST_SHOWN]
            if group.nanoseconds
        ]
        yield from _labelled("slowest", slowest)


def _trace_lines(trace: VariantStats, rules: Sequence[Rule], indent: int) -> Iterator[str]:
    yield from _labelled("because", trace.reasons, indent)
    yield from _rule_lines(rules, indent)
    yield from _labelled("compile time", [describe_stages(trace.seconds)], indent)
    yield from _labelled("retired", [trace.retired_because] if trace.retired_because else [], indent)


def _rule_lines(rules: Sequence[Rule], indent: int) -> Iterator[str]:
    for rule in rules:
        kind, _, when = rule.kind.partition(" ")
        source = f": {rule.at.text}" if rule.at and rule.at.text else ""
        yield from _labelled(kind, [f"{rule.condition}{when and f' ({when})'}  # {rule.origin}{source}"], indent)


def _labelled(label: str, items: Sequence[str], indent: int = 2) -> Iterator[str]:
    for position, item in enumerate(items):
        yield f"{'':{indent}}{'' if position else label:{_LABEL_WIDTH}}{item}"
