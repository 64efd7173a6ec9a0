"""Code that seeds, saves or restores PyTorch's generator. What it draws from a seed of its own must be eager's bits.

A program cannot make those. So in a trace such a draw is a constant or ends the trace, and in a split call it is eager.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from anyshape.frontends.torch import private
from anyshape.frontends.torch.patches.replacing import SwapCode
from anyshape.frontends.torch.tracing.fallback import Fallback
from anyshape.graph import Tracer, Value, current_tracer
from anyshape.introspect.observation import RunEagerly
from anyshape.runtime import BailOut
from anyshape.support.pytree import unnested
from anyshape.system.cpython import without_events
from anyshape.system.patching import Patches

_FACTORIES = {f"aten::{name}": getattr(torch, name) for name in ("rand", "randn", "randint", "randperm", "normal")}


@dataclass
class _Seeding:
    tracer: Tracer
    generator: torch.Generator | None = None  # It stands in for PyTorch's, once the code has seeded that.
    saved: list[tuple[torch.Tensor, torch.Generator | None, int]] = field(default_factory=list)
    states: set[Value] = field(default_factory=set)  # These stand for the saved states, and hold none of their bytes.
    has_moved: bool = False

    def move(self, generator: torch.Generator | None, draws: int) -> None:
        if self.tracer.loops:
            raise RunEagerly("the code sets PyTorch's generator inside scan or cond")
        self.generator, self.has_moved = generator and generator.clone_state(), True
        self.tracer.is_seeded, self.tracer.draws = generator is not None, draws


@dataclass
class _SplitCall:
    initial_seed: int
    uses_generator: bool = False


_current: ContextVar[_Seeding] = ContextVar("anyshape_torch_seeding")
_split_call: ContextVar[_SplitCall | None] = ContextVar("anyshape_torch_split_call", default=None)


@contextmanager
def following_seeds(tracer: Tracer) -> Iterator[None]:
    token = _current.set(seeding := _Seeding(tracer))
    try:
        with seeding_patches:
            yield
    finally:
        _current.reset(token)
    if tracer.is_seeded:
        raise RunEagerly("the code leaves PyTorch's generator seeded, which it would not inside `fork_rng()`")
    if tracer.seed is not None and not tracer.draws:  # A program would advance the generator to get its seed.
        raise RunEagerly("the code draws random numbers, and then puts PyTorch's generator back")
    read = itertools.chain(tracer.graph.outputs, *(node.operands for node in tracer.graph.nodes))
    if seeding.states and not seeding.states.isdisjoint(read):
        raise RunEagerly("the code reads, returns or keeps the state of PyTorch's generator")
    for node in tracer.graph.nodes if seeding.has_moved else ():
        if isinstance(node.primitive, Fallback) and node.primitive.may_draw:
            raise RunEagerly(f"the code sets PyTorch's generator, from which {node.primitive} may draw")


def constant_draw(operator: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Returns what a factory draws from the code's own seed, if every call would draw the same."""
    seeding, factory = _current.get(), _FACTORIES.get(private.schema_of(operator).name)
    is_fixed = all(type(x) in (int, float) for x in unnested(args)) and kwargs.keys().isdisjoint(["generator", "out"])
    is_on_cpu = torch.device(kwargs.get("device") or "cpu").type == "cpu"
    if not (seeding.generator and factory and is_fixed and is_on_cpu) or seeding.tracer.loops:
        return None
    with private.without_function_modes():
        return factory(*args, **kwargs, generator=seeding.generator)


@contextmanager
def noting_seeds() -> Iterator[None]:
    """Watches a split call. `torch.default_generator` cannot be patched, but a new seed shows in it."""
    token = _split_call.set(_SplitCall(torch.initial_seed()))
    try:
        with seeding_patches:
            yield
    finally:
        _split_call.reset(token)


def leave_seeded_draws_to_pytorch() -> None:
    if (call := _split_call.get()) and (call.uses_generator or call.initial_seed != torch.initial_seed()):
        raise BailOut("it draws random numbers, and its caller seeds or saves PyTorch's generator")


def _manual_seed(original: Any, seed: Any) -> torch.Generator:
    if private.is_cuda_in_use():
        raise RunEagerly("the code seeds the generators of GPUs")
    _current.get().move(torch.Generator().manual_seed(int(seed)), 0)
    return torch.default_generator


def _seed(original: Any) -> int:
    raise RunEagerly("the code calls torch.seed()")


@without_events
def _get_rng_state(original: Any) -> torch.Tensor:
    seeding = _current.get()
    state: Any = torch.zeros(original().shape, dtype=torch.uint8, device="cpu")
    seeding.states.add(seeding.tracer.value_of(state.traced))
    seeding.saved.append((state, seeding.generator and seeding.generator.clone_state(), seeding.tracer.draws))
    return state


def _set_rng_state(original: Any, new_state: torch.Tensor) -> None:
    seeding = _current.get()
    for state, generator, draws in seeding.saved:
        if state is new_state:
            return seeding.move(generator, draws)
    raise RunEagerly("the code gives PyTorch's generator a state from outside")


def _traced_or_noted(traced: Callable[..., Any], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if current_tracer():
        return traced(original, *args, **kwargs)
    if call := _split_call.get():
        call.uses_generator = True
    return original(*args, **kwargs)


class _WhileTracingOrSplit(SwapCode):
    when = "while tracing, or while a call is split"

    def applies(self) -> object:
        return True


def _row(target: str, traced: Callable[..., Any]) -> SwapCode:
    return _WhileTracingOrSplit(target, partial(_traced_or_noted, traced), "seeded code does not get eager's numbers")


seeding_patches = Patches(
    # Importing Dynamo rebinds `torch.manual_seed` to a wrapper around this function.
    _row("torch.random:manual_seed", _manual_seed),
    _row("torch:seed", _seed),
    _row("torch:get_rng_state", _get_rng_state),
    _row("torch:set_rng_state", _set_rng_state),
)
