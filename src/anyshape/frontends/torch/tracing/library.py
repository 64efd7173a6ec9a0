"""The schemas of PyTorch's operators, and the runs of those from `torch.library`, whose kernels may have effects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from anyshape.frontends.torch import private
from anyshape.frontends.torch.tensors import array_of
from anyshape.support.journal import Run, current_journal

# The batch norms write to these, though their schemas do not say so.
_WRITTEN_UNANNOUNCED = ("running_mean", "running_var")
_AUTOGRAD_KEYS = private.DispatchKey.Autograd, private.DispatchKey.AutogradCPU, private.DispatchKey.AutogradCUDA


@cache
def parameters_of(operator: Any) -> list[Any]:
    return private.schema_of(operator).arguments


@cache
def written_positions(operator: Any) -> tuple[int, ...]:
    return tuple(
        position
        for position, parameter in enumerate(parameters_of(operator))
        if (parameter.alias_info and parameter.alias_info.is_write)
        or (operator.namespace == "aten" and parameter.name in _WRITTEN_UNANNOUNCED)
    )


def bound(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Returns a value for each parameter."""
    return [*args, *(kwargs.get(p.name, _default_of(p)) for p in parameters_of(operator)[len(args) :])]


def _default_of(parameter: Any) -> Any:
    return None if parameter.name == "memory_format" and "Optional" in str(parameter.type) else parameter.default_value


def has_own_derivative(operator: Any) -> bool:
    """Without one, autograd records what the kernel itself does."""
    return any(private.has_kernel_for_key(operator.name(), key) for key in _AUTOGRAD_KEYS)


def _generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


def _states() -> list[torch.Tensor]:
    return [generator.get_state() for generator in _generators()]


def _set_states(states: Sequence[torch.Tensor]) -> None:
    for generator, state in zip(_generators(), states, strict=False):
        generator.set_state(state)


class LibraryRun(Run):
    """If it draws random numbers, it stands only for a run from the same state of the generators."""

    def __init__(self, operator: Any, arguments: Sequence[Any]) -> None:
        super().__init__(operator, arguments, written_positions(operator))
        self._before: Sequence[torch.Tensor] = ()
        self._after: Sequence[torch.Tensor] = ()

    @staticmethod
    def continue_draws() -> None:
        """A trace puts the generators back after each operator, but the next must draw what follows."""
        journal = current_journal()
        for run in journal.runs[: journal.position] if journal else ():
            _set_states(run._after if isinstance(run, LibraryRun) else ())

    def as_array(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        dense = value.detach().to_dense().resolve_conj().resolve_neg().cpu()
        return array_of(torch.view_as_real(dense) if dense.is_complex() else dense)

    def make(self, call: Callable[[], Any]) -> Any:
        before = _states()
        try:
            return super().make(call)
        finally:
            if not all(map(torch.equal, before, after := _states())):
                self._before, self._after = before, after

    def undo(self) -> None:
        _set_states(self._before)

    def stands_for(self, other: Run) -> bool:
        return super().stands_for(other) and all(map(torch.equal, self._before, _states()))

    def repeat(self, other: Run) -> Any:
        _set_states(self._after)
        return super().repeat(other)


class Answering(private.DispatchMode):
    """Below autograd, so that the results get their history, `answer(operator, args, kwargs)` stands for a kernel."""

    def __init__(self, answer: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._answer = answer

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._answer(operator, args, kwargs or {})
