"""`backward()` against torch.autograd."""

import gc
import threading
import weakref

import pytest
from support import lines
from twins import assert_both_refuse, assert_same, run

import anyshape

GRADIENTS = """
    (w * w).sum().backward(); w.grad, w.grad.requires_grad
    y = w.exp(); (y * y + y / w).mean().backward(); w.grad
    (x * w).sum().backward(); w.grad, x.grad
    (u @ w.view(2, 2)).tanh()[0].sum().backward(); u.grad, w.grad
    (w.double() * w.half() * i).sum().backward(); w.grad
    (w * 3).backward(v); w.grad
    w.backward(v); v += 1; w.grad
    (w[[0, 0, 3]].sum() + w[w > 1].prod()).backward(); w.grad
    (w * w.detach() + w.long()).sum().backward(); w.grad
    (w[:0].sum() + u.sum()).backward(); w.grad
    (w + u.view(4)).sum().backward(); w.grad += 1; w.grad, u.grad
    w.is_leaf, (w * 2).is_leaf, (v * 2).is_leaf, (w > 0).requires_grad, w.grad_fn, (w * 2).grad_fn is None
"""
ACCUMULATION = """
    w.sum().backward(); (w * w).sum().backward(); w.grad
    w.sum().backward(); held = w.grad; held.zero_(); (w * w).sum().backward(); held
    w.sum().backward(); w.grad = None; (w * w).sum().backward(); w.grad
    y = (w * w).sum(); y.backward(retain_graph=True); y.backward(); w.grad
    (w**3).sum().backward(create_graph=True); g = w.grad; w.grad = None; (g * g).sum().backward(); w.grad
    y = (w * u.view(4)).sum(); u.requires_grad_(False); y.backward(); w.grad, u.grad
"""
WRITES = """
    y = w * 2; y += w; y *= w; y.relu_(); y.sum().backward(); w.grad
    y = w * 2; y[1:3] = u[0]; (y * y).sum().backward(); w.grad, u.grad
    y = w * 2; y[::2] *= u[1]; (y * v).sum().backward(); w.grad, u.grad
    y = w * 2; early = y[1:]; y.mul_(3); (early * early).sum().backward(); w.grad
    y = w * 2; a, b = y[:3], y[1:]; a.sin_(); (b * b).sum().backward(); w.grad
    y = w * 2; y.view(2, 2).T[0].zero_(); (y * y).sum().backward(); w.grad
    y = (u * 2).T; y.reshape(4)[1:].mul_(5); (y * y).sum().backward(); u.grad
    y = u * 2; y.reshape(4)[1:].mul_(5); (y * y).sum().backward(); u.grad
    row = x[1, 2]; x[1] += w; (row * row).sum().backward(); w.grad, x.requires_grad
    x[0, 1] = w; x[0, 1, 2:] = u[0]; (x * x).sum().backward(); w.grad, u.grad
    y = w * 2; y[[3, 0]] = u[0]; y[y > 1] *= 3; (y * y).sum().backward(); w.grad, u.grad
    y = w * 2; y.masked_fill_(v > 1, 7); y[0].fill_(u[1, 1]); (y * y).sum().backward(); w.grad, u.grad
    y = w * 2; y[0] = 1; y[1] = y[2] * 2; (y * y).sum().backward(); w.grad
    y = w * 2; wide = y.expand(3, 4); y[0] = u[0, 0]; (wide * x[0]).sum().backward(); w.grad, u.grad
    y = w * 2; y.detach().add_(1); (y * y).sum().backward(); w.grad
    y = w * 2; lib.no_grad()(y.add_)(1); (y * y).sum().backward(); w.grad
    y = w + v; v += 1; y.sum().backward(); w.grad
    i.copy_(w); i, i.requires_grad
"""


@pytest.mark.parametrize("code", [line for text in (GRADIENTS, ACCUMULATION, WRITES) for line in lines(text)])
def test_gives_pytorchs_gradients(code):
    assert_same(code)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("y = w.exp(); y += 1; y.sum().backward()", "exp needs a tensor that was overwritten"),
        ("y = w * v; v[2:].zero_(); y.sum().backward()", "mul needs a tensor that was overwritten"),
        ("y = w * v; v.detach().add_(1); y.sum().backward()", "overwritten"),
        ("y = w * w; lib.no_grad()(w.add_)(1); y.sum().backward()", "overwritten"),
        ("w.add_(1)", "a leaf that requires grad"),
        ("w[1:].zero_()", "or a view of one"),
        ("y = w * 2; lib.no_grad()(y.view)(4).add_(w)", "made under no_grad"),
        ("y = (w * w).sum(); y.backward(); y.backward()", "freed by an earlier backward"),
        ("(w * 2).backward()", "one element"),
        ("(w * 2).backward(m)", "does not fit"),
        ("v.sum().backward()", "does not require grad"),
        ("i.requires_grad_()", "only floating-point"),
        ("(w * 2).requires_grad_(False)", "only a leaf"),
        ("w.grad = m; w", "cannot be of type"),
        ("w.grad = 3; w", "must be a tensor"),
    ],
)
def test_refuses_what_pytorch_refuses(code, cause):
    assert_both_refuse(code, cause)


def test_a_write_through_a_shallow_copy_is_noticed():
    with pytest.raises(anyshape.Error, match="needs a tensor that was overwritten"):
        run(anyshape, "y = w * v; copy.copy(v).add_(1); y.sum().backward()")


def test_no_grad_nests_decorates_and_survives_an_error():
    w = anyshape.ones(2, requires_grad=True)
    with pytest.raises(KeyError), anyshape.no_grad():
        assert not (w * 2).requires_grad
        with anyshape.enable_grad():
            assert (w * 2).requires_grad
        w -= 1
        raise KeyError
    assert anyshape.is_grad_enabled() and w.is_leaf and w.tolist() == [0, 0]
    for decorator in (anyshape.no_grad, anyshape.no_grad()):
        assert not decorator(lambda: w * 2)().requires_grad


def test_no_grad_covers_a_generator_and_not_its_caller():
    @anyshape.no_grad()
    def modes():
        sent = yield anyshape.is_grad_enabled()
        yield sent, anyshape.is_grad_enabled()

    stream = modes()
    assert (next(stream), anyshape.is_grad_enabled(), stream.send(7)) == (False, True, (7, False))


def test_grad_mode_belongs_to_the_thread():
    seen = []
    with anyshape.no_grad():
        thread = threading.Thread(target=lambda: seen.append(anyshape.is_grad_enabled()))
        thread.start()
        thread.join()
    assert seen == [True]


def test_a_long_tape_needs_no_recursion():
    w = y = anyshape.ones((), requires_grad=True)
    for _ in range(3000):
        y = y + w
    y.backward()
    assert w.grad.item() == 3001


@pytest.mark.parametrize("runs_backward", [False, True])
def test_saved_tensors_are_freed_without_the_collector(runs_backward):
    gc.disable()
    try:
        y = run(anyshape, "w.exp()")
        saved, total = weakref.ref(y.numpy()), (y * y).sum()
        del y
        assert saved() is not None
        if runs_backward:
            total.backward()
        else:
            del total
        assert saved() is None
    finally:
        gc.enable()
