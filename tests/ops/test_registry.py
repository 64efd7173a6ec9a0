"""An operator is tested by being defined. entries.py says how to help the generator where it needs help."""

import numpy as np
import pytest
import torch
from ops.drawing import NoSamples, for_anyshape
from ops.entries import ENTRIES, entry
from ops.promises import CHECKS, Subject, gradient_is_slope, public_operators

import anyshape
from anyshape.dispatch import Alias, Key
from anyshape.kernel import apply
from anyshape.ops import PRIMITIVES
from anyshape.ops.definition import register_primitive
from anyshape.ops.pointwise import Domain, Elementwise
from anyshape.tensor.methods import Methods

every_operator = pytest.mark.parametrize("operator", public_operators(), ids=lambda operator: operator.name)
every_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))


@every_check
@every_operator
def test_operator(operator, check):
    check(Subject(operator))


@pytest.mark.slow
@every_check
@every_operator
def test_operator_on_every_combination(operator, check):
    check(Subject(operator, thorough=True))


def test_every_entry_names_an_operator_and_its_arguments():
    arguments = {operator.name: {one.name for one in operator.schema.arguments} for operator in public_operators()}
    assert set(ENTRIES) - set(arguments) == set()
    assert {name: strays for name in ENTRIES if (strays := set(ENTRIES[name].recipes) - arguments[name])} == {}


def test_every_primitive_is_reached():
    """A primitive is tested by a public operator's samples, or else in test_primitives.py or test_padding.py."""
    reached = set()

    def watch(operator):
        kernel = operator.kernels()[Key.CPU]

        def watched(*arguments):
            reached.add(operator)
            return kernel(*arguments)

        return [operator.register(key, watched) for key in (Key.CPU, Key.Undefined) if operator.has_kernel(key)]

    eager = {operator for operator in PRIMITIVES if operator.has_kernel(Key.CPU)}  # Only a graph has loops.
    handles = [handle for operator in eager for handle in watch(operator)]
    try:
        for subject in map(Subject, public_operators()):
            for _, arguments in subject.samples(20):
                subject.ours(for_anyshape(arguments))
    finally:
        for handle in handles:
            handle.remove()
    others = {"pack_panels", "matmul_panels", "convolve_panels", "declare_padding", "ragged_attention", "strided"}
    others |= {"shift_left", "shift_right", "random_bits", "dropped_attention", "attention_gradients"}
    others |= {"convolve_directly", "convolve_transformed", "correlate", "weight_gradient"}
    others |= {"rotate", "dequantize", "pack_integers", "integer_matmul", "integer_convolution"}
    others |= {"written_out_attention", "ragged_written_out_attention", "dft", "real_dft", "inverse_real_dft"}
    assert {operator.name for operator in eager - reached} == others


@pytest.fixture
def undefining():
    """Removes the operators that a test defines, and their methods."""
    before, methods = set(public_operators()), set(vars(Methods))
    yield
    for name in set(vars(Methods)) - methods:
        delattr(Methods, name)
    for operator in set(public_operators()) - before:
        PRIMITIVES.pop(operator, None)
        operator.undefine()


def failed_checks(name):
    (operator,) = (operator for operator in public_operators() if operator.name == name)
    failed = []
    for check in CHECKS:
        try:
            check(Subject(operator))
        except AssertionError:
            failed.append(check.__name__)
    return failed


def define_negative(on_arrays=np.negative, lowering="neg", derivative=lambda g, y, x: -g):
    """PyTorch has this name for `neg`, and we do not."""
    definition = Elementwise(Domain.NUMBERS, on_arrays, lambda x: apply(lowering, x), (derivative,))
    return register_primitive("anyshape::negative(Tensor x) -> Tensor", definition)


@pytest.mark.parametrize(
    ("fault", "caught_by"),
    [
        ({}, []),
        ({"lowering": "abs"}, ["check_compiled"]),
        ({"derivative": lambda g, y, x: g}, ["check_gradients"]),
        ({"derivative": lambda g, y, x: -g.detach()}, ["check_gradients"]),  # Wrong only in second order.
        ({"on_arrays": np.abs, "lowering": "abs"}, ["check_against_pytorch", "check_gradients"]),
    ],
)
def test_a_new_operator_is_picked_up_and_each_fault_is_caught(undefining, fault, caught_by):
    define_negative(**fault)
    assert failed_checks("negative") == caught_by


def test_a_wrong_meta_kernel_is_caught(undefining):
    define_negative().register(Key.Meta, lambda x: x.new_zeros([1, *x.shape]))
    assert failed_checks("negative") == ["check_shape_rule"]


@pytest.mark.parametrize(
    ("schema", "advice"),
    [
        ("unheard_of(Tensor x)", r'PyTorch has no `unheard_of`.*"unheard_of": entry\(oracle='),
        ("negative(Tensor x, str manner)", r'how to draw `str manner`.*"negative": entry\(manner=lambda'),
        ("negative(Tensor x, int surplus)", r'no valid sample.*"negative": entry\('),
    ],
)
def test_an_operator_with_no_usable_samples_fails_with_advice(undefining, schema, advice):
    operator = anyshape.define(f"anyshape::{schema} -> Tensor")
    operator.register(Alias.CompositeImplicitAutograd, lambda x, *_: -x)
    with pytest.raises(NoSamples, match=advice):
        CHECKS[0](Subject(operator))


def test_one_line_makes_such_an_operator_testable(undefining, monkeypatch):
    operator = anyshape.define("anyshape::unheard_of(Tensor x, str manner) -> Tensor")
    operator.register(Alias.CompositeImplicitAutograd, lambda x, manner: getattr(x, manner)())
    line = entry(manner=lambda d: d.pick("sin", "cos"), oracle=lambda x, manner: getattr(torch, manner)(x))
    monkeypatch.setitem(ENTRIES, "unheard_of", line)
    assert failed_checks("unheard_of") == []


def test_differences_notice_a_wrong_slope_and_do_not_judge_beside_a_pole():
    generator, x = np.random.default_rng(0), anyshape.tensor(np.array([1.0, 2.0]))
    assert gradient_is_slope(lambda xs: (xs[0] ** 3).sum(), [x], generator)
    assert not gradient_is_slope(lambda xs: (1 / xs[0]).sum(), [x * 1e-5], generator)
    with pytest.raises(AssertionError, match="variable 0"):
        gradient_is_slope(lambda xs: (xs[0] * xs[0].detach()).sum(), [x], generator)
