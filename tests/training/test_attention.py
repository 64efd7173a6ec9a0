"""The kernels for attention's gradients, and for its dropout."""

import pytest
import torch
from torch.nn import functional as F
from training.comparing import assert_same_gradients, saved_bytes, variable

import anyshape


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [
        (torch.float32, "masked"), (torch.float64, "causal"),
        *(pytest.param(torch.float32, kind, marks=pytest.mark.slow) for kind in ("causal", "grouped", "learned bias")),
    ],
)  # fmt: skip
def test_gradients_at_every_size(dtype, kind):
    def attend(q, k, v, mask):
        options = {"is_causal": True, "scale": 0.3} if kind == "causal" else {"attn_mask": mask}
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=kind == "grouped", **options)

    calls = []
    for batch, queries, keys, width, columns in (
        (2, 5, 7, 3, 4),
        (1, 1, 1, 1, 1),
        (2, 150, 131, 70, 65),
        (0, 2, 3, 4, 5),
    ):
        mask = torch.rand(batch, 1, queries, keys) > 0.3
        mask[:, :, 1:2] = False
        mask = variable(*mask.shape, dtype=dtype) if kind == "learned bias" and batch else mask
        heads = 2 if kind == "grouped" else 4
        shapes = (4, queries, width), (heads, keys, width), (heads, keys, columns)
        calls.append((*(variable(batch, *shape, dtype=dtype) for shape in shapes), mask))
    tolerance = 1e-4 if dtype is torch.float32 else 1e-10
    fast = assert_same_gradients(attend, *calls, rtol=tolerance, atol=tolerance)
    assert len(fast.programs) == 1 + (kind == "learned bias")


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_dropout_drops_the_same_weights_both_ways_and_saves_none(device, request):
    if device == "gpu":
        request.getfixturevalue("on_gpu")
    fast = anyshape.compile(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.25))

    def seeded(*args):
        torch.manual_seed(0)
        return fast(*args)

    q, k, v = (variable(2, 3, rows, 4) for rows in (70, 40, 40))
    kept = seeded(q, k, torch.eye(40, dtype=v.dtype, requires_grad=True).expand(2, 3, 40, 40)) != 0
    assert 0.73 < kept.double().mean() < 0.77
    results = seeded(q, k, v), ((q @ k.mT / 2).softmax(-1) * kept / 0.75) @ v
    torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), (q, k, v))) for y in results))
    assert saved_bytes(fast, q, k, v) < 2 * (q.nbytes + k.nbytes + v.nbytes)
