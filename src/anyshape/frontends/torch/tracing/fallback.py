"""Fallbacks: PyTorch runs an operator that we lack, in the middle of a program."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from anyshape.dispatch import Schema
from anyshape.errors import UnsupportedError
from anyshape.frontends.torch import private
from anyshape.frontends.torch.tensors import array_of, tensor_of, tensors_in
from anyshape.frontends.torch.tracing.autocast import Autocasts
from anyshape.frontends.torch.tracing.library import (
    Answering,
    LibraryRun,
    bound,
    has_own_derivative,
    parameters_of,
    written_positions,
)
from anyshape.frontends.torch.tracing.proxy import ComplexProxy, Proxy, Translator, readable_dtype
from anyshape.graph import Tracer
from anyshape.graph.effects import call_opaque
from anyshape.introspect.observation import RunEagerly
from anyshape.ops.opaque import Opaque
from anyshape.runtime import BailOut
from anyshape.shapes import SymBool, SymInt
from anyshape.support.journal import once
from anyshape.support.pytree import instances_in, map_leaves, unnested
from anyshape.tensor import Tensor
from anyshape.tensor.core import needs_data

_PLAIN_NUMBERS = ("BoolType", "IntType", "FloatType")
_READ_STRIDES = ("aten::as_strided", "aten::_reshape_alias", "aten::is_set_to", "aten::set", "aten::resize")
# A dispatch mode runs with these off. PyTorch's kernels use them for conjugates and negations that are lazy.
_LAZY_KEYS = (private.DispatchKey.Conjugate, private.DispatchKey.Negative, private.DispatchKey.ZeroTensor)


def why_not(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """Returns the reason why this call cannot be a fallback, or None if it can."""
    name = private.schema_of(operator).name
    if torch.Tag.inplace_view in operator.tags or any(name == x or name.startswith(f"{x}_") for x in _READ_STRIDES):
        return "it depends on strides, which tensors inside compiled code do not have"
    if instances_in((*args, *kwargs.values()), torch.Generator):
        return "compiled code draws only from the default generator, so it cannot take `generator`"
    if instances_in((*args, *kwargs.values()), torch.ScriptObject, torch.Stream):
        return "it takes an object whose state a program cannot follow"
    return None


class Fallback(Opaque):
    """Calls a PyTorch operator. The results are the new tensors and sizes that it returns, then those it writes to."""

    is_fallback = True
    has_shape_rule = False

    def __init__(self, theirs: Any, kinds: tuple[tuple[bool, torch.device], ...], autocast: Autocasts) -> None:
        """`kinds` say, of each tensor that it takes, whether it is complex and where it lives."""
        self.theirs, self._kinds, self._autocast = theirs, kinds, autocast
        self.operator: Any = SimpleNamespace(schema=Schema.parse(str(private.schema_of(theirs))), name=theirs.__name__)
        self.may_draw = theirs.namespace != "aten" or torch.Tag.nondeterministic_seeded in theirs.tags
        # These are learned from the first run, which the trace makes.
        self.output_spec: Any = None  # What it returns: the class of each result, or the position of a written tensor.
        self.shared: list[tuple[int, int]] = []  # The positions of a result and of an argument that share memory.
        self.devices: list[torch.device] = []  # One for each result.

    @property
    def _identity(self) -> Hashable:
        return self.theirs, self._kinds, self._autocast, repr(self.output_spec)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fallback) and other._identity == self._identity

    def __hash__(self) -> int:
        return hash(self.theirs)

    def written(self, arguments: Sequence[Any]) -> list[Tensor]:
        return []

    def results_in_dead_code(self, arguments: Sequence[Any]) -> tuple[Any, list[Tensor]]:
        return self.results(arguments, self.theirs.namespace != "aten")

    def results(self, arguments: Sequence[Any], is_dead: bool = False) -> tuple[Any, list[Tensor]]:
        is_first, changed = self.output_spec is None, written_positions(self.theirs)
        # ATen's kernels neither keep nor change what they read, so a large weight need not be copied for them.
        copies_all = is_first or self.theirs.namespace != "aten"
        with self._eager_state():
            given = self._given(arguments, range(len(arguments)) if copies_all else changed)
            written = tensors_in([given[position] for position in changed])
            run = LibraryRun(self.theirs, given)
            returned = self._call_without_data(given) if is_dead else self._call_once(run, is_first)
            output_spec = map_leaves(returned, lambda leaf: _spec_of(leaf, written))
            fresh = [x for x, kind in zip(unnested(returned), unnested(output_spec), strict=True) if _is_new(kind)]
            results = [x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=_wide(x)) for x in fresh] + written
            arrays = list(map(as_array, results))
            shared = list(_sharing(results[: len(fresh)], tensors_in(given)))
            if is_first:
                self._refuse_unannounced_writes(arguments, run, written)
                self.output_spec, self.shared, self.devices = output_spec, shared, [x.device for x in results]
        if output_spec != self.output_spec or not set(shared) <= set(self.shared):
            raise BailOut(f"{self} returned other things than it did when traced")
        # The program may reuse an argument's memory before it stores the results.
        return [Tensor(array.copy() if shared else array) for array in arrays], []

    @property
    def reuses_results(self) -> bool:
        """Whether a backward takes what the forward returned, since the kernel may have effects."""
        is_pure = self.theirs.namespace == "aten"
        return not (is_pure or self.shared or written_positions(self.theirs)) and has_own_derivative(self.theirs)

    def run_with_history(
        self, arguments: Sequence[Any], track: Callable[[int, torch.Tensor], Any], results: Sequence[Tensor] = ()
    ) -> list[Any]:
        """Runs the operator under autograd, on `track(position, operand)` for each operand, and returns its results.

        Given the `results`, its kernel does not run.
        """
        positions, known = itertools.count(), zip(results, self.devices, strict=False)

        def rebuilt(kind: Any) -> Any:
            if kind is None:
                return None
            result, device = next(known)
            return from_parts(result, kind is ComplexProxy, device, True) if issubclass(kind, Proxy) else result.item()

        def answer(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            return map_leaves(self.output_spec, rebuilt) if operator is self.theirs else operator(*args, **kwargs)

        with self._eager_state(), torch.enable_grad():
            copies = self._given(arguments, range(len(arguments)))
            given = map_leaves(copies, lambda x: track(next(positions), x) if isinstance(x, torch.Tensor) else x)
            with Answering(answer) if results else nullcontext():
                pairs = zip(unnested(self._call(given)), unnested(self.output_spec), strict=True)
        written = tensors_in([given[position] for position in written_positions(self.theirs)])
        return [x for x, kind in pairs if _is_new(kind)] + written

    def _given(self, arguments: Sequence[Any], copied: Container[int]) -> list[Any]:
        kinds = iter(self._kinds)

        def convert(value: Any, copies: bool) -> Any:
            if isinstance(value, tuple):
                return [convert(item, copies) for item in value]
            return from_parts(value, *next(kinds), copies) if isinstance(value, Tensor) else value

        return [convert(value, at in copied) for at, value in enumerate(arguments)]

    def _call_once(self, run: LibraryRun, is_first: bool) -> Any:
        if self.theirs.namespace == "aten":
            return self._call(run.arguments)
        if is_first:
            run.continue_draws()
        return once(run, partial(self._call, run.arguments))

    def _call_without_data(self, given: list[Any]) -> Any:
        """Asks the fake kernel. PyTorch's own `cond` needs one too, so without it eager has nothing to match."""
        try:
            returned = self._call(map_leaves(given, lambda x: x.to("meta") if isinstance(x, torch.Tensor) else x))
        except RuntimeError:
            return self._call(given)
        device = next((x.device for x in tensors_in(given)), None)
        return map_leaves(returned, lambda x: torch.zeros_like(x, device=device) if isinstance(x, torch.Tensor) else x)

    def _call(self, given: Sequence[Any]) -> Any:
        named = {p.name: value for p, value in zip(parameters_of(self.theirs), given, strict=True) if p.kwarg_only}
        return self.theirs(*given[: len(given) - len(named)], **named)

    def _eager_state(self) -> AbstractContextManager[object]:
        is_usual = self.output_spec is not None and not (any(self._autocast) or private.is_any_autocast_enabled())
        return torch.no_grad() if is_usual else self._whole_eager_state()

    @contextmanager
    def _whole_eager_state(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for key in _LAZY_KEYS if self.output_spec is None else ():
                stack.enter_context(private.excluding_key(key, False))
            stack.enter_context(self._autocast.restored())
            yield

    def _refuse_unannounced_writes(self, arguments: Sequence[Any], run: LibraryRun, written: list[Any]) -> None:
        before = instances_in(arguments, Tensor)
        for old, new in zip(before, tensors_in(run.arguments), strict=True):
            if not any(new is x for x in written) and old.numpy().tobytes() != as_array(new).tobytes():
                run.written = range(len(arguments))  # The call runs in Python, which must make this write too.
                raise UnsupportedError(
                    f"the operator {self} writes to an argument, and its schema does not say so",
                    fix="name the argument in `mutates_args`",
                )


def from_parts(value: Tensor, is_complex: bool, device: torch.device, copies: bool) -> torch.Tensor:
    tensor = tensor_of(value.numpy())
    if is_complex:  # Each pair must be adjacent, and NumPy gives an empty array strides of zero.
        tensor = torch.view_as_complex(tensor.contiguous() if tensor.numel() else tensor.new_empty(tensor.shape))
    return tensor.to(device, copy=copies)


def _spec_of(leaf: Any, written: list[torch.Tensor]) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return None if leaf is None else type(leaf)
    positions = (position for position, tensor in enumerate(written) if tensor is leaf)
    return next(positions, ComplexProxy if leaf.is_complex() else Proxy)


def _is_new(kind: Any) -> bool:
    return isinstance(kind, type)


def _wide(number: Any) -> torch.dtype | None:
    if not isinstance(number, int | float):
        raise UnsupportedError(f"an operator that returns a {type(number).__name__} is not supported")
    return torch.float64 if isinstance(number, float) else None


def as_array(tensor: torch.Tensor) -> Any:
    if tensor.is_complex() and tensor.layout is torch.strided:
        tensor = torch.view_as_real(tensor.resolve_conj())
    readable_dtype(tensor)
    return array_of((tensor.clone() if private.is_zero_tensor(tensor) else tensor.resolve_neg()).cpu())


def _sharing(results: list[torch.Tensor], given: list[torch.Tensor]) -> Iterator[tuple[int, int]]:
    for (number, result), (position, argument) in itertools.product(enumerate(results), enumerate(given)):
        if result.untyped_storage() is argument.untyped_storage():
            yield number, position


class FallbackCall:
    """Records one fallback in the trace. The caller must apply its writes."""

    def __init__(self, tracer: Tracer, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if any(result.real_type.kind() in _PLAIN_NUMBERS for result in private.schema_of(operator).returns):
            raise needs_data(f"turning the result of {operator.name()} into a Python value")
        self._tracer, self._operator = tracer, operator
        self.translator = Translator(tracer, takes_pairs=True)
        self.given = bound(operator, args, kwargs)
        self.targets = tensors_in([self.given[position] for position in written_positions(operator)])
        self.arguments = list(map(self._to_ours, self.given))
        self._operands = instances_in(self.arguments, Tensor)
        self._refuse_overlap()

    def record(self, autocast: Autocasts, needs_grad: bool) -> tuple[Any, list[Tensor]]:
        """Returns what the operator returns, and the new value of each tensor that it writes to."""
        kinds = tuple((x.dtype.is_complex, x.device) for x in tensors_in(self.given))
        primitive = Fallback(self._operator, kinds, autocast)
        with self._keeping_the_generator(primitive.may_draw):
            results = call_opaque(self._tracer, primitive, self.arguments)
        for number, position in primitive.shared:
            result, argument = (self._tracer.alias_of(x).storage for x in (results[number], self._operands[position]))
            result.may_be_view_of(argument)
        remaining, devices = iter(results), iter(primitive.devices)

        def to_torch(kind: Any) -> Any:
            if not _is_new(kind):
                return None if kind is None else self.targets[kind]
            result, device = next(remaining), next(devices)
            return kind(result, needs_grad, device) if issubclass(kind, Proxy) else result.item()

        return map_leaves(primitive.output_spec, to_torch), list(remaining)

    def _to_ours(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(self._to_ours, value))
        if isinstance(value, torch.Tensor):
            return self.translator.traced(value)
        return bool(value) if isinstance(value, SymBool) else value.size if isinstance(value, SymInt) else value

    def _refuse_overlap(self) -> None:
        """Runs eagerly if a written argument may alias another, as a fallback's never do. ATen refuses that itself."""
        storages = [self._tracer.alias_of(operand).storage.perhaps_shared for operand in self._operands]
        for target in self.targets if self._operator.namespace != "aten" else ():
            own = self._tracer.alias_of(self.translator.traced(target)).storage.perhaps_shared
            if sum(other is own for other in storages) > 1:
                raise RunEagerly(f"{self._operator.name()} writes to memory that another of its arguments may share")

    @contextmanager
    def _keeping_the_generator(self, may_draw: bool) -> Iterator[None]:
        """The trace's own run must not use up random numbers, or a first call would differ from the next."""
        generators = [torch.default_generator, *torch.cuda.default_generators] if may_draw else []
        states = [generator.clone_state() for generator in generators]
        try:
            yield
        finally:
            with private.without_function_modes(), private.without_dispatch_modes():
                for generator, state in zip(generators, states, strict=True):
                    generator.set_state(state.get_state())
