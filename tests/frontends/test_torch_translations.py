"""Compiled PyTorch code gives what eager PyTorch gives."""

import pytest
import torch
from frontends import torch_cases as cases
from frontends.cases import ANY_SIZE, NOT_EMPTY, assert_both_raise, assert_cases_match, assert_refused, function_of
from frontends.test_random import DRAWS
from frontends.torch_cases import NAMESPACE, inputs
from support import lines

import anyshape
from anyshape.frontends.torch.aten import TRANSLATIONS
from anyshape.frontends.torch.tracing.dispatch_mode import TracingDispatchMode
from anyshape.system.cpython import without_events


@pytest.mark.parametrize("family", cases.AT_ANY_SIZE)
def test_one_program_matches_eager_at_every_size(family):
    assert_cases_match(lines(cases.AT_ANY_SIZE[family]), inputs, NAMESPACE, ANY_SIZE)


@pytest.mark.parametrize("family", cases.WHEN_NOT_EMPTY)
def test_one_program_matches_eager_at_every_size_above_zero(family):
    assert_cases_match(lines(cases.WHEN_NOT_EMPTY[family]), inputs, NAMESPACE, NOT_EMPTY)


@pytest.mark.slow
@pytest.mark.parametrize("family", cases.RARER)
def test_one_program_matches_eager_for_rarer_operators(family):
    sizes = NOT_EMPTY if family in ("resampling", "spectra") else ANY_SIZE  # Eager refuses those of empty tensors.
    assert_cases_match(lines(cases.RARER[family]), inputs, NAMESPACE, sizes)


def test_results_whose_number_or_rank_follows_the_sizes_match_eager():
    assert_cases_match([cases.WITH_A_PROGRAM_FOR_SOME_SIZES], inputs, NAMESPACE, ANY_SIZE[:3], programs=None)


@pytest.mark.parametrize("case", cases.INVALID)
def test_what_eager_refuses_is_refused(case):
    assert_both_raise(case, inputs(3, 5), NAMESPACE)


@pytest.mark.parametrize("case", cases.REFUSED)
def test_a_missing_operator_is_named_with_the_users_line(case):
    assert_refused(case, cases.REFUSED[case], inputs(3, 5), NAMESPACE)


@pytest.fixture
def seen(monkeypatch):
    """Collects the overloads that traced code calls, without those that a decomposition calls for it."""
    seen, running, dispatch = set(), [], TracingDispatchMode.__torch_dispatch__

    @without_events  # A trace undoes the changes that it observes.
    def noting(self, operator, *args, **kwargs):
        if not running:
            seen.add(str(operator))  # PyTorch may make a second object for one overload.
        running.append(operator)
        try:
            return dispatch(self, operator, *args, **kwargs)
        finally:
            running.pop()

    monkeypatch.setattr(TracingDispatchMode, "__torch_dispatch__", noting)
    return seen


def overloads_served_by(key):
    """Leaves out the overloads for named axes, which PyTorch 2.11 still has."""
    name, _, only = key.partition(".")
    packet = getattr(torch.ops.aten, name)
    for overload in [only] if only else packet.overloads():
        operator = getattr(packet, overload)
        is_for_tensors = torch._C._dispatch_has_kernel(operator.name())  # The others are TorchScript's.
        takes = operator._schema.arguments
        if is_for_tensors and not any(argument.is_out for argument in takes) and "name" not in overload.lower():
            yield operator


class Traced(Exception):
    pass


def trace_only(function):
    def traced(**arguments):
        function(**arguments)
        raise Traced  # Nothing need be compiled.

    with pytest.raises((Traced, anyshape.UnsupportedError, anyshape.DataDependentError)):
        anyshape.compile(traced, strict=True)(**inputs(3, 5))


def test_every_overload_that_is_translated_has_a_case(seen):
    families = [*cases.AT_ANY_SIZE.values(), *cases.WHEN_NOT_EMPTY.values(), *cases.RARER.values(), *cases.REFUSED]
    functions = [function_of(lines(family), inputs(3, 5), NAMESPACE) for family in families]
    functions += [lambda x, draw=draw, **_: draw(x.flatten().sigmoid()) for draw in DRAWS.values()]
    served = {str(operator) for key in TRANSLATIONS for operator in overloads_served_by(key)}
    for function in functions:
        trace_only(function)
    missing = served - seen
    assert not missing, " ".join(sorted(missing))
