"""What each kernel of a program computes. Launches of the same code, such as a model's layers, make one group."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from anyshape.graph import Node, Value
from anyshape.introspect.frames import SourceLine
from anyshape.kernel.loops import JoinKernel, LoopEndKernel, LoopStartKernel, RowKernel
from anyshape.kernel.printer import format_kernel, kind_of
from anyshape.schedule import Launch, Schedule


@dataclass
class KernelGroup:
    kind: str
    code: str
    operators: str
    lines: list[SourceLine] = field(default_factory=list)
    launches: int = 0
    nanoseconds: int = 0


def kernel_groups(schedule: Schedule, nanoseconds: Sequence[int]) -> list[KernelGroup]:
    """Returns the groups in the order of their first launches."""
    values = {buffer.number: value for value, buffer in reversed(schedule.stored.items())}
    groups: dict[str, KernelGroup] = {}
    for launch, spent in zip(schedule.launches, nanoseconds, strict=True):
        if isinstance(launch.kernel, LoopStartKernel | LoopEndKernel):
            continue
        nodes = _fused_nodes((values[n] for n in _numbers_written(launch) if n in values), schedule)
        nodes += filter(None, [launch.opaque])
        code = format_kernel(launch.kernel) if launch.opaque is None else f"{launch.opaque.primitive}, run in Python"
        kind = "rows" if isinstance(launch.kernel, RowKernel) else kind_of(launch.kernel)
        operators = _summarise(nodes) or ("partial results" if isinstance(launch.kernel, RowKernel) else "")
        group = groups.setdefault(code, KernelGroup(kind, code, operators))
        lines = [launch.error_template.at if launch.error_template else None, *(node.at for node in nodes)]
        group.lines += [line for line in dict.fromkeys(lines) if line and line not in group.lines]
        group.launches += 1
        group.nanoseconds += spent
    return list(groups.values())


def _numbers_written(launch: Launch) -> list[int]:
    if isinstance(launch.kernel, JoinKernel):
        return [launch.kernel.target.number]
    holders = launch.kernel.nests if isinstance(launch.kernel, RowKernel) else [launch.kernel]
    return [holder.store.buffer.number for holder in holders if hasattr(holder, "store")]


def _fused_nodes(results: Iterable[Value], schedule: Schedule) -> list[Node]:
    """Returns the nodes that one kernel computes for these results, with operands before their readers."""
    found: dict[Node, None] = {}

    def visit(value: Value) -> None:
        if value.node and value.node not in found:
            for operand in value.node.operands:
                if operand not in schedule.stored:
                    visit(operand)
            found[value.node] = None

    for result in results:
        visit(result)
    return list(found)


def _summarise(nodes: Sequence[Node]) -> str:
    computing = [node for node in nodes if node.primitive.aliases == "never"] or nodes
    counts = Counter(str(node.primitive) for node in computing)
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())
