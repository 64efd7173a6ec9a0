"""Calls and compilations in order, as bars on a logarithmic scale. Idle time between them is left out."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from anyshape.jit.history import CallRecord
from anyshape.jit.report.findings import Findings
from anyshape.jit.report.markup import Markup, tag
from anyshape.support.timing import describe_duration

COLOURS = 6
_WIDTH, _HEIGHT, _LEFT, _MARGIN = 1120, 150, 52, 10
_WIDEST_STEP, _NARROWEST_COMPILATION = 18, 4


class _Event(NamedTuple):
    start: float
    seconds: float
    style: str
    text: str


def colour_of(program: int) -> str:
    return f"colour{(program - 1) % COLOURS}"


def timeline(findings: Findings) -> Markup:
    events = [_call(call, findings) for call in findings.recent_calls]
    for program in findings.programs:
        for trace in program.traces:
            text = f"Compiling for program {program.number}: {'; '.join(trace.reasons)}"
            events.append(_Event(trace.start, sum(trace.seconds.values()), "compiling", text))
    events.sort()
    powers = [math.log10(max(event.seconds, 1e-7)) for event in events]
    low, high = math.floor(min(powers) - 0.2), math.ceil(max(powers))

    def level(power: float) -> float:
        return round(_MARGIN + _HEIGHT * (high - power) / (high - low), 1)

    parts = []
    for decade in range(low, high + 1):
        parts.append(tag("line", x1=_LEFT, x2=_WIDTH, y1=level(decade), y2=level(decade)))
        parts.append(tag("text", describe_duration(10.0**decade), x=_LEFT - 6, y=level(decade) + 4))
    step = min(_WIDEST_STEP, (_WIDTH - _LEFT - _NARROWEST_COMPILATION) / len(events))
    # Compilations last, so that a crowd of calls cannot cover them.
    for position in sorted(range(len(events)), key=lambda position: events[position].style == "compiling"):
        event, top = events[position], level(powers[position])
        width = max(step * 0.8, _NARROWEST_COMPILATION * (event.style == "compiling"))
        when = f"{describe_duration(event.seconds)}, at {event.start - events[0].start:.3f} s"
        box = {"x": round(_LEFT + position * step, 2), "y": top, "width": round(width, 2)}
        parts.append(tag(f"rect.{event.style}", tag("title", f"{event.text}\n{when}"), height=level(low) - top, **box))
    label = "Calls and compilations in order, and the time of each"
    return tag("svg.timeline", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT + 2 * _MARGIN}", role="img", aria_label=label)


def _call(call: CallRecord, findings: Findings) -> _Event:
    if call.trace is None:
        return _Event(call.start, call.end - call.start, "uncompiled", "An uncompiled call")
    number, sizes = call.trace.program, iter(call.sizes)
    inputs = findings.programs[number - 1].graph.inputs
    shapes = (f"{value.name} {list(itertools.islice(sizes, len(value.sizes)))}" for value in inputs)
    return _Event(call.start, call.end - call.start, colour_of(number), f"Program {number}: {', '.join(shapes)}")
