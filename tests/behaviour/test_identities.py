"""What the code and its caller can tell from identities, attributes, layouts and errors."""

import contextlib
import io
import time

import torch
from behaviour.comparing import like_eager
from behaviour.models import mlp, rows, thrice
from torch import nn


@like_eager
def test_same_list_twice(compile):
    class M(nn.Module):
        def forward(self, x):
            self.out = out = [x + 1]
            return out

    m = M()
    r = compile(m)(rows())
    return r is m.out


@like_eager
def test_returns_passed_list(compile):
    held = [rows()]
    return compile(lambda held: held)(held) is held


@like_eager
def test_closure_returned(compile):
    def f(x):
        n = 0

        def count():
            nonlocal n
            n += 1
            return n

        return x + 1, count

    return [c() for _, c in thrice(compile(f))]


@like_eager
def test_object_returned(compile):
    a, b, _ = thrice(compile(lambda x: (x + 1, object())))
    return a[1] is b[1]


@like_eager
def test_result_attribute(compile):
    def f(x):
        y = x + 1
        y.tag = "a"
        x.seen = True
        return y

    x = rows()
    return compile(f)(x).tag, x.seen


@like_eager
def test_tensor_key(compile):
    a, b = rows(), rows()
    d = {a: 2.0}
    f = compile(lambda x: x * d.get(x, 1.0))
    return f(b), f(a), f(b), f(a)


@like_eager
def test_id_key(compile):
    a, b = rows(), rows()
    d = {id(a): 2.0}
    f = compile(lambda x: x * d.get(id(x), 1.0))
    return f(b), f(a)


@like_eager
def test_text_of_tensors(compile):
    f = compile(lambda x: (str(x), repr(x.sum()), f"{x.shape}", f"{x[0, 0]}", f"{x.sum():.2f}"))
    return thrice(f)


@like_eager
def test_isinstance_param(compile):
    f = compile(lambda x: x * (2 if isinstance(x, nn.Parameter) else 1))
    return f(rows()), f(nn.Parameter(rows(), False))


@like_eager
def test_is_leaf(compile):
    f = compile(lambda x: (x.is_leaf, (x * 2).is_leaf))
    x = rows().requires_grad_()
    return f(x), f(x * 1), f(rows())


@like_eager
def test_is_contiguous_of_a_single_column(compile):
    """It is so for all of a pointwise result, whatever the order of its axes, but not for a part of one."""
    x = torch.ones(2, 3, 4).permute(2, 0, 1)
    columns = lambda x: (x + 1).reshape(-1, 1), lambda x: (x[0] + 1)[:, :1], lambda x: (x[:1, 0, 0] + 1).expand(3)
    return [compile(lambda x, column=column: column(x).is_contiguous())(x) for column in columns]


@like_eager
def test_is_contiguous_of_views(compile):
    f = compile(lambda x: (x.T.is_contiguous(), x[:, :2].is_contiguous(), x[1:].is_contiguous()))
    return f(rows()), f(rows(16).T), f(rows(1))


@like_eager
def test_view_in_try(compile):
    def f(x):
        try:
            return x.T.view(-1) + 0
        except RuntimeError:
            return x.sum(0)

    return thrice(compile(f))


@like_eager
def test_while_data(compile):
    def f(x):
        n = 0
        while x.abs().max() > 0.1:
            x = x / 2
            n += 1
        return x, n

    f = compile(f)
    return [f(rows() * 3**k) for k in range(14)]


@like_eager
def test_tolist_loop(compile):
    f = compile(lambda x, n: [x[:k].sum() for k in n.tolist() if k])
    return [f(rows(), torch.tensor(v)) for v in ([1, 2], [0, 3], [2, 2, 1])]


@like_eager
def test_generator_function(compile):
    def f(x):
        for i in range(2):
            yield x + i

    return [list(g) for g in thrice(compile(f))]


@like_eager
def test_system_exit_keeps_effects(compile):
    n = [0]

    def f(x):
        n[0] += 1
        raise SystemExit(3)

    try:
        compile(f)(rows())
    except SystemExit:
        return n


@like_eager
def test_user_error_text(compile):
    def f(x):
        if x.sum() > 1000:
            raise ValueError(f"big {int(x.sum())}")
        return x + 1

    f = compile(f)
    f(rows())
    try:
        f(torch.full((2, 16), 100.0))
    except ValueError as e:
        return type(e).__name__, str(e)


@like_eager
def test_print_in_submodule(compile):
    class P(nn.Module):
        def forward(self, x):
            print(tuple(x.shape))
            return x

    with contextlib.redirect_stdout(io.StringIO()) as o:
        m = nn.Sequential(mlp(), P(), mlp())
        f = compile(m)
        r = [f(rows(n)) for n in (1, 2, 3)]
        r[-1].sum().backward()
    return r, o.getvalue(), [p.grad for p in m.parameters()]


@like_eager
def test_train_step_inside(compile):
    m = mlp()
    opt = torch.optim.SGD(m.parameters(), 0.1)

    def f(x):
        held = m(x).square().mean()
        opt.zero_grad()
        held.backward()
        opt.step()
        return held.item()

    return thrice(compile(f))


@like_eager
def test_grad_twice_split(compile):
    m = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 1))

    def helper(y, x):
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    def f(x):
        time.time()
        x = x.clone().requires_grad_()
        return helper(m(x), x).square().sum()

    compile(f)(rows()).backward()
    return [p.grad for p in m.parameters()]


@like_eager
def test_split_inplace_view(compile):
    class A(nn.Module):
        def forward(self, x):
            return x[:, :4]

    a = A()

    def f(x):
        time.time()
        x = x + 0
        a(x).zero_()
        return x

    return thrice(compile(f))


@like_eager
def test_split_hook_grad(compile):
    m = mlp()
    seen = []

    def f(x):
        h = m[0](x)
        h.register_hook(seen.append)
        return m[2](h).sum()

    compile(f)(rows()).backward()
    return seen
