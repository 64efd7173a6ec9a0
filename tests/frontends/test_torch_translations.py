"""Compiled PyTorch code gives what eager PyTorch gives."""

from contextlib import suppress

import pytest
import torch
from frontends import torch_cases as cases
from frontends.cases import ANY_SIZE, NOT_EMPTY, assert_both_raise, assert_cases_match, assert_refused, function_of
from frontends.test_random import DRAWS
from frontends.torch_cases import NAMESPACE, inputs
from support import lines
from torch.utils._python_dispatch import TorchDispatchMode

import anyshape
from anyshape.frontends.torch.aten import TRANSLATIONS


@pytest.mark.parametrize("family", cases.AT_ANY_SIZE)
def test_one_program_matches_eager_at_every_size(family):
    assert_cases_match(lines(cases.AT_ANY_SIZE[family]), inputs, NAMESPACE, ANY_SIZE)


@pytest.mark.parametrize("family", cases.WHEN_NOT_EMPTY)
def test_one_program_matches_eager_at_every_size_above_zero(family):
    assert_cases_match(lines(cases.WHEN_NOT_EMPTY[family]), inputs, NAMESPACE, NOT_EMPTY)


@pytest.mark.slow
@pytest.mark.parametrize("family", cases.RARER)
def test_one_program_matches_eager_for_rarer_operators(family):
    assert_cases_match(lines(cases.RARER[family]), inputs, NAMESPACE, NOT_EMPTY if family == "resampling" else ANY_SIZE)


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


def overloads_called_by(function):
    def traced(**arguments):
        with Recorder() as recorder, suppress(anyshape.UnsupportedError, anyshape.DataDependentError):
            function(**arguments)
        raise Traced(recorder.seen)  # Nothing need be compiled.

    with pytest.raises(Traced) as raised:
        anyshape.compile(traced)(**inputs(3, 5))
    return raised.value.args[0]


def test_every_overload_that_is_translated_has_a_case():
    families = [*cases.AT_ANY_SIZE.values(), *cases.WHEN_NOT_EMPTY.values(), *cases.RARER.values(), *cases.REFUSED]
    functions = [function_of(lines(family), inputs(3, 5), NAMESPACE) for family in families]
    functions += [lambda x, draw=draw, **_: draw(x.flatten().sigmoid()) for draw in DRAWS.values()]
    served = {str(operator) for key in TRANSLATIONS for operator in overloads_served_by(key)}
    missing = served.difference(*map(overloads_called_by, functions))
    assert not missing, " ".join(sorted(missing))
