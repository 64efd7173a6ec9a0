"""Operators that a user defines: in eager, under `grad`, and inside compiled programs."""

from functools import partial

import numpy as np
import pytest
import torch
from support import assert_close, traces_of

import anyshape
from anyshape.dispatch import revision

COMPOSITE = "CompositeImplicitAutograd"
compile_strictly = partial(anyshape.compile, strict=True)
both_ways = pytest.mark.parametrize("wrap", [lambda function: function, compile_strictly], ids=["eager", "compiled"])


@pytest.fixture
def define(define):
    """Defines operators, with kernels given by their keys."""

    def define_with(schema, **kernels):
        operator = define(f"custom::{schema}")
        for key, kernel in kernels.items():
            operator.register(COMPOSITE if key == "composite" else key, kernel)
        return operator

    return define_with


def like(x):
    return anyshape.empty_like(x)


def pairs(*shapes):
    for shape in shapes:
        theirs = torch.randn(shape)
        yield anyshape.tensor(theirs), theirs


def ones():
    return anyshape.ones(2)


@pytest.fixture
def arctan(define):
    operator = define(
        "arctan(Tensor x, *, float scale=1) -> Tensor",
        CPU=lambda x, scale: np.arctan(x.numpy()) * scale,
        Meta=lambda x, scale: like(x),
    )
    anyshape.register_derivative(operator, lambda gradient, result, x, scale: gradient * scale / (1 + x * x))
    return operator


def test_a_composite_is_the_program_that_its_body_is(define):
    def body(x, slope):
        return x * (x * slope).sigmoid()

    swish = define("swish(Tensor x, float slope=1.5) -> Tensor", composite=body)
    fast, inlined = anyshape.compile(lambda x: swish(x + 1) * 2), anyshape.compile(lambda x: body(x + 1, 1.5) * 2)
    slope = anyshape.compile(anyshape.grad(lambda x: swish(x).sum()))
    for ours, theirs in pairs(5, 0, 1, 37):
        assert_close([swish(ours + 1) * 2, fast(ours), inlined(ours)], [body(theirs + 1, 1.5) * 2] * 3)
        assert_close(slope(ours), torch.func.grad(lambda x: body(x, 1.5).sum())(theirs))
    (program,), (expected,) = fast.programs, inlined.programs
    assert [node.primitive for node in program.graph.nodes] == [node.primitive for node in expected.graph.nodes]
    assert len(slope.programs) == 1


@both_ways
def test_an_opaque_kernel_and_its_derivative_serve_every_shape(arctan, wrap):
    def loss(arctan):
        return lambda x: (arctan(x.T * 2) ** 2).sum()

    def curvature(grad, arctan):
        return grad(lambda x: grad(loss(arctan))(x).sum())

    ours, theirs = (lambda x: arctan(x, scale=3)), (lambda x: x.atan() * 3)
    first, second = wrap(anyshape.value_and_grad(loss(ours))), wrap(curvature(anyshape.grad, ours))
    for x, their_x in pairs((1, 1), (4, 3), (0, 2), (7, 1)):
        assert_close(first(x)[::-1], torch.func.grad_and_value(loss(theirs))(their_x))
        assert_close(second(x), curvature(torch.func.grad, theirs)(their_x))
    if wrap is compile_strictly:
        assert [(len(fast.programs), fast.eager_calls) for fast in (first, second)] == [(1, 0)] * 2


@both_ways
def test_several_results_of_other_shapes(define, wrap):
    def on_cpu(x, copies):
        order = np.argsort(x.numpy())
        return np.tile(x.numpy()[order], copies), order, x.numpy().sum()

    def on_meta(x, copies):
        return x.new_empty(x.shape[0] * copies), x.new_empty(x.shape, dtype=anyshape.int64), x.new_empty(())

    def derivative(gradients, results, x, copies):
        by_rank = gradients[0].reshape(copies, x.shape[0]).sum(0)
        return anyshape.zeros_like(x).scatter(0, results[1], by_rank) + gradients[2]

    def in_torch(x, copies):
        return x.sort().values.repeat(copies), x.argsort(), x.sum()

    def loss(sort):
        return lambda x: (sort(x, 2)[0][1:] ** 3).sum() + sort(x, 1)[2] * 5

    sort = define("sort(Tensor x, int copies) -> (Tensor, Tensor, Tensor)", CPU=on_cpu, Meta=on_meta)
    anyshape.register_derivative(sort, derivative)
    forward, backward = wrap(lambda x: sort(x, 3)), wrap(anyshape.grad(loss(sort)))
    for ours, theirs in pairs(4, 0, 1, 9):
        assert_close(forward(ours), in_torch(theirs, 3))
        assert_close(backward(ours), torch.func.grad(loss(in_torch))(theirs))


@both_ways
def test_lists_optionals_and_sizes(define, wrap):
    def on_cpu(xs, bias, count):
        return [x.numpy() * count + (0 if bias is None else bias.numpy()) for x in xs]

    def loss(xs):
        first, second = spread(xs, None, xs[0].shape[0])
        return (first + 2 * second).sum()

    schema = "spread(Tensor[] xs, Tensor? bias, SymInt count) -> Tensor[]"
    spread = define(schema, CPU=on_cpu, Meta=lambda xs, bias, count: [like(x) for x in xs])
    anyshape.register_derivative(spread, lambda gradients, ys, xs, bias, count: ([g * count for g in gradients], None))
    forward, backward = wrap(lambda x: spread([x, x * 2], x, x.shape[0])), wrap(anyshape.grad(loss))
    for count in (2, 5):
        x = anyshape.ones(count)
        assert_close(forward(x), [x * (count + 1), x * (2 * count + 1)])
        assert_close(backward([x, x]), [x * count, x * 2 * count])


@both_ways
def test_a_derivative_overrides_a_composites_own(define, wrap):
    quantise = define("quantise(Tensor x) -> Tensor", composite=lambda x: x.round())
    slope = wrap(anyshape.value_and_grad(lambda x: (quantise(x) ** 2).sum()))
    x = anyshape.tensor([1.2, 2.7])
    assert_close(slope(x), (anyshape.tensor(10.0), x * 0))
    anyshape.register_derivative(quantise, lambda gradient, result, x: gradient)
    assert_close(slope(x), (anyshape.tensor(10.0), x.round() * 2))


@both_ways
def test_a_kernels_error_reaches_the_caller_and_spoils_nothing(define, wrap):
    def on_cpu(x):
        if x.min() < 0:
            raise KeyError("negative")
        return x.sqrt()

    root = define("root(Tensor x) -> Tensor", CPU=on_cpu, Meta=like)
    function = wrap(lambda x: root(x * 4) + 1)
    for _ in range(2):
        with pytest.raises(KeyError, match="negative"):
            function(-ones())
        assert function(ones()).tolist() == [3, 3]


@both_ways
def test_a_kernel_may_keep_its_arguments_and_return_nothing(define, wrap):
    kept = []
    log = define("log(Tensor x) -> ()", CPU=kept.append)

    def function(x):
        log(x * 2)
        log(x * 2)
        return x + 1

    function = wrap(function)
    for value in (1.0, 2.0, 3.0):
        function(anyshape.full((3,), value))
    assert [x.tolist() for x in kept] == [[value] * 3 for value in (2, 2, 4, 4, 6, 6)]
    if wrap is compile_strictly:
        assert len(function.programs) == 1


def test_a_kernel_that_returns_its_argument_keeps_gradients_right(define):
    reverse = define("reverse_gradient(Tensor x) -> Tensor", CPU=lambda x: x)
    anyshape.register_derivative(reverse, lambda gradient, result, x: -gradient)
    w = anyshape.ones(2, requires_grad=True)
    hidden = w * 2
    (reverse(hidden).mul_(5) + hidden).sum().backward()
    assert (hidden.tolist(), w.grad.tolist()) == ([2, 2], [-8, -8])


def test_an_operator_runs_inside_compiled_numpy_code(arctan):
    x = np.ones(3)
    assert_close(anyshape.compile(lambda x: arctan(x))(x), np.arctan(x))


@pytest.mark.parametrize("key", [COMPOSITE, "CPU"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_compiled_code_follows_registration_and_removal(define, key, requires_grad):
    scale = define("scale(Tensor x) -> Tensor", **({"Meta": like} if key == "CPU" else {}))
    fast, x = anyshape.compile(lambda x: scale(x), strict=True), anyshape.ones((), requires_grad=requires_grad)
    with scale.register(key, lambda x: x * 2):
        assert fast(x).item() == 2
        with scale.register(key, lambda x: x * 3):
            assert fast(x).item() == 3
        assert fast(x).item() == 2
    with pytest.raises(anyshape.UnsupportedError, match="custom::scale"):
        fast(x)


def test_compiled_code_follows_a_kernel_that_overrides_one_of_ours():
    fast = anyshape.compile(anyshape.grad(lambda x: x.square().sum()))
    assert fast(ones()).tolist() == [2, 2]
    with anyshape.square.register(COMPOSITE, lambda x: x * 7):
        assert fast(ones()).tolist() == [7, 7]
    assert fast(ones()).tolist() == [2, 2]


def test_compiled_code_follows_the_state_that_kernels_and_derivatives_read(define):
    forward = backward = 2
    scale = define("scale(Tensor x) -> Tensor", composite=lambda x: x * forward)
    anyshape.register_derivative(scale, lambda gradient, result, x: gradient * backward)
    fast = anyshape.compile(anyshape.value_and_grad(lambda x: scale(x)))
    for forward, backward in [(2, 2), (3, 2), (3, 5)]:
        assert [x.item() for x in fast(anyshape.ones(()))] == [forward, backward]


def test_operators_that_were_never_traced_cost_no_trace(define):
    @anyshape.compile
    def fast(x):
        return x + 1

    before = revision()
    for number in range(40):
        fast(np.ones(2))
        other = define(f"other{number}(Tensor x) -> Tensor", CPU=lambda x: x, Meta=like)
        other(ones())
        other.register("CPU", lambda x: -x).remove()
    assert (traces_of(fast), fast.eager_calls, revision()) == (1, 0, before)


@pytest.mark.parametrize(
    ("derivative", "cause"),
    [
        (None, "has no derivative"),
        (lambda gradient, result, x, y: gradient, "must return 2 gradients"),
        (lambda gradient, result, x, y: (1.0, None), "`x` must be a tensor or None"),
        (lambda gradient, result, x, y: (anyshape.ones(3), None), "`x` does not fit"),
    ],
)
def test_a_bad_derivative_is_named(define, derivative, cause):
    plus = define("plus(Tensor x, Tensor y) -> Tensor", CPU=lambda x, y: x + y)
    if derivative:
        anyshape.register_derivative(plus, derivative)
    with pytest.raises(anyshape.Error) as raised:
        anyshape.grad(lambda x: plus(x, x).sum())(ones())
    assert cause in raised.value.cause and "custom::plus" in raised.value.cause


@both_ways
@pytest.mark.parametrize(
    ("kernels", "argument", "cause"),
    [
        ({}, 1, "is missing"),
        ({"Meta": lambda x, n: like(x)}, 1, "for CPU is missing"),
        ({"composite": lambda x, n: x}, 1.5, "`n` must be int, not float"),
        ({"composite": lambda x, n: "text"}, 1, "returned str"),
        ({"CPU": lambda x, n: None, "Meta": lambda x, n: like(x)}, 1, "returned None"),
    ],
)
def test_a_bad_call_names_the_operator_and_the_cause(define, wrap, kernels, argument, cause):
    operator = define("faulty(Tensor x, int n) -> Tensor", **kernels)
    with pytest.raises(anyshape.Error) as raised:
        wrap(lambda x: operator(x, argument))(ones())
    assert cause in raised.value.cause and "custom::faulty" in raised.value.cause


@pytest.mark.parametrize(
    ("schema", "cause"), [("taken(Tensor y) -> ()", "already defined"), ("typo(Tensr x) -> Tensor", "Tensr")]
)
def test_a_bad_definition_names_the_operator_and_the_cause(define, schema, cause):
    define("taken(Tensor x) -> Tensor")
    with pytest.raises(anyshape.Error) as raised:
        define(schema)
    assert cause in raised.value.cause and f"custom::{schema.partition('(')[0]}" in str(raised.value)
