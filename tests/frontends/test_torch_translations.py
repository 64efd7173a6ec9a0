"""Compiled PyTorch code gives what eager PyTorch gives."""

import pytest
import torch
from frontends import torch_cases as cases
from frontends.cases import (
    ANY_SIZE,
    NOT_EMPTY,
    assert_both_raise,
    assert_cases_match,
    assert_refused,
    function_of,
    lines,
)
from frontends.test_random import DRAWS
from frontends.torch_cases import NAMESPACE, inputs
from torch.utils._python_dispatch import TorchDispatchMode

import anyshape
from anyshape.frontends.torch.aten import TRANSLATIONS


@pytest.mark.parametrize("family", cases.AT_ANY_SIZE)
def test_one_program_matches_eager_at_every_size(family):
    assert_cases_match(lines(cases.AT_ANY_SIZE[family]), inputs, NAMESPACE, ANY_SIZE)


@pytest.mark.parametrize("family", cases.WHEN_NOT_EMPTY)
def test_one_program_matches_eager_at_every_size_above_zero(family):
    assert_cases_match(lines(cases.WHEN_NOT_EMPTY[family]), inputs, NAMESPACE, NOT_EMPTY)


def test_results_whose_number_or_rank_follows_the_sizes_match_eager():
    assert_cases_match([cases.WITH_A_PROGRAM_FOR_SOME_SIZES], inputs, NAMESPACE, ANY_SIZE[:3], programs=None)


@pytest.mark.parametrize("case", cases.INVALID)
def test_what_eager_refuses_is_refused(case):
    assert_both_raise(case, inputs(3, 5), NAMESPACE)


@pytest.mark.parametrize("case", cases.REFUSED)
def test_a_missing_operator_is_named_with_the_users_line(case):
    assert_refused(case, cases.REFUSED[case], inputs(3, 5), NAMESPACE)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.add(str(operator))  # PyTorch may make a second object for one overload.
        return operator(*args, **kwargs or {})


def overloads_served_by(key):
    name, _, only = key.partition(".")
    packet = getattr(torch.ops.aten, name)
    for overload in [only] if only else packet.overloads():
        operator = getattr(packet, overload)
        is_for_tensors = torch._C._dispatch_has_kernel(operator.name())  # The others are TorchScript's.
        takes = operator._schema.arguments
        if is_for_tensors and not any(argument.is_out for argument in takes):
            yield operator


def test_every_overload_that_is_translated_has_a_case():
    class Traced(Exception):
        pass

    recorder, arguments = Recorder(), inputs(3, 5)

    def trace_all(**arguments):
        with recorder:
            for family in *cases.AT_ANY_SIZE.values(), *cases.WHEN_NOT_EMPTY.values():
                function_of(lines(family), arguments, NAMESPACE)(**arguments)
            for draw in DRAWS.values():
                draw(arguments["x"].flatten().sigmoid())
            for case in cases.REFUSED:
                with pytest.raises((anyshape.UnsupportedError, anyshape.DataDependentError)):
                    function_of([case], arguments, NAMESPACE)(**arguments)
        raise Traced(set(recorder.seen))  # A trace that fails leaves all state as it found it.

    with pytest.raises(Traced) as traced:
        anyshape.compile(trace_all)(**arguments)
    served = {str(operator) for key in TRANSLATIONS for operator in overloads_served_by(key)}
    assert sorted(served - traced.value.args[0]) == []
