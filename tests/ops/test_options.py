"""Every operator that makes or moves a tensor takes the tensor options one way, through one adapter."""

import pytest
import torch
from ops.drawing import for_anyshape
from ops.promises import Subject, public_operators

import anyshape
from anyshape.dispatch import Alias
from anyshape.ops.creation import full

OPTIONS = ["ScalarType? dtype=None", "Layout? layout=None", "Device? device=None", "bool? pin_memory=None"]
NAMES = ["dtype", "layout", "device", "pin_memory"]


def takes_a_tensor(operator):
    return any(argument.type.base == "Tensor" for argument in operator.schema.arguments)


def should_take_options(operator):
    name = operator.name.partition(".")[0]
    has_one = any(argument.name in NAMES[1:] for argument in operator.schema.arguments)
    return has_one or not takes_a_tensor(operator) or name == "to" or name.endswith("_like") or name.startswith("new_")


OPERATORS = list(filter(should_take_options, public_operators()))
every_operator = pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)


def plain_samples(operator):
    """Returns valid arguments that give no option, as PyTorch takes them."""
    subject = Subject(operator)
    samples = [{name: one[name] for name in one if name not in NAMES} for _, one in subject.samples(40)]
    samples = list(filter(subject.accepts, samples))
    assert len(samples) >= 3
    return subject, samples


def test_the_walk_finds_each_kind():
    assert {"zeros", "arange", "randint.low", "ones_like", "new_full", "to"} <= {one.name for one in OPERATORS}


@every_operator
def test_options_are_optional_keyword_only_and_adjacent(operator):
    keywords = [str(argument) for argument in operator.schema.arguments if argument.keyword_only]
    assert ", ".join(OPTIONS) in ", ".join(keywords)


@every_operator
def test_options_pass_through_the_one_adapter(operator):
    kernel, adapter = (one.kernels()[Alias.CompositeImplicitAutograd] for one in (operator, full))
    assert kernel.__code__ is adapter.__code__
    assert kernel.__qualname__.startswith("with_options.")


@every_operator
def test_none_means_the_default_or_the_inputs_own(operator):
    subject, samples = plain_samples(operator)
    for sample in samples:
        arguments = for_anyshape(sample) | dict.fromkeys(NAMES)
        if takes_a_tensor(operator):
            for x in arguments["x"], arguments["x"].to("meta"):
                result = subject.call(operator, arguments | {"x": x})
                assert (result.dtype, result.device) == (x.dtype, x.device)
        else:
            result, expected = subject.call(operator, arguments), subject.call(subject.oracle(), sample)
            assert (getattr(torch, result.dtype.name), result.device) == (expected.dtype, "cpu")


@every_operator
def test_a_given_option_is_honoured_or_refused(operator):
    subject, samples = plain_samples(operator)
    for arguments in map(for_anyshape, samples[:5]):
        for device in "cpu", "meta":
            options = {"dtype": anyshape.float64, "layout": "strided", "device": device, "pin_memory": False}
            result = subject.call(operator, arguments | options)
            assert (result.dtype, result.device) == (anyshape.float64, device)
        for option, cause in (
            ({"layout": "sparse_coo"}, "layout"),
            ({"device": "xla"}, "device"),
            ({"pin_memory": True}, "pinned"),
        ):
            with pytest.raises(anyshape.UnsupportedError, match=cause):
                subject.call(operator, arguments | option)
