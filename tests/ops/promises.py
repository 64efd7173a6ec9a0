"""What holds for every operator, checked on its samples."""

import itertools
import math
import random
import warnings
import zlib
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import torch
from ops.drawing import (
    DTYPES,
    LAYOUTS,
    VALUES,
    NoSamples,
    Setting,
    copied,
    draw,
    for_anyshape,
    mapped,
    tensors_in,
    with_tensors,
)
from ops.entries import ENTRIES, entry
from support import as_numpy, assert_close

import anyshape
from anyshape.dispatch import all_operators

REFUSALS = (RuntimeError, IndexError, ValueError, AssertionError)


def public_operators():
    """Returns the operators with a result to compare. `backward` has none, but makes every gradient here."""
    public = [operator for operator in all_operators() if operator.schema.name.startswith("anyshape::")]
    return [operator for operator in public if operator.name != "backward"]


class Subject:
    """An operator, with its oracle and its samples. `thorough` takes the full cross product of the settings."""

    def __init__(self, operator, thorough=False):
        self.operator, self.thorough = operator, thorough
        self.entry = ENTRIES.get(operator.name) or entry()
        self.required = [one.name for one in operator.schema.arguments if not (one.has_default or one.keyword_only)]
        self.writes = any(one.type.is_written for one in operator.schema.arguments)

    def oracle(self):
        name = self.operator.name.partition(".")[0]
        homes = torch, torch.Tensor, torch.nn.functional, torch.ops.aten
        if found := self.entry.oracle or next((getattr(home, name) for home in homes if hasattr(home, name)), None):
            return found
        raise NoSamples(self.operator, f"PyTorch has no `{name}`", "oracle=lambda x: ...")

    def call(self, function, arguments):
        named = {name: value for name, value in arguments.items() if name not in self.required}
        with warnings.catch_warnings(action="ignore"):
            return function(*(arguments[name] for name in self.required), **named)

    def settings(self, count, dtypes=DTYPES, values=VALUES):
        """Every dtype, shape, layout and kind of value comes soon. Half of a short list has the first dtype."""
        shapes, seed = self.entry.shapes, zlib.crc32(self.operator.name.encode())
        if self.thorough:
            chosen = list(itertools.product(dtypes, shapes, LAYOUTS, values))
            random.Random(seed).shuffle(chosen)
        else:
            shuffler = random.Random(seed)
            weighted = [*dtypes, *dtypes[:1] * (len(dtypes) // 2)]
            columns = [
                shuffler.sample(one, len(one)) for _ in range(count) for one in (weighted, shapes, LAYOUTS, values)
            ]
            chosen = list(zip(*(itertools.chain(*columns[i::4]) for i in range(4)), strict=False))[:count]
        return [Setting(*one, seed + i) for i, one in enumerate(chosen)]

    def sample(self, setting):
        """Draws a sample, or returns None if the entry drops it."""
        if self.writes and setting.layout == "expanded":  # PyTorch lets a few operators write to one, and warns.
            setting = setting._replace(layout="stepped")
        arguments = draw(self.operator, self.entry.recipes, setting)
        return arguments if self.entry.keep(**arguments) else None

    def samples(self, *args, **kwargs):
        drawn = ((setting, self.sample(setting)) for setting in self.settings(*args, **kwargs))
        return ((setting, arguments) for setting, arguments in drawn if arguments is not None)

    def ours(self, arguments):
        """Returns the result, or the error."""
        try:
            return self.call(self.operator, arguments)
        except anyshape.Error as error:
            return error

    def accepts(self, arguments):
        return arguments is not None and not isinstance(self.ours(for_anyshape(arguments)), Exception)

    def require_samples(self, found, what):
        if not found:
            raise NoSamples(self.operator, f"no valid sample {what}", "argument=lambda d: ..., ranks=[...]")

    @contextmanager
    def noting(self, arguments):
        try:
            yield
        except Exception as error:
            brief = mapped(arguments, torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)} strides {x.stride()}")
            error.add_note(f"in {self.operator.name} of {brief}")
            error.add_note(f"whose tensors are {tensors_in(arguments)}")
            raise


def types_of(result):
    return [(tuple(x.shape), str(x.dtype).removeprefix("torch.")) for x in tensors_in(result)]


def _shares_memory(result, arguments):
    return [np.shares_memory(as_numpy(y), as_numpy(x)) for y in tensors_in(result) for x in tensors_in(arguments)]


def check_against_pytorch(subject):
    """Checks values, dtypes, writes, aliasing and refusals."""
    oracle, valid = subject.oracle(), []
    for setting, arguments in subject.samples(75):
        theirs, ours = copied(arguments), for_anyshape(arguments)
        with subject.noting(arguments):
            actual = subject.ours(ours)
            try:
                expected = subject.call(oracle, theirs)
            except TypeError:  # PyTorch has no overload for these, so nothing defines the answer.
                continue
            except REFUSALS as refusal:
                lacks_kernel = setting.dtype in subject.entry.wider and "not implemented for" in str(refusal)
                lacks_kernel |= "INTERNAL ASSERT FAILED" in str(refusal)
                assert lacks_kernel or isinstance(actual, anyshape.Error), f"PyTorch raises, and we do not: {refusal}"
                continue
            if isinstance(actual, anyshape.UnsupportedError):
                continue
            if isinstance(actual, anyshape.Error):
                # With no element to compute, many of PyTorch's kernels return before they check their arguments.
                has_work = all(x.numel() for x in tensors_in([expected, arguments]))
                has_work &= not _refused_with_an_axis(subject, oracle, arguments)
                is_excused = not isinstance(actual, anyshape.ShapeError) or _refused_with_elements(
                    subject, oracle, setting
                )
                assert is_excused and not has_work, f"we raise, and PyTorch does not: {actual}"
                continue
            assert types_of(actual) == types_of(expected)
            if not subject.entry.arbitrary:
                assert_close(actual, expected)
            assert_close(tensors_in(ours), tensors_in(theirs))
            assert _shares_memory(actual, ours) == _shares_memory(expected, theirs), "only one result is a view"
            if any(x.numel() for x in tensors_in(expected)):
                valid.append(arguments)
    subject.require_samples(len(valid) >= 3, "has elements, or too few do")
    for argument in subject.operator.schema.arguments:
        subject.require_samples(any(argument.name in one for one in valid), f"gives `{argument.name}`")


def _refused_with_elements(subject, oracle, setting):
    filled = setting._replace(shape=tuple(size or 3 for size in setting.shape))
    try:
        subject.call(oracle, draw(subject.operator, subject.entry.recipes, filled))
    except REFUSALS:
        return True
    return False


def _refused_with_an_axis(subject, oracle, arguments):
    """Some of PyTorch's kernels copy a tensor with no axes before they look at its dtype."""
    try:
        subject.call(oracle, mapped(copied(arguments), torch.Tensor, torch.atleast_1d))
    except REFUSALS as refusal:
        return "not implemented for" in str(refusal)
    return False


def check_shape_rule(subject):
    """Checks the operator on Meta tensors, which have no data."""
    compared = 0
    for _, arguments in subject.samples(30):
        with subject.noting(arguments):
            ours = for_anyshape(arguments)
            without_data = mapped(ours, anyshape.Tensor, lambda x: x.to("meta"))
            if any(argument.name == "device" for argument in subject.operator.schema.arguments):
                without_data["device"] = "meta"
            real, predicted = subject.ours(ours), subject.ours(without_data)
            if isinstance(real, Exception):
                continue
            compared += 1
            if not (subject.entry.needs_data and isinstance(predicted, anyshape.DataDependentError)):
                assert not isinstance(predicted, Exception), predicted
                assert types_of(predicted) == types_of(real)
                assert {x.device for x in tensors_in(predicted)} <= {"meta"}
    subject.require_samples(compared, "was found")


def passed_for(samples):
    """What the compiled function is given: every tensor, and in every other sample the numbers too."""
    return [ours if i % 2 else tensors_in(ours) for i, ours in enumerate(map(for_anyshape, samples))]


def compiled_for(subject, samples):
    """Makes one function that runs all the samples."""
    constants = [mapped(for_anyshape(arguments), anyshape.Tensor, lambda _: ...) for arguments in samples]
    operator, required, writes = subject.operator, tuple(subject.required), subject.writes

    def run_all(passed):
        if writes:  # The samples stay as they are, to be compared afterwards.
            passed = mapped(passed, anyshape.Tensor, lambda x: x.clone())
        calls = [dict(own) if i % 2 else with_tensors(constants[i], own) for i, own in enumerate(passed)]
        return [operator(*[call.pop(name) for name in required], **call) for call in calls]

    return anyshape.compile(run_all, strict=True)


def assert_compiled_matches(subject, fast, samples):
    passed = passed_for(samples)
    for arguments, actual in zip(samples, fast(passed), strict=True):
        with subject.noting(arguments):
            assert_close(actual, subject.ours(for_anyshape(arguments)))
    assert_close(tensors_in(passed), tensors_in(samples))
    assert fast.eager_calls == 0


def at_other_sizes(subject, setting, arguments, numbers_may_differ):
    """The same call on tensors of other sizes, if that is valid."""
    other = subject.sample(setting._replace(shape=tuple({0: 2, 3: 7, 5: 9, 19: 0}.get(n, n) for n in setting.shape)))
    outlines = [mapped(one, torch.Tensor, lambda x: (x.dtype, x.ndim)) for one in (other, arguments)]
    return other if (numbers_may_differ or outlines[0] == outlines[1]) and subject.accepts(other) else arguments


def check_compiled(subject):
    """Checks compiled code against the eager kernels, at two sets of sizes."""
    valid, invalid = [], []
    count = 60 if subject.thorough else 1 if subject.entry.slow_to_compile else 2
    for setting, arguments in subject.samples(75):
        if subject.accepts(arguments):
            if valid or all(x.numel() for x in tensors_in(arguments)):  # The first has work to do.
                valid.append((setting, arguments))
        elif not subject.accepts(mapped(arguments, torch.Tensor, torch.Tensor.contiguous)):  # Graphs have no strides.
            invalid.append(arguments)
        if len(valid) == count:
            break
    subject.require_samples(valid, "was found")
    refusals = [anyshape.UnsupportedError] * subject.entry.arbitrary
    size = 1 if refusals else 10
    for batch in (valid[i : i + size] for i in range(0, len(valid), size)):
        samples = [arguments for _, arguments in batch]
        fast = compiled_for(subject, samples)
        with suppress(*refusals):
            assert_compiled_matches(subject, fast, samples)
            assert_compiled_matches(
                subject, fast, [at_other_sizes(subject, *one, i % 2) for i, one in enumerate(batch)]
            )
    for arguments in invalid[: 20 if subject.thorough else 1]:
        with subject.noting(arguments), pytest.raises(anyshape.Error):
            compiled_for(subject, [arguments])(passed_for([arguments]))


def _floats_in(value):
    return [x for x in tensors_in(value) if "float" in str(x.dtype)]


def _smooth_samples(subject, values):
    """Returns the samples that are float64 throughout, with finite results, and each with a weight for every result."""
    for setting in subject.settings(30, [torch.float64], [values]):
        if values == "spread" and setting.layout == "expanded":  # Its rows tie.
            continue
        for arguments in map(subject.sample, [setting, setting._replace(values="unit")]):
            if not subject.accepts(arguments):
                continue
            results = _floats_in(subject.ours(for_anyshape(arguments)))
            floats = [as_numpy(x) for x in (*_floats_in(arguments), *results)]
            if results and _floats_in(arguments) and all(x.dtype == float and np.isfinite(x).all() for x in floats):
                generator = np.random.default_rng(setting.seed)
                yield arguments, [torch.tensor(generator.uniform(0.5, 1.5, y.shape)) for y in results]
                break


def _weighted_sum(subject, function, arguments):
    """Returns the operator as a function of a list: the floating-point arguments, and then the weights."""

    def total(variables):
        remaining = iter(variables)
        tensors = [next(remaining) if _floats_in(x) else x for x in tensors_in(arguments)]
        call = with_tensors(arguments, [x.clone() for x in tensors] if subject.writes else tensors)
        return sum(
            (y * weight).sum() for y, weight in zip(_floats_in(subject.call(function, call)), remaining, strict=True)
        )

    return total


def gradient_is_slope(function, variables, generator, step=1e-6):
    """Raises if it is not. Returns False where differences cannot tell, as beside a pole or a jump."""
    for position, gradient in enumerate(anyshape.grad(function)(variables)):
        x = variables[position]
        assert types_of(gradient) == types_of(x)
        direction = anyshape.tensor(np.asarray(generator.uniform(-1, 1, x.shape)))

        def difference(step, x=x, position=position, direction=direction):
            above, below = (
                function([*variables[:position], x + direction * move, *variables[position + 1 :]]).item()
                for move in (step, -step)
            )
            return pytest.approx((above - below) / (2 * step), rel=1e-5, abs=1e-8 * max(abs(above), 1))

        if (slope := (gradient * direction).sum().item()) != (expected := difference(step)):
            # The error of a difference grows with its step, so one that is not to be trusted moves with it.
            assert difference(math.e * step).expected != expected, f"variable {position} has {slope}, not {expected}"
            return False
    return True


def _is_differentiable(subject):
    takes_floats = (
        _floats_in(arguments) and subject.accepts(arguments) and _floats_in(subject.ours(for_anyshape(arguments)))
        for _, arguments in subject.samples(20, [torch.float64])
    )
    return subject.entry.differentiable and not subject.entry.arbitrary and any(takes_floats)


def check_derivatives(subject):
    """Checks first and second derivatives against central differences along a random direction."""
    generator, checked = np.random.default_rng(0), 0
    for arguments, weights in _smooth_samples(subject, "spread"):
        if checked == 2 and not subject.thorough:
            break
        ours = for_anyshape(arguments)
        total = _weighted_sum(subject, subject.operator, ours)
        variables = [*_floats_in(ours), *map(anyshape.from_dlpack, weights)]
        directions = [anyshape.tensor(np.asarray(generator.uniform(-1, 1, x.shape))) for x in variables]

        def slope(variables, total=total, directions=directions):
            return sum((g * one).sum() for g, one in zip(anyshape.grad(total)(variables), directions, strict=True))

        with subject.noting(arguments):
            is_smooth = [gradient_is_slope(function, variables, generator) for function in (total, slope)]
        checked += all(is_smooth) and all(x.numel() for x in variables)
    subject.require_samples(checked, "is finite and float64 throughout")


def check_gradients_at_ties(subject):
    """Where there is no slope, as at the kink of relu, PyTorch defines the gradient."""
    for arguments, weights in itertools.islice(_smooth_samples(subject, "coarse"), None if subject.thorough else 6):
        theirs, ours = copied(arguments), for_anyshape(arguments)
        variables = [*(x.requires_grad_() for x in _floats_in(theirs)), *weights]
        try:
            total = _weighted_sum(subject, subject.oracle(), theirs)(variables)
            expected = torch.autograd.grad(total, _floats_in(theirs), materialize_grads=True)
        except (TypeError, *REFUSALS):  # PyTorch has no such gradient.
            continue
        with subject.noting(arguments):
            total = _weighted_sum(subject, subject.operator, ours)
            actual = anyshape.grad(total)([*_floats_in(ours), *map(anyshape.from_dlpack, weights)])
            if all(gradient.isfinite().all() for gradient in expected):
                assert_close(actual[: len(expected)], expected)


def check_gradients(subject):
    if _is_differentiable(subject):
        check_derivatives(subject)
        if subject.entry.orders_ties:
            check_gradients_at_ties(subject)


CHECKS = [check_against_pytorch, check_shape_rule, check_compiled, check_gradients]
