"""A report as one HTML page. It may load nothing, and run no script but its own."""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Iterator, Sequence
from importlib import resources

from anyshape.graph.ir import graph_lines
from anyshape.introspect.frames import SourceLine
from anyshape.jit.history import VariantStats
from anyshape.jit.report.findings import Findings, ProgramFindings, Rule
from anyshape.jit.report.kernels import KernelGroup
from anyshape.jit.report.markup import Content, Markup, tag, with_code
from anyshape.jit.report.sources import excerpts
from anyshape.jit.report.text import counted
from anyshape.jit.report.timeline import colour_of, timeline
from anyshape.support.timing import describe_duration, describe_stages

_LINES_IN_BLOCK = 100  # The browser lays out only the blocks that are in view.
_LINKS_SHOWN = 3


def as_page(findings: Findings) -> str:
    style, script = (resources.files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        f"content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'\">"
    )
    sections = [_summary(findings), _timeline(findings), _not_native(findings), *map(_program, findings.programs)]
    return "<!doctype html>\n" + tag(
        "html",
        tag("head", head, tag("title", f"{findings.name} - anyshape"), tag("style", Markup(style))),
        tag("body", tag("main", sections), tag("script", Markup(script))),
        lang="en",
    )


def _summary(findings: Findings) -> Markup:
    figures = {
        "programs": f"{len(findings.programs):,}",
        "native calls": f"{findings.native_calls:,}",
        "uncompiled calls": f"{findings.eager_calls:,}",
        "bail-outs": f"{findings.bail_outs.total():,}",
        "fallbacks": f"{len(findings.fallbacks):,}",
        "compile time": describe_duration(findings.compile_seconds),
    }
    cells = (tag("div", tag("b", figure), label) for label, figure in figures.items())
    return tag("header", tag("h1", findings.name), tag("div.figures", cells))


def _timeline(findings: Findings) -> Markup:
    if not findings.recent_calls and not any(program.traces for program in findings.programs):
        return tag("section", "It has not been called yet.")
    keys = [
        tag("span", tag("i.compiling"), "compiling"),
        [
            tag("a", tag(f"i.{colour_of(p.number)}"), f"program {p.number}", href=f"#p{p.number}")
            for p in findings.programs
        ],
        tag("span", tag("i.uncompiled"), "uncompiled") if findings.eager_calls else None,
    ]
    is_cut = len(findings.recent_calls) < findings.native_calls + findings.eager_calls
    note = f"The last {counted(len(findings.recent_calls), 'call')}" if is_cut else "Each call"
    caption = tag("small", f"{note} and each compilation, in order. Point at a bar for its shapes or its cause.")
    return tag("section", tag("h2", "Timeline", caption), timeline(findings), tag("div.legend", keys))


def _not_native(findings: Findings) -> Content:
    rows = [_row("Fallback", tag("code", name)) for name in findings.fallbacks]
    rungs = ("Split", findings.split_calls), ("Uncompiled", findings.other_eager_calls)
    for label, counts in ("Bail-out", findings.bail_outs), *rungs, ("Part", findings.uncompiled_parts):
        rows += [_row(label, f"{counted(n, 'call')}: ", with_code(reason)) for reason, n in counts.items()]
    return tag("section", tag("h2", "What did not run natively"), tag("table.facts", rows)) if rows else None


def _program(program: ProgramFindings) -> Markup:
    title = tag("i." + colour_of(program.number)), f"Program {program.number}"
    facts = [
        _row("Serves", [tag("div", tag("code", text)) for text in program.serves]),
        _row("Runs", program.rung),
        _row("Arena", tag("code", program.arena)),
        [_row("Training", text) for text in program.training],
        [_row("Remark", remark) for remark in program.graph.remarks],
        map(_rule, program.shared_rules),
    ]
    for number, trace in enumerate(program.traces, 1):
        if len(program.traces) > 1:
            facts.append(tag("tr.trace", tag("th", f"Trace {number}"), tag("td", counted(trace.calls, "call"))))
        facts += _trace(trace, program.own_rules(trace))
    return tag(
        "section.program",
        tag("h2", title, tag("small", f"{counted(program.calls, 'call')} served")),
        tag("table.facts", facts),
        _kernels(program),
        _graph_beside_source(program),
        id=f"p{program.number}",
    )


def _trace(trace: VariantStats, rules: Sequence[Rule]) -> Iterator[Markup]:
    yield _row("Compiled because", [tag("div.reason", with_code(reason)) for reason in trace.reasons])
    yield from map(_rule, rules)
    yield _row("Compile time", describe_stages(trace.seconds))
    if trace.retired_because:
        yield _row("Retired because", with_code(trace.retired_because))


def _rule(rule: Rule) -> Markup:
    source = [_link(rule.at), " ", tag("code", rule.at.text)] if rule.at else rule.origin
    return _row(rule.kind.capitalize(), tag("code", rule.condition), tag("div.origin", source))


def _row(label: str, *content: Content) -> Markup:
    return tag("tr", tag("th", label), tag("td", content))


def _link(line: SourceLine) -> Markup:
    return tag("button", line.short, data_line=_key(line))


def _key(line: SourceLine) -> str:
    """Returns an id for the line that tells files apart without revealing their folders."""
    return f"{hashlib.sha256(os.fsencode(line.file)).hexdigest()[:6]}:{line.number}"


def _kernels(program: ProgramFindings) -> Content:
    calls, groups = program.profiled_calls, program.kernels
    timed = f"mean time over {counted(calls, 'call')}" if calls else "make calls inside fast.profiling() to time them"
    note = f"{len(groups)} distinct, in {sum(group.launches for group in groups):,} launches; {timed}"
    rows = [_kernel(group, program) for group in groups if group.nanoseconds or not calls]
    if idle := [_kernel(group, program) for group in groups[len(rows) :]]:
        rows.append(tag("details", tag("summary", f"{len(idle)} more, for sizes that these calls did not have"), idle))
    return tag("h3", "Kernels", tag("small", note)), tag("div.kernels", rows)


def _kernel(group: KernelGroup, program: ProgramFindings) -> Markup:
    chart: list[Content] = []
    if group.nanoseconds:
        length = group.nanoseconds / max(program.kernels[0].nanoseconds, 1)
        chart = [
            tag("span.track", tag(f"span.bar.{colour_of(program.number)}", style=f"width:{length:.1%}")),
            tag("span.number", f"{group.nanoseconds / program.total_nanoseconds:.0%}"),
            tag("span.number", describe_duration(group.nanoseconds / 1e9 / program.profiled_calls)),
        ]
    summary = tag(
        "summary",
        tag("span.kind", f"{group.kind} x{group.launches}" if group.launches > 1 else group.kind),
        tag("span.operators", group.operators, title=group.operators),
        tag("span.links", map(_link, group.lines[:_LINKS_SHOWN])),
        chart,
    )
    return tag("details", summary, tag("pre", group.code))


def _graph_beside_source(program: ProgramFindings) -> Content:
    lines = graph_lines(program.graph)
    rules = [*program.shared_rules, *(rule for trace in program.traces for rule in program.own_rules(trace))]
    used = dict.fromkeys(filter(None, [*(at for _, at in lines), *(rule.at for rule in rules)]))
    source: list[Markup] = []
    for file, numbered in excerpts(used).items():
        source.append(tag("div.file", os.path.basename(file)))
        for position, (number, text) in enumerate(numbered):
            style = "div.gap" if position and numbered[position - 1][0] < number - 1 else "div"
            key = _key(line) if (line := SourceLine(file, number)) in used else None
            source.append(tag(style, tag("u", str(number)), text, data_line=key))
    graph = [tag("div", text, data_line=at and _key(at)) for text, at in lines]
    note = f"{counted(len(program.graph.nodes), 'node')}; click a line on either side"
    panes = _pane(source or [tag("div", "The source is not at hand.")]), _pane(graph)
    return tag("h3", "Source and graph", tag("small", note)), tag("div.panes", panes)


def _pane(lines: Sequence[Markup]) -> Markup:
    blocks = (lines[start : start + _LINES_IN_BLOCK] for start in range(0, len(lines), _LINES_IN_BLOCK))
    return tag("div.pane", [tag("div.block", block) for block in blocks], tabindex=0)
