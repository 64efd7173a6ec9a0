"""Gradients pass through compiled code exactly where they do in eager code. What cannot be followed raises."""

import copy

import pytest
import torch
from support import raises_saying, runs_in_python
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from training.comparing import assert_same_gradients, variable

import anyshape


def without_grad(x):
    with torch.no_grad():
        scale, row = x.abs().amax(), F.layer_norm(x * 3, [3])
    row[0] = x[0].exp()
    return x / scale, scale, row


def writes(x):
    out = torch.zeros_like(x)
    other_view, detached = out.t(), out.detach()
    out[:, 0].add_(x[:, 1])
    out[:, 1:] = x[:, :2].sin()
    return out, other_view, detached, torch.ones_like(x).mul_(x).relu_()


def unrecorded_writes(x):
    first, second, third = x * 2, x * 3, x * 4
    with torch.no_grad():
        first.mul_(x)
        first[:, 0] = 1
    second.data.clamp_(-1, 1)
    third.data.mul_(0.5).add_(x.exp())
    return first * x, second * x, third * x


def detached(x):
    hidden = x * 2
    before = hidden * 3
    return x.detach() * x, x.data + 1, hidden.detach_() * x, before, (x + 1).detach().requires_grad_() * x


def grad_turned_on_again(x):
    with torch.no_grad():
        constant = x.exp()
        with torch.enable_grad():
            return constant * x


def chosen_by_the_data(x):
    positive = x[x > 0]
    return positive.log() * x.sum().item(), x[x.sum(1).argmax()], x.sort(1).values, x.max(1).values


FUNCTIONS = [
    without_grad, writes, unrecorded_writes, detached, grad_turned_on_again, chosen_by_the_data,
    lambda x: (x, x.view(-1), x * 2, x.argmax(), (x > 0).double(), torch.zeros_like(x), x.new_ones(2), x.round()),
    lambda x: (torch.view_as_complex(x[:, :2].contiguous()) * torch.complex(x[:, 2], x[:, 0]),),
]  # fmt: skip


@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradients_are_eagers(function):
    fast = assert_same_gradients(function, (variable(4, 3),), (variable(1, 3),), (variable(7, 3),))
    assert len(fast.programs) == 1


def test_at_kinks_and_ties_the_gradient_is_the_one_that_eager_chooses():
    def function(x):
        activations = (f(x) for f in (F.relu, F.relu6, F.hardtanh, F.logsigmoid, F.leaky_relu, torch.abs))
        loss = F.binary_cross_entropy_with_logits(x, torch.ones_like(x))
        return sum(activations), loss, x.max(1).values, x.min(0, True).values, x.amax(1), x.norm(dim=1), x.median()

    assert_same_gradients(function, (torch.tensor([[0.0, 0, 0], [6, -1, 6], [0, -1, 1]], requires_grad=True),))


@pytest.mark.slow
def test_weights_may_be_arguments():
    """Their sizes are symbols then, of which splitting one into three says much."""
    layer = nn.MultiheadAttention(4, 2).double()

    def function(q, k, *weights):
        named = dict(zip(dict(layer.named_parameters()), weights, strict=True))
        return torch.func.functional_call(layer, named, (q, k, k * 2))

    weights = [variable(*parameter.shape) for parameter in layer.parameters()]
    assert_same_gradients(function, (variable(3, 2, 4), variable(5, 2, 4), *weights))


def test_empty_batches_and_python_numbers():
    weight = variable(3)
    calls = [(variable(rows, 3), scale, count) for rows, scale, count in [(2, 0.5, 1), (0, 2.0, 3), (5, -1.0, 2)]]
    fast = assert_same_gradients(lambda x, s, n: (x * weight * s).tanh()[:, :n], *calls, parameters=[weight])
    assert len(fast.programs) == 1


@pytest.mark.parametrize("options", [{"padding_idx": 2}, {"padding_idx": -1, "scale_grad_by_freq": True}])
def test_an_embeddings_options_shape_its_gradient(options):
    table = nn.Embedding(5, 4, **options).double()
    assert_same_gradients(table, (torch.tensor([[2, 2, 0], [4, 1, 0]]),), (torch.tensor([[4, 3, 3, 3, 2]]),))


def test_tied_and_frozen_weights_and_ignored_targets():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.frozen, self.head = nn.Embedding(6, 4), nn.Linear(4, 4), nn.Linear(4, 6)
            self.head.weight, self.unused = self.table.weight, nn.Linear(2, 2)
            self.frozen.requires_grad_(False)

        def forward(self, ids, targets):
            return F.cross_entropy(self.head(self.frozen(self.table(ids))), targets, ignore_index=1)

    calls = [(torch.randint(6, (n,)), torch.arange(n) % 6) for n in (3, 8)]
    assert_same_gradients(Model().double(), *calls)


@pytest.mark.parametrize("kind", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.slow)])
def test_a_recurrent_layer_trains_at_every_length(kind):
    layer = kind(3, 4, bidirectional=True).double()
    calls = [(variable(length, batch, 3),) for length, batch in [(5, 2), (1, 1), (9, 3)]]
    fast = assert_same_gradients(lambda x: layer(x)[0], *calls, parameters=layer.parameters())
    assert len(fast.programs) == 1


def test_nested_scans():
    weight = variable(3)

    def outer(total, block):
        with torch.no_grad():
            constant = total.cos()
        total, rows = anyshape.scan(lambda c, row: ((c * weight + row).tanh(), c * row), total, block, reverse=True)
        return total * constant, rows.sum(0)

    def function(x):
        return anyshape.scan(outer, torch.ones(3, dtype=x.dtype), x)

    assert_same_gradients(function, (variable(2, 4, 3),), (variable(3, 1, 3),), parameters=[weight])


@pytest.mark.filterwarnings("ignore:anyshape lets PyTorch run")
def test_pytorch_differentiates_its_own_fallbacks():
    def function(x, scale):
        values, vectors = torch.linalg.eigh(x @ x.t())
        return torch.linalg.inv(x * scale).sin() * values, vectors.abs()

    assert_same_gradients(function, (variable(3, 3), torch.tensor(2.0)), (variable(4, 4), torch.tensor(3.0)))


def test_an_operator_of_ours_uses_its_registered_derivative(define):
    quantise = define("training::quantise(Tensor x) -> Tensor")
    quantise.register("CompositeImplicitAutograd", lambda x: x.round())
    anyshape.register_derivative(quantise, lambda gradient, result, x: gradient * x)
    x = variable(5)
    anyshape.compile(lambda x: quantise(x) * 2)(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x)


def test_a_write_to_an_argument_joins_its_history():
    def accumulate(total, x):
        total[1:] += x.exp()

    x, totals = variable(2), [torch.ones(3, dtype=torch.float64) for _ in range(2)]
    for function, total in zip((anyshape.compile(accumulate), accumulate), totals, strict=True):
        function(total, x)
    torch.testing.assert_close(*(torch.autograd.grad(total.square().sum(), x) for total in totals))


def through_a_detached_tensor(x):
    hidden = x.detach()[:1].clone().detach()
    hidden += x[:1]
    return hidden * x


def with_a_legacy_hook(x):
    hidden = x * 2
    if hidden.grad_fn is not None:
        hidden.grad_fn.register_hook(lambda *_: None)
    return hidden


@pytest.mark.filterwarnings("ignore:anyshape lets PyTorch run")
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (through_a_detached_tensor, "detached tensor"),
        (lambda x: F.embedding(torch.arange(2), x, sparse=True), "sparse"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "cond"),
        (lambda x: torch._standard_gamma(x.exp()), "random"),
    ],
)
def test_what_cannot_be_differentiated_runs_forward_and_under_strict_raises_at_backward(function, cause):
    result = anyshape.compile(function, strict=True)(variable(2, 3))
    assert result.requires_grad
    with raises_saying(anyshape.UnsupportedError, cause):
        result.sum().backward()


@pytest.mark.parametrize(
    ("function", "cause"), [(through_a_detached_tensor, "detached tensor"), (with_a_legacy_hook, "grad_fn")]
)
def test_what_the_trace_cannot_differentiate_runs_in_python(function, cause):
    with raises_saying(anyshape.UnsupportedError, cause):
        anyshape.compile(function, strict=True)(x := variable(2, 3)).sum().backward()
    with runs_in_python(cause):
        result = anyshape.compile(function)(x)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, function(x))))


def test_a_refusal_on_one_path_leaves_the_others_open():
    x = variable(2, 3)
    _, fine = anyshape.compile(lambda x: (F.embedding(torch.arange(2), x, sparse=True), x.sin()), strict=True)(x)
    torch.testing.assert_close(torch.autograd.grad(fine.sum(), x)[0], x.cos())


def test_hooks_inside_are_refused():
    inner = nn.Linear(2, 2)
    inner.register_full_backward_hook(lambda *_: None)
    for function in nn.Sequential(nn.Tanh(), inner), lambda x: x.sin().register_hook(lambda _: None):
        with raises_saying(anyshape.UnsupportedError, "hook"):
            anyshape.compile(function, strict=True)(variable(2, dtype=torch.float32))


def test_a_backward_hook_inside_is_called_by_running_in_python():
    inner, seen = nn.Linear(2, 2), []
    inner.register_full_backward_hook(lambda module, to_inputs, to_outputs: seen.append(to_outputs[0].tolist()))
    with runs_in_python("hook"):
        anyshape.compile(nn.Sequential(nn.Tanh(), inner))(variable(2, dtype=torch.float32)).sum().backward()
    assert seen == [[1, 1]]


def test_a_double_backward_reaches_the_weights():
    x, weight = variable(3), variable(3)
    result = anyshape.compile(lambda x: (x * weight).square().sum())(x)
    (gradient,) = torch.autograd.grad(result, x, create_graph=True)
    torch.testing.assert_close(gradient, 2 * x * weight**2)
    torch.testing.assert_close(torch.autograd.grad(gradient.sum() + weight.sum(), weight)[0], 4 * x * weight + 1)


def test_forward_mode_runs_in_python():
    fast, strict, x = anyshape.compile(torch.sin), anyshape.compile(torch.sin, strict=True), torch.randn(3)
    fast(x), strict(x)
    with forward_ad.dual_level():
        with pytest.raises(anyshape.UnsupportedError, match="forward-mode"):
            strict(forward_ad.make_dual(x, x))
        with runs_in_python("forward-mode"):
            tangent = forward_ad.unpack_dual(fast(forward_ad.make_dual(x, x))).tangent
    torch.testing.assert_close(tangent, x.cos() * x)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.hidden = nn.Linear(4, 2), torch.zeros(2)

    def forward(self, x):
        self.activation = self.layer(x)
        self.hidden = (self.activation.sum(0) + self.hidden.detach()).tanh()
        return self.activation * self.hidden


def test_a_backward_stays_out_of_the_history_of_what_an_earlier_call_stored():
    eager = Remembering()
    fast = anyshape.compile(copy.deepcopy(eager))
    for x in torch.randn(4, 3, 4):
        for model in fast, eager:
            (model(x).sum() + model.activation.square().mean()).backward()
        torch.testing.assert_close(fast.layer.weight.grad, eager.layer.weight.grad)


def test_a_backward_stays_out_of_the_history_of_an_argument_that_is_detached_or_compared():
    fast, x = anyshape.compile(lambda x, old, gate: x * old.detach() * (gate > 1)), variable(3)
    (spent := variable(3).exp()).sum().backward()
    fast(x, spent, spent * 1).sum().backward()
    torch.testing.assert_close(x.grad, spent.detach() * (spent > 1))


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
def test_a_transform_of_torch_func_runs_in_python(transform):
    def function(x):
        return x.sin().sum()

    with raises_saying(anyshape.UnsupportedError, "a transform such as vmap"):
        transform(anyshape.compile(function, strict=True))(x := torch.randn(2, 3))
    with runs_in_python("a transform such as vmap"):
        torch.testing.assert_close(transform(anyshape.compile(function))(x), transform(function)(x))
