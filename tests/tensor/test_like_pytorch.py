"""What a PyTorch user would type gives what PyTorch gives."""

import pytest
import torch
from support import lines, runs_in_python
from twins import assert_both_refuse, assert_same, run

import anyshape

ARITHMETIC = """
    v + 1, 1 + v, v - 1, 1 - v, v * 2, 2 * v, v / 2, 2 / v, v**2, 2**v, -v, +v, abs(v - 2)
    (i - 2) // 3, (i - 2) % 3, -7 // (i + 1), -7 % (i + 1), (v - 2) // 0.7, (v - 2) % -0.7, i / 2, i**3
    i & 1, 1 | i, i ^ i, ~i, ~(v > 1), (v > 0) & (v < 3)
    v == 1, v != 1, v < 1, v <= 1, v > i, 2 >= v
    x + v, x * m[..., None], x / x[:, :1], v[1] + v[2], x[:0] + v
    m @ m.T, v @ v, x @ v, x.mT @ x
    v / 0, (v - 1).log(), (v * 100).exp()
    v == None, v != "text", 2.0 in v, 7 in v, sum(v), reversed(v), list(m)
    v * np.float32(2), v + np.int64(1), v.where(v > 1, -1.0), lib.Tensor.sum(v), lib.add(v, v, alpha=3)
    x.max(), x.max(1).values, x.max(dim=1)[1], lib.max(v, 3 - v), x.sum(dim=(0, 1), keepdim=True)
    v.equal(v + 0), v.equal(v + 1), v.equal(v[None]), v.allclose(v + 1e-9), v.allclose(v + 0.1, atol=0.01)
"""
READING = """
    int(v[3]), float(i[2]), bool(v[:1]), v[1].item(), m.tolist(), [10, 20, 30][i[1]], len(x)
    x.dim(), x.size(-1), x.numel(), tuple(x.shape), x.stride(), m.T.stride(), v.element_size()
    x.is_contiguous(), x[:, 0].is_contiguous(), v[1:].data_ptr() - v.data_ptr(), f"{v[1]:.2f} {i[2]}"
    "sum" in dir(v), hasattr(v, "zeros"), hasattr(v, "cat"), len({v, v, v + 0})
"""
MAKING = """
    lib.tensor(1), lib.tensor(1.5), lib.tensor(True), lib.tensor([]), lib.tensor([[], []]), lib.tensor(range(3))
    lib.tensor([1, 2.5]), lib.tensor([True, 2]), lib.tensor([0.1], dtype=lib.float64), lib.tensor([2**62])
    lib.tensor([np.ones(2), np.ones(2)]), lib.tensor([np.float64(1), 2.0]), lib.tensor([np.float16(1), 2])
    lib.tensor([v[1], v[2]]), lib.tensor([v[1].double(), 2.0]), lib.tensor([1.7, -1.7], dtype=lib.int8)
    a = np.ones(2); y = lib.tensor(a); a += 1; y
    lib.zeros(2, dtype=int), lib.ones(2, 1, dtype=bool), v.to(float), v.new_tensor([1, 2])
    v.byte(), v.char(), v.short(), v.int(), v.long(), v.half(), v.bfloat16(), i.float(), v.double(), v.bool()
    v.to(i), v.to("cpu", lib.float64, non_blocking=True), v.cpu(), v.float() is v, v.to(copy=True) is v
"""
INDEXING = """
    x[1], x[-1, 2], x[0, 1, -2], x[np.int64(1)], x[()], x[...], x[..., 1], x[None], x[:, None, ..., None]
    x[1:], x[:, ::2], x[..., -3:-1], x[:, 10:], x[:, -10:10], x[:, 2:1], x[:, i[1] : i[3]]
    x[[1, 0, 1]], x[[]], x[:, [-1, 0]], x[[0, 1], [2, 0]], x[[0, 1], :, [1, 2]], x[0, :, [1, 2]]
    x[i[1]], x[:, i[:2, None], i[None]], x[[0, 1], None, [1, 2]], x[np.array([1, 0])], v[range(1, 3)]
    x[x > 20], x[x < 0], x[m > 2], x[..., [True, False, True, False]], x[1, :, v > 1]
    x[True], x[False], x[0, True], x[:, v[1] > 0], x[v[0] > 0], x[True, :, [0, 2]]
    x[[[0, 1], [1, 0]]], x[[i[0], i[1]]], x[[slice(1), 2]]
    y = v[...].requires_grad_(); v.requires_grad
"""
WRITES = """
    x[0] = 1; x[1, :, 2] = m[1]; x[..., 0] = v[3]; x
    x[0] = lib.ones(1, 1, 3, 4); x[1, ::2] = i; x
    x[x > 20] = v[:3]; x[x < 3] = -1; x
    x[[1, 0], :, [0, 3]] = m; x[:, [0, 2]] += 1; x
    v[[0, 0]] += 1; v
    v[True] = 1; m[False] = 1; v, m
    i[1:] = v[1:] * 1.5; i
    y = v; y += 1; y *= y; y -= i; y /= 2; y **= 2; y //= 3; y %= 5; v, y is v
    y = i; y |= 4; y &= 6; y ^= 1; i
    y = m; y @= m.T; m, y
    v += v.double(); i += v > 2; v, i
    v.add_(v, alpha=2).clamp_(1, 7).sqrt_().masked_fill_(i == 0, -1).neg_() is v, v
    v.addcmul_(v, v, value=2).addcdiv_(v, v + 1, value=-0.5).lerp_(i.float(), 0.25)
    m.copy_(v[:3]), v.fill_(2), i.zero_()
    w.data -= 1; w.data.mul_(2); w
"""
VIEWS = [
    "x[1]", "x[:, 1:, ::2]", "x[0, 1, 2]", "x[None]", "x[...]", "x[i[1]]", "x.mT", "x.permute(2, 0, 1)[1]",
    "x.reshape(6, 4)", "x.flatten(1)", "x[:1].squeeze()", "x.narrow(2, 1, 2)", "x.chunk(2, 2)[1]", "x.unbind(1)[2]",
    "x.split([1, 2], 1)[1]", "x.unflatten(2, (2, 2))", "x.movedim(0, 2)", "x.detach()", "x.contiguous()", "x.float()",
    "x.expand(1, 2, 3, 4)", "x.view(-1)", "copy.copy(x)",
]  # fmt: skip
COPIES = [
    "x.clone()", "x.mT.reshape(-1)", "x.mT.contiguous()", "x[[0, 1]]", "x[x > 3]", "x.flip(0)", "x.double()", "x + 0",
    "x * 1", "x**1", "x.roll(0)", "x.repeat(1, 1, 1)", "lib.cat([x])", "lib.stack([x])", "x[:1].sum(0)",
    "x[:1].amax(0)", "x[True]", "x.to(copy=True)",
]  # fmt: skip


@pytest.mark.parametrize(
    "code", [line for text in (ARITHMETIC, READING, MAKING, INDEXING, WRITES) for line in lines(text)]
)
def test_gives_what_pytorch_gives(code):
    assert_same(code)


@pytest.mark.parametrize("derived", [*VIEWS, *COPIES])
def test_writes_reach_views_and_not_copies(derived):
    assert_same(f"y = {derived}; y += 100; x *= 2; x, y")
    assert run(anyshape, f"y = {derived}; y += 100; bool(x.max() > 99)") == (derived in VIEWS)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("v + m", "cannot broadcast shapes"),
        ("m @ m", "cannot multiply"),
        ("i // 0", "division by zero"),
        ("v & v", "bool or integer"),
        ("-(v > 1)", "not defined for bool"),
        ("i += 1.5; i", "float32 cannot be written"),
        ("v += x; v", "cannot be written to shape"),
        ("y = v.expand(2, 4); y += 1; y", "expanded"),
        ("x[2]", "out of"),
        ("x[[2]]", "out of"),
        ("x[0, 0, 0, 0]", "too many indices"),
        ("x[::-1]", "step"),
        ("x[1.0]", "cannot index a tensor with float"),
        ("x[0] = m; x", "cannot be broadcast"),
        ("m.T.view(-1)", "no view"),
        ("bool(v)", "one element"),
        ("len(v[0])", "no length"),
        ("x.size(3)", "dimension 3"),
        ("lib.tensor([[1], [1, 2]])", "unequal lengths"),
        ("lib.tensor(['a'])", "only 64-bit numbers"),
        ("lib.tensor([300], dtype=lib.uint8)", "overflow"),
        ("lib.tensor(float('nan'), dtype=lib.int32)", "overflow"),
    ],
)
def test_refuses_what_pytorch_refuses(code, cause):
    assert_both_refuse(code, cause)


@pytest.mark.parametrize(
    "code",
    lines("""
        x
        v[3]
        i - 2
        m > 2
        m / 7
        w
        v.double()
        (v / 3).bfloat16()
        i.to(lib.uint8)
        lib.tensor([1e-7, 1e5])
        lib.tensor([1.5, float("nan"), -float("inf")])
        lib.zeros(0, 3)
        lib.zeros(0, dtype=lib.int64)
        lib.zeros(2, 3, device="meta")
        lib.arange(2000).reshape(40, 50)
    """),
)
def test_prints_as_pytorch_does(code):
    assert repr(run(anyshape, code)).split() == repr(run(torch, code)).replace("torch.", "anyshape.").split()


def test_repr_names_the_step_that_made_a_tensor():
    assert repr(run(anyshape, "w[0] * 2")) == "tensor(1., grad_fn=<mul>)"


@pytest.mark.parametrize(
    ("code", "fix"), [("lib.Tensor([1, 2])", "anyshape.tensor"), ("v.data = v + 1; v", "data.copy_")]
)
def test_what_we_lack_names_the_other_way(code, fix):
    with pytest.raises(anyshape.Error, match=fix):
        run(anyshape, code)


def test_assigning_data_is_not_ignored_in_compiled_code():
    def transposed(x):
        x.data = x.T.detach()

    with pytest.raises(anyshape.UnsupportedError, match="other memory"):
        anyshape.compile(transposed, strict=True)(anyshape.eye(2))
    with runs_in_python("other memory"), pytest.raises(anyshape.UnsupportedError, match="other memory"):
        anyshape.compile(transposed)(anyshape.eye(2))  # Eager code refuses it too.


def test_random_fills_follow_their_parameters():
    anyshape.manual_seed(0)
    normal, uniform = anyshape.empty(10_000).normal_(3, 0.5), anyshape.empty(10_000).uniform_(-2, 1)
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((3, 0.5), abs=0.02)
    assert (uniform.min().item(), uniform.max().item()) == pytest.approx((-2, 1), abs=0.01)
