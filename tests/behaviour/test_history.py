"""The autograd graph around a compiled call: hooks on results, separate backwards, and double backwards."""

import pytest
import torch
from behaviour.comparing import like_eager
from behaviour.models import rows
from torch import nn


def gradients(*modules):
    return [p.grad if p.grad is None else p.grad.clone() for module in modules for p in module.parameters()]


def natively(compile, function):
    return compile(function) if compile(len) is len else compile(function, strict=True)


class Stages(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head, self.unused = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        low = self.first(x).tanh()
        high = self.second(low).sigmoid() + low
        first_row = high[0]
        return self.head(high * first_row) * low, high, low, first_row, self.unused(low).T


@like_eager
def test_retained_gradients_of_hidden_states(compile):
    model, seen = Stages(), []
    fast = natively(compile, model)
    for watched in (1,), (3,), (1, 2, 3), ():
        results = fast(rows())
        for at in watched:
            results[at].retain_grad()
        (results[0].sum() + results[1].square().mean()).backward()
        seen.append(([results[at].grad for at in watched], gradients(model)))
    return seen


@like_eager
def test_hook_changes_the_gradient_after_its_tensor_is_gone(compile):
    model = Stages()
    logits, *others = natively(compile, model)(rows())
    others[0].register_hook(lambda gradient: gradient * 0.5)
    others[2].register_hook(lambda gradient: gradient * 3)
    others[3].register_hook(lambda gradient: gradient + 1)
    del others
    logits.sum().backward()
    return gradients(model)


@like_eager
def test_gradient_of_one_result_by_another(compile):
    model = Stages()
    logits, high, low, *_ = natively(compile, model)(rows())
    by_high = torch.autograd.grad(logits.sum(), high, retain_graph=True)
    return by_high, torch.autograd.grad(logits.sum(), [low, model.first.bias, high])


@like_eager
def test_hook_on_an_activation_that_a_forward_hook_kept(compile):
    model, kept, seen = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 2)), {}, []
    model[1].register_forward_hook(lambda module, given, result: kept.update(hidden=result))
    fast = compile(model)
    for _ in range(3):
        logits = fast(rows())
        kept["hidden"].register_hook(seen.append)
        logits.sum().backward()
    return seen


@like_eager
def test_hooks_of_unused_weights_do_not_run(compile):
    model, seen = Stages(), []
    for name, parameter in model.named_parameters():
        parameter.register_hook(lambda gradient, name=name: seen.append(name) or gradient.clamp(-1, 1))
    natively(compile, model)(rows())[0].sum().backward()
    return sorted(seen), gradients(model)


@like_eager
def test_separate_backwards(compile):
    actor, critic, encoder, seen = nn.Linear(16, 2), nn.Linear(16, 2), nn.Linear(16, 16), []
    fast = natively(compile, lambda x, y: (actor(x).square().sum(), (critic(y) + actor(y)).tanh().sum()))
    for _ in range(2):
        first, second = fast(encoder(rows()).tanh(), encoder(rows() * 2).tanh())
        first.backward()
        seen.append(gradients(actor, critic, encoder))
        second.backward()
        with pytest.raises(RuntimeError, match="second time"):
            second.backward()
    return seen, gradients(actor, critic, encoder)


@like_eager
def test_data_written_between_forward_and_backward(compile):
    model, centre, seen = nn.Sequential(nn.Linear(16, 8), nn.LayerNorm(8), nn.Linear(8, 8)), torch.zeros(8), []
    fast = natively(compile, lambda x: (model(x) - centre).tanh())
    for _ in range(3):
        y = fast(rows())
        centre.data.add_(1)
        for parameter in model.parameters():
            parameter.data.mul_(1.5)
        y.sum().backward()
        seen.append(gradients(model))
    return seen


@like_eager
def test_data_replaced_between_forward_and_backward(compile):
    model, seen = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 8)), []
    fast = natively(compile, model)
    for _ in range(3):
        y = fast(rows())
        model[2].weight.data = model[2].weight.data.sign()
        y.square().sum().backward()
        seen.append(gradients(model))
        model[2].reset_parameters()
    return seen


@like_eager
def test_weight_that_no_derivative_reads_may_be_written(compile):
    layer, centre, seen = nn.Linear(16, 8), torch.zeros(8), []
    fast = natively(compile, lambda x: (layer(x) - centre).tanh())
    for _ in range(3):
        y = fast(rows())
        centre.add_(1)
        y.sum().backward()
        seen.append(gradients(layer))
    return seen


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(16, 4)

    def forward(self, x):
        return self.cell(x)[0]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3 * ctx.saved_tensors[0] ** 2


class Applied(nn.Linear):
    def __init__(self, function):
        super().__init__(16, 4)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


CRITICS = {
    "plain": lambda: nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 1)),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.Conv2d(4, 1, 2)
    ),
    "spectral norm": lambda: nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(16, 8)), nn.Softplus()),
    "custom function": lambda: Applied(Cube.apply),
    "fallback": lambda: Applied(torch.linalg.matrix_exp),
    "loop": Recurrent,
}


@pytest.mark.parametrize("name", CRITICS)
def test_gradient_penalty(name):
    @like_eager
    def case(compile):
        model, encoder, seen = CRITICS[name](), nn.Linear(16, 16), []
        fast = natively(compile, model)
        for _ in range(2):
            y = fast(x := encoder(rows()))
            (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
            (y.mean() + (slope.norm(dim=1) - 1).square().mean()).backward()
            seen.append(gradients(model, encoder))
        return seen

    case()


@like_eager
def test_third_derivative(compile):
    x, seen = rows().requires_grad_(), []
    y = natively(compile, lambda x: (x.sin() * x).sum())(x)
    for _ in range(3):
        seen += torch.autograd.grad(y, x, create_graph=True)
        y = seen[-1].sum()
    return seen


@like_eager
def test_returned_leaf(compile):
    table, head = nn.Embedding(10, 16).requires_grad_(False), nn.Linear(16, 2)
    score, embedded = compile(lambda ids: (head(x := table(ids).requires_grad_()).sum(), x))(torch.tensor([1, 2]))
    score.backward()
    return embedded.is_leaf, embedded.grad


@like_eager
def test_result_of_a_leaf_made_inside_needs_gradients(compile):
    y = compile(lambda x: x.detach().requires_grad_() * 2)(rows())
    y.sum().backward()
    return y


@like_eager
def test_backward_that_writes_to_an_argument(compile):
    @torch.library.custom_op("behaviour::watched", mutates_args=())
    def watched(x: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
        return x.clone()

    class Watched(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, peak):
            ctx.peak = peak
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            ctx.peak.copy_(gradient.abs().max())
            return gradient, None

    watched.register_autograd(
        Watched.backward, setup_context=lambda ctx, inputs, output: setattr(ctx, "peak", inputs[1])
    )
    peaks = torch.zeros(()), torch.zeros(())
    for function, peak in zip((watched, Watched.apply), peaks, strict=True):
        compile(lambda x, peak, f=function: f(x, peak).square())(rows().requires_grad_(), peak).sum().backward()
    return peaks


@like_eager
def test_what_the_native_backward_lacks_runs_in_pytorch(compile):
    table, seen = nn.Embedding(9, 4, sparse=True), []

    class Noted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            seen.append(gradient.sum().item())
            return gradient * 2

    compile(table)(torch.tensor([1, 2])).sum().backward()
    x = rows().requires_grad_()
    compile(lambda x: Noted.apply(x).sin())(x).sum().backward()
    return table.weight.grad.is_sparse, table.weight.grad.to_dense(), seen, x.grad


@like_eager
def test_custom_function_that_is_defined_inside(compile):
    def function(x):
        class Doubled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.sin()

            @staticmethod
            def backward(ctx, gradient):
                return gradient * 2

        return Doubled.apply(x)

    x = rows().requires_grad_()
    return torch.autograd.grad(natively(compile, function)(x).sum(), x)
