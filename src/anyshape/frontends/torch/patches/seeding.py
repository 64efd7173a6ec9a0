"""Replacements for the functions that seed, save or restore PyTorch's generator. They change only the tracer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from anyshape.frontends.torch.tracing.fallback import Fallback
from anyshape.graph import Tracer
from anyshape.introspect.observation import RunEagerly
from anyshape.shapes.floats import as_int64
from anyshape.system.cpython import without_events


@dataclass
class _Seeding:
    tracer: Tracer
    saved: list[tuple[torch.Tensor, tuple[int | None, int]]] = field(default_factory=list)
    has_moved: bool = False

    def move(self, own_seed: int | None, draws: int) -> None:
        if self.tracer.loops:
            raise RunEagerly("the code sets PyTorch's generator inside scan or cond")
        self.tracer.own_seed, self.tracer.draws, self.has_moved = own_seed, draws, True


_current: ContextVar[_Seeding] = ContextVar("anyshape_torch_seeding")


@contextmanager
def following_seeds(tracer: Tracer) -> Iterator[None]:
    token = _current.set(seeding := _Seeding(tracer))
    try:
        yield
    finally:
        _current.reset(token)
    if tracer.own_seed is not None:
        raise RunEagerly("the code leaves PyTorch's generator seeded, which it would not inside `fork_rng()`")
    for node in tracer.graph.nodes if seeding.has_moved else ():
        if isinstance(node.primitive, Fallback) and node.primitive.may_draw:
            raise RunEagerly(f"the code sets PyTorch's generator, from which {node.primitive} may draw")


def manual_seed(original: Any, seed: Any) -> torch.Generator:
    bits = torch.Generator().manual_seed(int(seed)).initial_seed()
    _current.get().move(as_int64(bits), 0)
    return torch.default_generator


def seed(original: Any) -> int:
    raise RunEagerly("the code calls torch.seed()")


@without_events
def get_rng_state(original: Any) -> torch.Tensor:
    seeding, state = _current.get(), original()
    seeding.saved.append((state, (seeding.tracer.own_seed, seeding.tracer.draws)))
    return state


def set_rng_state(original: Any, new_state: torch.Tensor) -> None:
    seeding = _current.get()
    position = next((position for state, position in seeding.saved if state is new_state), None)
    if position is None:
        raise RunEagerly("the code gives PyTorch's generator a state from outside")
    seeding.move(*position)
