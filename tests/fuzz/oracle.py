"""What eager PyTorch gives for a case, and how far rounding alone could move each element.

A value is *exact* if it came from whole numbers by arithmetic that had nothing to round. It must be equal. Only exact
values reach a comparison, a floor or a sort. Any other element is held against eager in a higher precision. It may
differ by what eager's own result does, when each inexact step has its operands and its result shaken by a unit or so in
the last place.
"""

import contextlib
import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from fuzz.extended import ExtendedPrecision
from fuzz.quirks import eager_is_unreliable, repeats_memory
from torch.nn.attention import SDPBackend, sdpa_kernel

_MOST_ELEMENTS, _MOST_AXES, _LARGEST = 60_000, 6, 10_000
_MOST_SHAKES, _MARGIN = 24, 4
EAGER_ERRORS = RuntimeError, IndexError, TypeError, ValueError, ArithmeticError, AssertionError


class Invalid(Exception):
    """Eager rejects the step, or its result cannot be judged."""


def _both_branches(predicate, first, second):
    """Eager's own `cond` would start Dynamo."""
    one, other = first(), second()
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        raise Invalid
    return one if predicate else other


_NAMESPACE = {"torch": torch, "F": F, "math": math, "cond": _both_branches}


@lru_cache(256)
def _code(step):
    return compile(step.text.replace("torch.cond(", "cond("), "<step>", "exec" if step.kind == "write" else "eval")


def _is_small_and_whole(x):
    """In quarters at the finest, and so small that products of two of them can be summed exactly."""
    if not x.is_floating_point() or not x.numel():
        return True
    limit, x = min(0.5 / torch.finfo(x.dtype).eps, 1024), x.detach().nan_to_num(0, 0, 0)
    largest = float(x.abs().max())
    return largest <= limit and not (x * 4 if largest * 4 <= limit else x).frac().any()


class Run:
    """One eager call, a step at a time."""

    def __init__(self, case, call, carried=None):
        self.case, self.call, self.carried = case, call, carried
        self.values = {name: data.make() for name, data in (call | case.weights).items()}
        if carried is not None:
            self.values[next(iter(call))] = carried.clone()
        self.leaves = track_gradients(self.values) if case.has_gradients else {}
        self.inexact = set()
        self._is_finite = all(data.fill != "special" for data in call.values())

    def take(self, step):
        needs_exact = step.kind in ("jump", "write") or (step.kind == "kink" and self.case.has_gradients)
        is_exact = self.inexact.isdisjoint(step.operands)
        if (needs_exact and not is_exact) or (step.kind == "write" and repeats_memory(self.values[step.name])):
            raise Invalid
        try:
            result = self._evaluate(step)
        except EAGER_ERRORS as error:
            raise Invalid from error
        if not isinstance(result, torch.Tensor) or result.numel() > _MOST_ELEMENTS or result.dim() > _MOST_AXES:
            raise Invalid
        if eager_is_unreliable(self.case, step, self.values, result):
            raise Invalid
        if result.is_floating_point():
            sizes = result.detach().abs() if self._is_finite else result.detach().nan_to_num(0, 0, 0).abs()
            if result.numel() and not sizes.max() < _LARGEST:
                raise Invalid
            is_exact = is_exact and step.kind != "smooth" and _is_small_and_whole(result)
        if not is_exact and (step.kind == "write" or not result.is_floating_point()):
            raise Invalid
        if result.requires_grad and "_norm(" in step.text:  # Eager's backward of batch norm misreads some strides.
            result.register_hook(lambda x: x if x is None else x.clone(memory_format=torch.contiguous_format))
        self.values[step.name] = result
        (self.inexact.discard if is_exact else self.inexact.add)(step.name)

    def _evaluate(self, step, replaced=()):
        # The backward of eager's fused attention is wrong in a row that a huge bias hides whole.
        with sdpa_kernel(SDPBackend.MATH) if self.case.has_gradients else contextlib.nullcontext():
            result = eval(_code(step), _NAMESPACE | self.values | dict(replaced))
        return self.values[step.name] if step.kind == "write" else result

    def outcome(self):
        """The results, the arguments as they were left, and the gradients."""
        results = [self.values[name] for name in self.case.results]
        return outcome_of(self.case, results, {name: self.values[name] for name in self.call}, self.leaves)


def track_gradients(tensors):
    return {name: x.requires_grad_() for name, x in tensors.items() if x.is_floating_point()}


def outcome_of(case, results, arguments, leaves):
    outcome = dict(zip(case.results, results, strict=True)) | {f"argument {name}": x for name, x in arguments.items()}
    if roots := [(seed, x) for seed, x in enumerate(results) if case.has_gradients and x.requires_grad]:
        seeds = [
            torch.randint(-2, 3, x.shape, generator=torch.Generator().manual_seed(n)).to(x.dtype) for n, x in roots
        ]
        loss = sum((x * seed).sum() for (_, x), seed in zip(roots, seeds, strict=True))
        gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
    else:
        gradients = [None] * len(leaves)
    for (name, x), gradient in zip(leaves.items(), gradients, strict=True):
        outcome[f"gradient of {name}"] = torch.zeros_like(x) if gradient is None else gradient
    return {name: x.detach() for name, x in outcome.items()}


def _shaken(x, floor=0.0):
    """Each element moves by up to two units in its last place, and in that of `floor`."""
    if x is None or not x.is_floating_point():
        return x
    relative, absolute = (torch.rand((2, *x.shape), dtype=torch.float64) * 4 - 2) * torch.finfo(x.dtype).eps
    return (x * (1 + relative) + absolute * floor).to(x.dtype)


class _Shake(torch.autograd.Function):
    """A function such as `1 + erf` is accurate only beside one, and its gradient only beside the one given."""

    @staticmethod
    def forward(context, x, floor, gradient_floor, is_result):
        context.gradient_floor, context.is_result = gradient_floor, is_result
        return _shaken(x, floor)

    @staticmethod
    def backward(context, gradient):
        if context.is_result:
            context.gradient_floor.append(float(gradient.nan_to_num(0, 0, 0).abs().max()) if gradient.numel() else 0)
        return _shaken(gradient.contiguous(), 0 if context.is_result else sum(context.gradient_floor)), None, None, None


class _ShakenRun(Run):
    def __init__(self, plain):
        super().__init__(plain.case, plain.call, plain.carried)
        for step in self.case.steps:
            if step.name in plain.inexact:
                self.values[step.name] = self._shake(step)
            else:
                self.values[step.name] = result = self._evaluate(step)
                if result.requires_grad and not result._is_view():  # A hook on a written view crashes eager.
                    result.register_hook(_shaken)

    def _shake(self, step):
        floors, is_smooth = [], step.kind == "smooth"
        floats = [name for name in step.operands if self.values[name].is_floating_point()]
        is_steady = step.kind == "jump" or (step.kind == "kink" and self.case.has_gradients)
        operands = {name: _Shake.apply(self.values[name], 0, floors, False) for name in floats if not is_steady}
        return _Shake.apply(self._evaluate(step, operands), int(is_smooth), floors if is_smooth else [], True)


class Expectation:
    """Of one call."""

    def __init__(self, case, call, carried=None):
        self.run = Run(case, call, carried)
        for step in case.steps:
            self.run.take(step)
        try:
            self.outcome = self.run.outcome()
        except EAGER_ERRORS as error:
            raise Invalid from error
        self._shaken, self._precise = [], {}

    def is_inexact(self, name):
        return name in self.run.inexact or name.startswith("gradient")

    def right_value(self, name):
        """Eager's own rounding can exceed the tolerance, and must not be held against a result that is more exact."""
        eagers = self.outcome[name]
        if not self.is_inexact(name) or eagers.dtype not in (torch.float32, torch.float64) or not eagers.numel():
            return eagers
        precise = self._precise_outcome(eagers.dtype).get(name)
        if precise is None or precise.shape != eagers.shape:
            return eagers
        precise = precise.double().where(precise.isfinite() & eagers.isfinite(), eagers)
        distance, size = (x.abs().nan_to_num(0, 0).max() for x in (precise - eagers, eagers))
        # Further apart, the dtype is part of what the program means, as when a huge bias swallows a score.
        return precise if distance <= size.clamp(min=1) * torch.finfo(eagers.dtype).eps ** 0.5 else eagers

    def _precise_outcome(self, dtype):
        """Above that dtype. It is empty if eager rejects the program there."""
        if dtype not in self._precise:
            case, carried = self.run.case.in_float64(self.run.call), self.run.carried
            self._precise[dtype] = {}
            carried = carried.double() if carried is not None and carried.is_floating_point() else carried
            for default in torch.float32, torch.float64:  # A function of integers may have to meet a float64 weight.
                with contextlib.suppress(Invalid), contextlib.ExitStack() as stack:
                    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                    torch.set_default_dtype(default)
                    if dtype is torch.float64:
                        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                        stack.enter_context(ExtendedPrecision())
                    self._precise[dtype] = Expectation(case, case.calls[0], carried).outcome
                    break
        return self._precise[dtype]

    def wrong_elements(self, name, got, ignored=None):
        wanted = self.outcome[name]
        wrong = (got != wanted) & ~(got.isnan() & wanted.isnan())
        if ignored is not None:
            wrong &= ~ignored
        if not self.is_inexact(name) or not wrong.any():
            return wrong
        error = (got.double() - self.right_value(name).double()).abs().nan_to_num(math.inf, math.inf)
        wrong &= ~(error <= wanted.double().abs().nan_to_num(0, 0) * torch.finfo(wanted.dtype).eps)
        for number in range(_MOST_SHAKES):
            if not wrong.any():
                break
            shaken = self._shaken_outcome(number)[name]
            moved = (shaken.double() - wanted.double()).abs().nan_to_num(math.inf, math.inf)
            wrong &= (error > _MARGIN * moved) | (shaken == wanted) | (shaken.isnan() & wanted.isnan())
        return wrong

    def _shaken_outcome(self, number):
        if number == len(self._shaken):
            torch.default_generator.manual_seed(number)
            self._shaken.append(_ShakenRun(self.run).outcome())
        return self._shaken[number]


def expectations_of(case):
    expectations = []
    for call in case.calls:
        carried = expectations[-1].outcome[case.results[0]] if case.carries and expectations else None
        expectations.append(Expectation(case, call, carried))
    return expectations
