"""`grad` and `value_and_grad`, eager and compiled, against torch.func."""

import pytest
import torch
from support import assert_close

import anyshape


def regression(x, y):
    return ((x @ y.T).tanh() ** 2).sum()


def attention(x, y):
    return ((x @ y.T).softmax(-1) @ y * x).sum()


def slices(x, y):
    return (x[1:] * x[:-1]).sum() + (x[::2, 1:].exp().sum(0) * y[-2:, 1:].sum(0)).sum()


def broadcasts(x, y):
    return (x[:, None] * y - x.sum(0)).sigmoid().sum()


def writes(x, y):
    z = x * 2
    column = z[:, 0]
    z[:, 1:] *= y.sum(0)[1:]
    z.sin_()
    z[:1] = 0
    return (z * z).sum() + (column * x[:, 2]).sum()


def stops(x, y):
    return (x * x.detach()).sum()


FUNCTIONS = [regression, attention, slices, broadcasts, writes, stops]
every_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)


def samples(rows, other_rows):
    theirs = [torch.randn(count, 3, dtype=torch.float64) for count in (rows, other_rows)]
    return [anyshape.tensor(x) for x in theirs], theirs


def gradient_norm(grad, function):
    return lambda x, y: (grad(function)(x, y) ** 2).sum()


@every_function
def test_first_and_second_order(function):
    ours, theirs = samples(4, 5)
    value, gradients = anyshape.value_and_grad(function, (0, 1))(*ours)
    assert_close((gradients, value), torch.func.grad_and_value(function, (0, 1))(*theirs))
    assert not any(x.requires_grad for x in (value, *gradients, *ours))
    assert_close(
        anyshape.grad(gradient_norm(anyshape.grad, function), (0, 1))(*ours),
        torch.func.grad(gradient_norm(torch.func.grad, function), (0, 1))(*theirs),
    )


@every_function
@pytest.mark.parametrize("first", [(0, 0), (1, 1), (3, 3)], ids=str)
def test_one_program_serves_every_shape(function, first):
    fast = anyshape.compile(anyshape.grad(function, (0, 1)))
    for sizes in [first, (5, 2), (1, 4), (4, 1), (0, 3), (2, 0), (1, 1), (0, 0), (33, 17)]:
        ours, theirs = samples(*sizes)
        assert_close(fast(*ours), torch.func.grad(function, (0, 1))(*theirs))
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


@pytest.mark.parametrize("function", [regression, slices, writes], ids=lambda function: function.__name__)
def test_second_order_is_one_program_too(function):
    fast = anyshape.compile(anyshape.grad(gradient_norm(anyshape.grad, function)))
    for sizes in [(1, 1), (4, 3), (0, 2)]:
        ours, theirs = samples(*sizes)
        assert_close(fast(*ours), torch.func.grad(gradient_norm(torch.func.grad, function))(*theirs))
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


@pytest.mark.parametrize("order", [1, -1])
def test_a_compiled_gradient_sums_over_a_size_that_happens_to_broadcast(order):
    def product(x, y):
        return (x * y).sin().sum()

    fast = anyshape.compile(anyshape.grad(product, (0, 1)))
    for sizes in [(1, 1), (4, 4), (1, 4), (4, 1), (1, 0)][::order]:
        ours, theirs = samples(*sizes)
        assert_close(fast(*ours), torch.func.grad(product, (0, 1))(*theirs))


@pytest.mark.parametrize("wrap", [lambda function: function, anyshape.compile], ids=["eager", "compiled"])
def test_structures_aux_and_repeated_arguments(wrap):
    def loss(scale, weights):
        return (weights["a"] * weights["b"][0] ** 2).sum() * scale, weights["a"] + 1

    (x, y), (their_x, their_y) = samples(2, 2)
    assert_close(
        wrap(anyshape.grad(loss, 1, has_aux=True))(3, {"a": x, "b": [x, y]}),
        torch.func.grad(loss, 1, has_aux=True)(3, {"a": their_x, "b": [their_x, their_y]}),
    )


def test_nested_gradients_do_not_confuse_their_variables():
    def outer(x):
        return x * anyshape.grad(lambda y: x * y * y)(x)  # 2 x³

    assert anyshape.grad(outer)(anyshape.tensor(2.0)).item() == 24


def test_grad_works_under_no_grad_and_is_differentiable_outside_it():
    w = anyshape.tensor(2.0, requires_grad=True)
    slope = anyshape.grad(lambda x: x**3)
    with anyshape.no_grad():
        assert (slope(w).item(), slope(w).requires_grad) == (12, False)
    slope(w * 2).backward()
    assert w.grad.item() == 48


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda x: anyshape.grad(lambda x: x * 2)(x), "one element"),
        (lambda x: anyshape.grad(lambda x: x.argmax())(x), "floating-point tensor, not a int64"),
        (lambda x: anyshape.grad(lambda x: x.sum())(x.long()), "only floating-point"),
        (lambda x: anyshape.grad(lambda x: x)(2.0), "not for a float"),
        (lambda x: anyshape.grad(lambda x: x.sum(), 1)(x), "argnums is 1"),
        (lambda x: anyshape.grad(lambda x: x.sum(), has_aux=True)(x), "must return a pair"),
        (lambda x: anyshape.grad(x), "use backward"),
        (lambda x: anyshape.compile(anyshape.grad(lambda x: x.exp().add_(1).sum()))(x), "overwritten"),
        (
            lambda x: anyshape.compile(lambda x: x.backward(), strict=True)(x.sum().requires_grad_()),
            "use anyshape.grad",
        ),
        (lambda x: anyshape.grad(anyshape.compile(lambda x: x.sum(), strict=True))(x), "compile the gradient itself"),
    ],
)
def test_misuse_names_its_cause(attempt, cause):
    with pytest.raises(anyshape.Error) as raised:
        attempt(anyshape.ones(2))
    assert cause in f"{raised.value.cause} {raised.value.fix}"
