"""Meta tensors, and the undefined tensor."""

import copy
import pickle

import pytest
import torch
from support import lines
from twins import run

import anyshape

HUGE = "a = lib.empty(10**6, 10**6, device='meta')"


@pytest.mark.parametrize(
    "code",
    lines("""
        (a @ a.T).softmax(-1)[:5, ::3].sum(0)
        lib.cat([a, a.half()], 1).reshape(-1, 8).argmax(1)
        lib.zeros_like(a, dtype=lib.int8) + 1.5
        a.new_ones(3) * v[1]
        a[0] = 1; a.mul_(2)
        m.to("meta").T
        i.to(a)
        pickle.loads(pickle.dumps(a.bfloat16()))
        copy.deepcopy(a)
        a.requires_grad_(); (a * a).sum().backward(); a.grad
    """),
)
def test_meta_tensors_get_pytorchs_shapes_and_dtypes(code):
    ours, theirs = (run(library, f"{HUGE}; {code}") for library in (anyshape, torch))
    assert (ours.shape, f"torch.{ours.dtype}", ours.device) == (theirs.shape, str(theirs.dtype), "meta")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("a[0, 0].item()", "needs data"),
        ("a.numpy()", "needs data"),
        ("a.cpu()", "no data"),
        ("a + a[:, :2]", "cannot broadcast"),
        ("lib.compile(lambda y: y + 1)(a)", "needs data"),
    ],
)
def test_a_meta_tensor_has_shapes_and_no_values(code, cause):
    with pytest.raises(anyshape.Error) as raised:
        run(anyshape, f"{HUGE}; {code}")
    assert cause in raised.value.cause


def test_the_undefined_tensor_has_no_say_in_dispatch(define):
    undefined = anyshape.Tensor()
    assert (undefined._keys, undefined.requires_grad, repr(undefined)) == (0, False, "tensor(undefined)")
    pick = define("undefined_test::pick(Tensor a, Tensor b) -> str")
    for key in ("Undefined", "CPU", "Meta"):
        pick.register(key, lambda a, b, key=key: key)
    others = [undefined, anyshape.ones(1), anyshape.ones(1, device="meta")]
    assert [pick(undefined, other) for other in others] == ["Undefined", "CPU", "Meta"]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + 1, lambda x: x + x, lambda x: anyshape.ones(2) * x, lambda x: x.exp(), lambda x: x.sum(),
        lambda x: x.tolist(), lambda x: anyshape.ones(()).copy_(x), pickle.dumps, copy.deepcopy,
    ],
)  # fmt: skip
def test_the_undefined_tensor_cannot_be_computed_with(use):
    with pytest.raises(anyshape.Error, match=r"(?i)undefined tensor|for Undefined"):
        use(anyshape.Tensor())
