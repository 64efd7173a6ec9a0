"""PyTorch expressions, by family. `inputs` gives their variables."""

import math

import torch
from support import lines
from torch import nn
from torch.nn import functional


def inputs(b, n):
    random = torch.Generator().manual_seed(b * 100 + n)
    x, y = torch.randn(2, b, n, 4, generator=random)
    i, j = torch.randint(-9, 10, (2, b, n, 4), generator=random)
    odd = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 2.5, -1.5, 30.0])
    return {
        "x": x, "y": y, "i": i, "j": (j.abs() + 1).int(), "m": j > 0, "h": y.half(), "d": x.double(),
        "s": odd[i % 8], "k": i[..., 0] % 4, "a": y[..., 0].clone(),
    }  # fmt: skip


def _trained(module):
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(torch.rand_like(tensor) + 0.5 if "var" in name else torch.randn_like(tensor) / 2)
    return module.eval().requires_grad_(False)


with torch.random.fork_rng():
    torch.manual_seed(0)
    NAMESPACE = {
        "torch": torch, "nn": nn, "F": functional, "aten": torch.ops.aten, "inf": math.inf,
        "W": torch.randn(4, 4), "V": torch.randn(4), "P": torch.rand(4) + 0.5, "I": torch.tensor([2, 0, 3]),
        "linear": _trained(nn.Linear(4, 3)),
        "bilinear": _trained(nn.Bilinear(4, 4, 3)),
        "embedding": _trained(nn.Embedding(4, 3, padding_idx=1)),
        "layer_norm": _trained(nn.LayerNorm(4)),
        "rms_norm": _trained(nn.RMSNorm(4)),
        "batch_norm": _trained(nn.BatchNorm1d(4)),
        "group_norm": _trained(nn.GroupNorm(2, 4)),
        "instance_norm": _trained(nn.InstanceNorm1d(4, affine=True, track_running_stats=True)),
        "prelu": _trained(nn.PReLU(4)),
        "heads": _trained(nn.MultiheadAttention(4, 2, batch_first=True)),
        "length_first": _trained(nn.MultiheadAttention(4, 2)),
        "encoder": _trained(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
        "decoder": _trained(nn.TransformerDecoderLayer(4, 2, 8, batch_first=True, norm_first=True, activation="gelu")),
    }  # fmt: skip

# One program serves these at every size.
AT_ANY_SIZE = {
    "sorting": """
        x.sort(), x.sort(1, descending=True), i.sort(dim=0, stable=True), s.sort(dim=1, descending=True, stable=True)
        x.argsort(1), i.argsort(dim=1, descending=True, stable=True), x.msort()
        x.topk(2), x.topk(min(3, x.shape[1]), 1, largest=False), x.kthvalue(2), x.kthvalue(4, 2, True)
        x.median(), s.median(), s.nanmedian(), i.median(2), s.median(2, True), s.nanmedian(2)
        x.cumprod(1), i.cumprod(2), s.cummax(1), i.cummin(1), (x * 100).logcumsumexp(1), s.logcumsumexp(2)
    """,
    "searching": """
        torch.searchsorted(x.sort().values, y), torch.searchsorted(a.flatten().sort().values, 0.5, right=True)
        torch.searchsorted(a, y[..., 1].contiguous(), sorter=a.argsort(), side="right", out_int32=True)
        torch.bucketize(s, V.sort().values), torch.bucketize(2, k.flatten().sort().values, right=True)
        torch.isin(i, k), torch.isin(i, I, invert=True), torch.isin(i, 3), torch.isin(2, k), torch.isin(s, s[:1])
    """,
    "counting": """
        i.unique(), s.unique(), i.unique(return_inverse=True, return_counts=True), i[i > 8].unique(return_counts=True)
        m.flatten(0, 1).unique(dim=0, return_inverse=True, return_counts=True)
        k.unique_consecutive(return_inverse=True, return_counts=True), m.flatten(0, 1).unique_consecutive(dim=0)
        a.flatten().repeat_interleave(k.flatten()), torch.repeat_interleave(k.flatten().int())
        x.repeat_interleave(I[0], 1), x[..., 1:].repeat_interleave(I, 2, output_size=5)
        k.flatten().bincount(), j.flatten().bincount(minlength=4), k[m[..., 0]].bincount(minlength=x.shape[1])
        x.histc(5), s.histc(4, -2, 3), I.bincount(V[1:])
    """,
    "masks and slices": """
        x.masked_select(m), a[..., None].masked_select(m), x.masked_scatter(m, y), x.clone().masked_scatter_(m, y)
        m.nonzero_static(size=9), torch.argwhere(i > 7), torch.tril_indices(3, 4, 1), torch.triu_indices(4, 3, -1)
        x.index_copy(2, I, y[..., 1:]), x.index_fill(2, I - 1, 2.5), x.index_fill(2, I, V[0]), W.take(i)
        [x.scatter_reduce(2, i % 4, y, how) for how in ("sum", "prod", "mean", "amax", "amin")]
        [i.scatter_reduce(2, i % 3, -i, r, include_self=False) for r in ("sum", "prod", "mean", "amax", "amin")]
        W.index_reduce(0, k.flatten(), s.flatten(0, 1), "amax")
        W.index_reduce(1, k.flatten(), x.flatten(0, 1).T, "mean")
        x.tensor_split([1, 3], 1), x.tensor_split(I, 1)
        torch._assert_async((j > 0).all()); torch._assert_async((k < 4).all(), "too large"); k
    """,
    "arithmetic": """
        x + y, x - 2, 3 - x, x * i, i / j, 2 / x, -i, +x, m + m, m * 2, i + 0.5, h * 2.5, h + x, d * j
        x.add(y, alpha=2), torch.sub(i, j, alpha=3), torch.rsub(x, y, alpha=2), torch.subtract(x, 1), x.multiply(y)
        aten.add.Scalar(x, 2, 3), aten.sub.Scalar(x, 2, 3), aten.rsub.Scalar(x, 2, 3), aten.mul.Scalar(i, 2)
        aten.div.Scalar(i, 2), aten.div.Scalar_mode(i, 2, rounding_mode="floor"), aten.floor_divide.Scalar(i, 2)
        i // j, i % j, i % -3, 7 % j, i.fmod(j), x.fmod(0.75), x % 0.75, x // 0.75, torch.true_divide(i, 2)
        i.div(j, rounding_mode="trunc"), torch.div(x, 0.75, rounding_mode="floor"), torch.remainder(7, j)
        x**2, x.abs() ** y, 2**x, i**3, j**0.5, x.pow(0), x.square(), m.square(), j.rsqrt(), j.reciprocal()
        x * torch.tensor(2.0, dtype=torch.float64), j + torch.tensor(2), x.sum() * h
        x.addcmul(x, y, value=0.5), i.addcmul(i, j, value=2), h.addcmul(h, h), x.addcdiv(y, j), h.addcdiv(h, j)
        x.lerp(y, 0.3), torch.lerp(x, y, x.sigmoid()), h.lerp(h * 2, 0.75), s.logaddexp(s.flip(-1)), x.logaddexp(d)
        x * x.shape[0], i + x.size(1), x / x.shape[-1], i % (x.shape[1] + 1), x.numel() - i
        x * aten.numel.default(W[1:]), x * aten.size.int(W[1:], 0)
    """,
    "functions": """
        s.abs(), s.sign(), i.sign(), m.sign(), s.ceil(), s.floor(), s.round(), s.trunc(), s.frac(), i.floor(), s.fix()
        s.exp(), s.expm1(), s.exp2(), s.log(), s.log1p(), s.log2(), s.log10(), s.sqrt(), j.log(), h.exp(), d.log()
        s.sin(), s.cos(), s.tan(), s.sinh(), s.cosh(), s.tanh(), s.erf(), s.sigmoid(), i.sigmoid(), i.sinh()
        x.round(decimals=1), (x * 100).round(decimals=-1), torch.special.expit(x), torch.special.erf(x)
        s.nan_to_num(), s.nan_to_num(1, 2, 3), s.half().nan_to_num(neginf=0), i.nan_to_num()
        s.clamp(-1, 1), s.clamp(min=0), x.clamp(max=y), x.clip(y, y + 1), i.clamp(0.5), x.clamp(1, -1)
        x.clamp_min(0), x.clamp_min(y), x.clamp_max(0), x.clamp_max(y), i.clamp(max=x.shape[1])
        s.maximum(x), s.minimum(x), torch.max(x, y), i.min(j), torch.maximum(m, ~m)
    """,
    "logic": """
        x == y, i == 2, x != y, s != 0, x < y, i < 0.5, x <= d, i <= 2, x > y, x > 0, i >= j, i >= 2, x.greater(y)
        s.isnan(), s.isinf(), s.isfinite(), i.isfinite(), x.isclose(y, atol=0.5)
        i & j, i | j, i ^ j, i & 3, i | 3, i ^ 3, ~i, ~m, m & (x > 0), m | True
        i.bitwise_and(j), i.bitwise_or(j), i.bitwise_xor(j), i.bitwise_and(3), i.bitwise_or(3), i.bitwise_xor(3)
        i << j, i >> j, i << 2, i >> 70, torch.bitwise_left_shift(i, j), torch.bitwise_right_shift(i, j)
        i.bitwise_left_shift(2), i.bitwise_right_shift(2)
        torch.bitwise_left_shift(2, j), torch.bitwise_right_shift(9, j)
        aten._safe_softmax(x.masked_fill(m, -inf), 1)
        torch.bitwise_and(3, i), torch.bitwise_or(3, i), torch.bitwise_xor(3, i)
        i.logical_and(x), i.logical_or(m), m.logical_xor(s), s.logical_not()
        torch.where(m, x, i), torch.where(m, x, 0), torch.where(m, 1.5, i), torch.where(m, 1, 0.5), x.where(m, y)
        x.masked_fill(m, -inf), i.masked_fill(m, 2.5), x.masked_fill(m[..., :1], torch.tensor(3))
        x.tril(), x.triu(1), m.tril(-1), a.triu(a.shape[1] - a.shape[0])
    """,
    "activations": """
        F.relu(s), F.relu(i), F.relu6(x * 5), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.mish(x)
        F.elu(s, 0.5), F.selu(s), F.celu(s, 2.0), F.leaky_relu(s, 0.2), F.softsign(x), F.tanhshrink(x)
        F.softplus(s), F.softplus(x, 2, 1), F.logsigmoid(s), F.hardsigmoid(s), F.hardswish(x), F.hardswish(h)
        F.hardtanh(s), F.hardtanh(i * 10**8 + 1, -1e9, 1e9), F.threshold(s, 0.5, 7), F.threshold(i, 1.5, 7)
        F.hardshrink(s), F.softshrink(s, 0.3), F.glu(x), F.glu(x.mT, 1), F.prelu(x, P[:1]), prelu(x.mT)
        x.softmax(-1), F.softmax(x, 1), x.softmax(0, torch.float64), F.log_softmax(x, 1), F.softmin(x, -1)
        s.softmax(-1), s.log_softmax(-1), h.softmax(-1), i.softmax(-1, dtype=torch.float32), x.sum().softmax(0)
        F.dropout(x, 0.5, False), F.dropout(x, 0.0), F.dropout1d(x, 0.5, False), F.alpha_dropout(x)
        F.feature_alpha_dropout(x), F.dropout(x + 1, 0.5, False, True)
    """,
    "reductions": """
        x.sum(), x.sum(1), x.sum((0, -1), True), x.sum([]), j.sum(1), m.sum(), x.sum(dtype=torch.float64), h.sum(-1)
        x.mean(), x.mean(1), x.mean([0, 2], keepdim=True), i.mean(-1, dtype=torch.float32), x.sum(axis=1, keepdims=True)
        x.tanh().prod(), j.prod(-1, True), x.logsumexp(1), s.logsumexp(-1, True), x.sum().sum(0)
        m.any(), m.all(), m.any(1), x.all(-1, True), m.any((0, 1)), m.all((0, 2), True), m.byte().any(-1), m.any(())
        x.var(), x.var(False), x.var(1), x.var(1, False), x.var(1, True, True), x.var(-1, correction=2, keepdim=True)
        x.std(), x.std(True), x.std(0), x.std((0, 1), unbiased=False), torch.std_mean(x, -1)
        torch.var_mean(x, -1, False), torch.var_mean(x, 1, correction=0), torch.std_mean(x, correction=2)
        x.norm(), x.norm(1), x.norm(2, 1), x.norm(3, (0, 1), True), x.norm(inf, -1), x.norm(0, -1), x.norm(dim=-1)
        torch.linalg.norm(x, dim=-1), torch.linalg.norm(a), torch.linalg.vector_norm(x, 1, -1, dtype=torch.float64)
        aten.norm.Scalar(x), aten.norm.ScalarOpt_dim(x, None, [1], True), x.norm("fro", (1, 2))
        x.max(-1), s.min(-1, True), s.argmax(-1), i.argmin(2, True), x.amax(-1), i.amin(2, True), x.aminmax(dim=-1)
        x.max(dim=-1).indices, torch.count_nonzero(i), i.count_nonzero(1), i.count_nonzero((0, 1)), a.trace()
        F.normalize(x, dim=-1), F.normalize(x, 1, 1), F.cosine_similarity(x, y, -1), F.cosine_similarity(x, V, 2)
        F.pairwise_distance(x, y), torch.cdist(x, y), torch.cdist(x, W, 1)
    """,
    "views": """
        x.view(-1, 4), x.reshape(x.shape[0], x.shape[1], 2, 2), x.flatten(), x.flatten(1), x.flatten(0, 1), x.ravel()
        x.view_as(y), x.reshape_as(y.mT), V.expand_as(x), x.unflatten(-1, (2, -1)), nn.Flatten()(x), x.sum().flatten()
        x.permute(2, 0, 1), x.transpose(0, -1), x.mT.contiguous(), a.t(), a.T, V.t(), x.swapaxes(0, 1), x.mH
        x.movedim(0, -1), x.moveaxis((0, 1), (2, 0)), x.unsqueeze(1), x.unsqueeze(-1).squeeze(-1), x.detach()
        x[None, ..., None].squeeze((0, -1)), W[None].squeeze(), x.squeeze(()), aten.alias(x), aten._unsafe_view(x, [-1])
        x.expand(2, -1, -1, -1), a[..., None].expand(-1, -1, 3), V.broadcast_to(x.shape), torch.broadcast_tensors(x, V)
        x.narrow(-1, 1, 2), x.narrow(2, -2, 2), x.select(2, -1), x.flip(0, 2), a.fliplr(), torch.atleast_3d(a)
        x.diagonal(), x.diagonal(1, 1, 2), a.diagonal(-2), torch.meshgrid(a.sum(0), a.sum(1), indexing="ij")
        x.chunk(2, -1), x.chunk(3, 2), x.split(3, -1), x.split([1, 3], 2), aten.split.sizes(x, [4], 2), x.unbind(-1)
        x.tensor_split(3, 1), x.tensor_split([1, 3], 1), x.tensor_split(2)
    """,
    "copies": """
        torch.cat([x, y]), torch.cat((x, i, h), -1), torch.concat([x, y[:, 1:]], 1), torch.cat([torch.empty(0), x], 1)
        torch.stack([x, y]), torch.stack((x, i), -1), torch.hstack([a, a]), torch.vstack([a, a]), x.clone()
        x.repeat(2, 1, 3), a.repeat(2, 1, 1), x.tile(2), x.roll(1, 1), x.roll((1, -5), (0, 2)), a.roll(2)
        x.repeat_interleave(2, 1), a.repeat_interleave(3), x.repeat_interleave(x.shape[1], dim=-1)
        F.pad(x, (1, 2)), F.pad(x, (-1, 0, 2, 1), value=3), F.pad(m, (0, 1), value=True)
        aten.constant_pad_nd(i, [1, 0])
        x.long(), i.float(), x.bool(), x.bfloat16(), x.to(torch.float16), x.type_as(d), x.to(i), x.type(torch.int32)
        x.to("cpu"), x.to("cpu", torch.float64), x.to(dtype=torch.int8, device=x.device), aten._to_copy(x), x.cpu()
        x.to(torch.float32, False, True), x.contiguous(), aten.contiguous(x)
        x.to(memory_format=torch.contiguous_format), aten.contiguous.default(x), aten.to.other(x, d)
        x.diff(dim=-1), F.one_hot(k, 5)
    """,
    "factories": """
        torch.zeros(x.shape), torch.ones(x.shape[0], 2, dtype=torch.bool), torch.full(a.shape, 3), torch.full((2,), 0.5)
        torch.zeros_like(i), torch.ones_like(x, dtype=torch.int32), torch.full_like(i, 2.5), torch.full_like(x, len(x))
        x.new_zeros(a.shape), i.new_ones(3), x.new_full((len(x),), 2), x.new_tensor([1, 2]), torch.tensor([1.5]) + x
        torch.empty(a.shape).fill_(2), torch.empty_like(x).copy_(y), x.new_empty(2).zero_(), torch.fill(x, 2)
        torch.fill(x, V.sum()), torch.scalar_tensor(2), torch.scalar_tensor(len(x), dtype=torch.int64)
        torch.arange(len(x)), torch.arange(1, x.shape[1] + 1), torch.arange(x.shape[1], -1, -2), torch.arange(0, 1, 0.3)
        torch.arange(0, x.shape[1], 2, dtype=torch.float32), torch.arange(len(x), device=x.device), torch.as_tensor(x)
        torch.eye(x.shape[1]), torch.eye(len(x), 3, dtype=torch.int64), torch.linspace(-1, 2, 5)
        torch.linspace(0, 1, 1)
    """,
    "sizes from data": """
        x[m], x[m[..., 0]], x[:, :, V > 0], x.nonzero(), torch.where(m), m.nonzero(as_tuple=True), torch.argwhere(a)
        torch.nonzero(x.sum()), i.sum().item(), aten._local_scalar_dense(i.sum()), aten.item.default(m.any())
        t = a.clone(); t.diagonal().zero_(); t + 1
        x.asin(), x.acos(), x.atan(), x.atan2(y), x.cumsum(1), m.cumsum(-1), I.tolist()
    """,
    "indexing": """
        x[1:], x[:, :-1], x[:, -2:], x[::2, 1::3], x[..., 0], x[:, None, :, -1], x[5:2], x[:, : x.shape[0]], x[...]
        aten.slice.Tensor(x, 1, 1, None, 2), aten.index.Tensor(x, [None, None, I]), x[:, x.shape[1] // 2 :]
        W[k], W[k, k], W[:, k], W[k, 1], W[-1 - k], x[..., I], x[:, :, [0, -1]], x[..., I[0]], W[k[..., None], I]
        x[torch.arange(len(x))[:, None], torch.arange(x.shape[1]), k], x[torch.arange(len(x)), :, 0]
        x.gather(2, j.long() % 4), x.gather(-1, k[..., None]), x.index_select(2, I), W.index_select(0, k.flatten())
        x.take_along_dim(k[..., None], -1), W.take_along_dim(k), embedding(k), F.embedding(k.int(), W)
    """,
    "writes": """
        t = x + 1; t += y; t *= 2; t -= 1; t /= 3; t **= 2; t
        t = i + 1; t //= j; t %= 5; t &= 6; t |= 8; t ^= j; t
        t = x.clone(); t.add_(y, alpha=2).mul_(h).clamp_(-1, 1).exp_().sqrt_().neg_().abs_().sigmoid_().tanh_(); t
        t = x.clone(); t.masked_fill_(m, 2).tril_().addcmul_(x, y).lerp_(y, 0.5).clamp_min_(-1).div_(d); t
        t = s.clone(); t.nan_to_num_(0, 1, 2).div_(0.75, rounding_mode="floor").round_(decimals=1).gt_(0); t
        t = x - 1; F.relu(t, True); F.silu(t, True); F.hardtanh(t, 0, 0.5, True); F.elu(t, inplace=True); t
        t = x - 1; F.leaky_relu(t, 0.1, True); F.hardswish(t, True); F.threshold(t, 0, 2, True); F.selu(t, True); t
        t = x.clone(); t[..., 0] = 1; t[:, 1:] = y[:, :-1]; t[::2] += 1; t[..., 1::2] *= y[..., ::2]; t
        t = x.clone(); u = t.mT; u[:, 1].zero_(); v = t[..., 2:]; t += 1; v.mul_(2); t, u, v
        t = x.clone(); u = t + 0; t.view(-1).add_(1); t.chunk(2, -1)[1].fill_(V[0]); t.unsqueeze(0).sub_(3); t, u
        t = x.clone(); t[m] = 0; t[t > 1] = 5; t[a > 0] = -1; t[..., V > 0] = torch.tensor(3.0); t
        t = i.clone(); t[..., 0] = 2.7; t[..., 1] = a * 3; t[..., 2].copy_(5); t[..., 3] = len(x); t
        t = x.clone(); t.index_put_((m,), torch.tensor(2.0)); t, x.index_put((m,), torch.tensor(1.0))
        t = x.clone(); u = t.float(); v = t.to(torch.float32, copy=True); t.detach().add_(1); u, v
        t = torch.zeros(len(x), 2); t[:, 0] = a.sum(1); u = torch.tensor([1.0, 2.0]); u[0] = x.sum(); t, u
        t = a @ a.T; t.addmm_(a, a.T, beta=0.5); torch.einsum("ij->ji", t)[:1].zero_(); t
    """,
    "scatters": """
        x.scatter(2, k[..., None], 1.5), x.scatter(-1, k[..., None], y), x.scatter_add(2, j.long() % 4, y)
        x.index_add(2, I, y[..., 1:], alpha=2), W.index_put((k,), x, accumulate=True)
        t = x.clone(); t[..., I] = 0; t[:, :, [1]] += y[..., :1]; t.scatter_(2, k[..., None], 7); t
    """,
    "products": """
        x @ W, x @ y.mT, x @ V, V @ x.mT, a.T @ a, i @ i.mT, d @ d.mT, h @ h.mT, torch.linalg.matmul(x, W)
        a.mm(a.T), x.bmm(y.mT), a.mv(a.sum(0)), a.sum(0).dot(a.sum(0)), a.sum(0).outer(V), torch.inner(x, V)
        torch.addmm(a.sum(1), a, a.T, beta=2, alpha=3), torch.baddbmm(s[..., :1], x, y.mT, beta=0)
        torch.addmv(a.sum(1), a, a.sum(0), alpha=0.5), torch.baddbmm(i[..., :1], i, i.mT, beta=2.5)
        linear(x), F.linear(x, W), F.linear(x, V), F.linear(x, W, V), torch.linalg.vecdot(x, y)
        torch.tensordot(x, W, 1), torch.tensordot(x, y, ([0, 2], [0, -1])), torch.tensordot(V, a, 0)
        torch._int_mm(i.flatten(0, 1).char(), (W * 9).char())
    """,
    "einsum": """
        torch.einsum("bnd,bmd->bnm", x, y), torch.einsum("bnd,de", x, W), torch.einsum("b n d, b n d -> b", [x, y])
        torch.einsum("...d,ed->...e", x, W), torch.einsum("...d,...d", x, V), torch.einsum("b...,b...->b", x, y)
        torch.einsum("bnd->db", x), torch.einsum("ba", a), torch.einsum("bnd->", j), torch.einsum("aB", a)
        torch.einsum("ii", W), torch.einsum("bii->bi", x @ y.mT), torch.einsum("bn,d->dnb", a, V)
        torch.einsum("bnd,de,bme->bnm", x, W, y), torch.einsum("bnd,cme->bc", x, y), torch.einsum(",d", a.sum(), V)
        torch.einsum("bnd,bnd->bn", x, y[..., :1].sum(-1, True)), torch.einsum("bnd,bmd->nm", i, i)
        torch.einsum(x, [0, 1, 2], W, [2, 3], [3, 0, 1])
    """,
    "layers": """
        layer_norm(x), F.layer_norm(x, x.shape[1:]), F.layer_norm(h, (4,), eps=0.1), rms_norm(x), F.rms_norm(d, [4])
        batch_norm(x.mT), batch_norm(x.flatten(0, 1))
        F.scaled_dot_product_attention(x, y, x), F.scaled_dot_product_attention(x, y, x, is_causal=True, scale=0.3)
        F.scaled_dot_product_attention(x, y, x, a[:, None] > 0), F.scaled_dot_product_attention(x, y, x, a[:, None])
    """,
    "losses": """
        F.mse_loss(x, y), F.mse_loss(x, d, reduction="none"), nn.MSELoss(reduction="sum")(x, y), F.l1_loss(x, y)
        F.smooth_l1_loss(x, y, beta=0.5), F.smooth_l1_loss(x, y, beta=0), F.huber_loss(x, y, "none", 0.5)
        F.binary_cross_entropy_with_logits(x, y.sigmoid()), nn.BCEWithLogitsLoss(P, pos_weight=P)(x, m.float())
        F.cross_entropy(x.flatten(0, 1), k.flatten()), F.cross_entropy(x.mT, k, P, ignore_index=1, label_smoothing=0.1)
        F.cross_entropy(x.mT, k, reduction="none"), F.cross_entropy(V, I[0]), F.nll_loss(x.mT, k, P, reduction="sum")
        F.cross_entropy(x.mT, y.softmax(-1).mT, P, reduction="sum", label_smoothing=0.2)
        F.cross_entropy(x.mT, k.masked_fill(a > 0, -100)), F.nll_loss(x.flatten(0, 1), k.flatten(), ignore_index=0)
    """,
}

# Eager PyTorch refuses these when a size is 0.
WHEN_NOT_EMPTY = {
    "running statistics": """
        u, v = V * 1, P * 1; F.batch_norm(torch.cat([x, y]).mT, u, v, P, V, True, 0.3), u, v
        u, v = V * 1, P * 1; F.instance_norm(torch.cat([x, y], 1).mT, u, v), u, v
    """,
    "quantiles": """
        x.quantile(0.3), x.quantile(P - 0.5, 1), s.quantile(0.5, 2, True, interpolation="nearest")
        s.nanquantile(0.5, 1, interpolation="lower"), x.nanquantile(P - 0.5), x.median(1), x.kthvalue(1, 1)
    """,
    "classes from data": "F.one_hot(k), aten.adaptive_max_pool1d.default(x, [2]), F.adaptive_avg_pool1d(x, 3)",
    "recurrent": """
        z = x[None, :, 0]; torch.lstm(x, [z, z], [W.repeat(4, 1)] * 2, False, 1, 0.0, False, False, True)
        z = x[None, :, 0]; torch.gru(x, z, [W.repeat(3, 1)] * 2, False, 1, 0.0, False, False, True)
        [f(x, y[:1], [W, W, V, P], True, 1, 0.0, False, False, False) for f in (torch.rnn_tanh, torch.rnn_relu)]
        z = x[0]; torch.lstm_cell(z, [z, z], *[W.repeat(4, 1)] * 2), torch.gru_cell(z, z, *[W.repeat(3, 1)] * 2)
        nn.utils.rnn.pack_padded_sequence(W[None], [1] * len(W)).data
        torch._pad_packed_sequence(W[:2], torch.tensor([2]), False, 0, 1)
        torch.lstm(W, torch.tensor([len(W)]), [W[None]] * 2, [W.repeat(4, 1)] * 2, False, 1, 0.0, False, False)
        torch.gru(W, torch.tensor([len(W)]), W[None], [W.repeat(3, 1)] * 2, False, 1, 0.0, False, False)
        torch.rnn_tanh(W, torch.tensor([len(W)]), W[None], [W, W], False, 1, 0.0, False, False)
        torch.rnn_relu(W, torch.tensor([len(W)]), W[None], [W, W], False, 1, 0.0, False, False)
        torch.rnn_tanh_cell(x[0], y[0], W, W, V), torch.rnn_relu_cell(x[0], y[0], W, W, None, V)
    """,
    "convolution": """
        F.conv1d(x.mT, W[..., None]), F.conv1d(x.mT, W[..., None], padding="same"), F.conv_transpose1d(x.mT, W[:, None])
        w = W[:, None, None]; F.conv2d(x[:, None], w), F.conv2d(x[:, None], w, padding="valid")
        w = W[None, None]; F.conv_transpose2d(x[:, None], w), F.conv_transpose3d(x[None], w[None])
        w = W[None, None, None, :1]; F.conv3d(x[None], w), F.conv3d(x[None], w, padding="valid")
        [aten.convolution(x.mT, W.view(4, 2, 2), V, [2], [t ^ 1], [1], t == 1, [t], 2) for t in (0, 1)]
    """,
    "pooling": """
        F.max_pool1d(x, 2), F.max_pool2d(x, (1, 2)), F.max_pool3d(x[None], 2, 1, 1), F.avg_pool1d(x, 3)
        F.max_pool1d(x, 2, return_indices=True), F.max_pool2d(s, 3, 1, 1, return_indices=True)
        F.max_pool3d(x[None], 2, 1, 1, return_indices=True), F.avg_pool2d(x, (1, 2)), F.avg_pool3d(x[None], (1, 1, 3))
        F.adaptive_avg_pool1d(x, 3), F.adaptive_avg_pool2d(x, 3), F.adaptive_avg_pool3d(x[None], 2)
        F.adaptive_max_pool1d(x, 3), F.adaptive_max_pool2d(x, 3), F.adaptive_max_pool3d(x[None], 2)
    """,
    "resizing": """
        [F.interpolate(t, 3, mode=mode) for t in (x, x[None], x[None, None]) for mode in ("nearest", "nearest-exact")]
        F.interpolate(x, 3, mode="linear"), F.interpolate(x[None, None], 3, mode="trilinear")
        F.interpolate(x[None], 3, mode="bilinear"), F.interpolate(x[None], 3, mode="bicubic")
        aten.upsample_nearest1d.default(x, [6], 1.7), aten._upsample_nearest_exact1d.default(x, [6], 1.7)
        aten.upsample_nearest2d.default(x[None], [2, 5]), aten._upsample_nearest_exact2d.default(x[None], [2, 5])
        t = x[None, None]; aten.upsample_nearest3d.default(t, [2] * 3), aten._upsample_nearest_exact3d(t, [2] * 3)
        aten.upsample_linear1d.default(x, [6], False, 1.7), aten.upsample_bilinear2d.default(x[None], [2, 5], True)
        aten.upsample_bicubic2d.default(x[None], [2, 5], False, None, 1.3)
        aten.upsample_trilinear3d.default(x[None, None], [2, 3, 5], False)
        F.pixel_unshuffle(F.pixel_shuffle(x.permute(2, 0, 1), 2), 2)
    """,
    "windows and edges": """
        x.unfold(2, 3, 1), F.unfold(x, (1, 2)), F.fold(x, (2, 2), 1), F.pad(x, (1, 1), "reflect")
        aten.reflection_pad1d(x, [1, 2]), aten.reflection_pad2d(x, [1, 2, 0, 0]), aten.replication_pad1d(x, [1, 2])
        aten.reflection_pad3d(x[None], [1, 2, 0, 0, 0, 0]), aten.replication_pad2d(x, [1, 2, 3, 0])
        aten.replication_pad3d(x[None], [1, 2, 0, 1, 1, 0])
    """,
    "extremes": """
        x.max(), s.min(), x.amax(), x.amin((0, 1)), x.argmax(), i.argmin(), i.argmax(1), i.max(1), m.max(0), x.aminmax()
        x[0], x[-1, -1], x[:, x.shape[1] - 1], x[[0], :, [1]], x[0, :, I], x.view(len(x), -1), x.norm(-inf, 1)
        instance_norm(x.mT)
        F.instance_norm(x), F.batch_norm(x, None, None, training=True), F.cross_entropy(x.mT, y.softmax(-1).mT)
    """,
    "attention modules": """
        heads(x, x, x), heads(x, y, y, need_weights=False)[0], length_first(x, y, x, average_attn_weights=False)
        heads(x, x, x, key_padding_mask=a * 0, attn_mask=a.T @ a)
        t = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1); heads(x, y, y, attn_mask=t)
    """,
    "transformer layers": """
        encoder(x), encoder(x, src_key_padding_mask=(a > 0) & (torch.arange(x.shape[1]) > 0))
        decoder(x, y, nn.Transformer.generate_square_subsequent_mask(x.shape[1]), tgt_is_causal=True)
    """,
}
# Eager refuses an empty group from PyTorch 2.14 on.
(AT_ANY_SIZE if torch.__version__ < "2.14" else WHEN_NOT_EMPTY)["group norm"] = (
    "group_norm(x.mT), F.group_norm(x.mT, 1)"
)

# The sweep runs these, and a quick run only traces them. All but the last work at every size.
RARER = {
    "spectra": """
        f = torch.fft; f.irfft(f.rfft(x)), f.ifft(f.fft(x)).real, f.irfft2(f.rfft2(W)), f.ifft2(f.fft2(W)).real
        f = torch.fft; f.irfftn(f.rfftn(W)), f.ifftn(f.fftn(W)).real
        torch.hann_window(6), torch.hann_window(6, False), torch.hamming_window(6), torch.hamming_window(6, False)
        torch.hamming_window(6, True, 0.6), torch.hamming_window(6, True, 0.6, 0.4), torch.blackman_window(6)
        torch.blackman_window(6, False), torch.bartlett_window(6), torch.bartlett_window(6, False)
        torch.ops.aten.stft.default(W.flatten(), 4, 2, 4, torch.ones(4), False, True, True).abs()
    """,
    "functions": """
        s.asinh(), s.acosh(), s.atanh(), (x * 1e30).asinh(), i.asinh(), s.sinc(), s.logit(), x.logit(0.1), s.angle()
        s.deg2rad(), i.rad2deg(), s.sgn(), s.isposinf(), s.isneginf()
        s.fmax(s.flip(2)), i.fmin(s), torch.special.entr(s)
        s.xlogy(s.flip(2)), torch.xlogy(0, s), i.xlogy(2), s.heaviside(y), s.hypot(s.flip(2)), s.logaddexp2(s.flip(2))
        f = torch.special.xlog1py; f(s, s.flip(2)), f(2, s), f(s, -1), 2**i
    """,
    "arrangements": """
        torch.alias_copy(x), torch.diagonal_copy(x, 1), torch.expand_copy(a, (2, -1, -1)), torch.permute_copy(a, (1, 0))
        torch.select_copy(x, 2, 1), torch.slice_copy(x, 1, 1), torch.t_copy(a), torch.transpose_copy(x, 0, 2)
        torch.split_with_sizes_copy(x, [1, 3], 2), torch.split_copy(x, 3, 2), torch.unbind_copy(x, 2)
        x.narrow_copy(2, 1, 2)
        torch.squeeze_copy(W[:1]), torch.squeeze_copy(x[..., :1], 2), torch.squeeze_copy(x[None], [0])
        x.unsafe_chunk(2, 2)
        torch.unfold_copy(x, 2, 2, 1), torch.unsqueeze_copy(x, 1), torch.view_copy(x, [-1]), x.unsafe_split(3, 2)
        x.select_scatter(a, 2, 1), x.slice_scatter(y[:, 1::2], 1, 1, None, 2), a.diagonal_scatter(a.diagonal(1) * 2, 1)
        x.diag_embed(), a.diag_embed(-2, 2, 0), a.diag(1), a.flatten().diag(), torch.block_diag(a, V, k), a.kron(x)
        x.rot90(), x.rot90(2, (2, 1)), x.rot90(-1), F.channel_shuffle(x.mT, 2), x.sum_to_size(1, 4)
        W.put(I - 2, V[:3]), W.put(I // 2, V[:3], True), x.scatter(2, i % 4, y, reduce="add")
        x.scatter(2, i % 4, 2, reduce="multiply")
        [f(p, q, 5) for f in (torch.linspace, torch.logspace) for p in (-1, V[0]) for q in (2, V[1])]
        torch.logspace(V[0], 2, x.shape[1], base=2)
    """,
    "products and norms": """
        V.vdot(P), a.addr(a.sum(1), a.sum(0), beta=2), W.addbmm(x.mT, y, alpha=0.5), x[..., :3].cross(y[..., 1:], -1)
        torch.linalg.cross(x[..., :3], V[None, None, 1:]), bilinear(x, y), torch.linalg.multi_dot([a.T, a])
        a.dist(a * 2, 3)
        [torch.linalg.matrix_power(x.mT @ y / 9, n) for n in (0, 1, 5)], F.pdist(x.flatten(0, 1)), x.renorm(2, 1, 1.5)
        [torch.linalg.matrix_norm(x, order) for order in ("fro", 1, inf)], F.cosine_similarity(x * m, V, -1)
        s.nansum(), s.nansum(1), s.nanmean(2), torch.native_layer_norm(x, [4], V, P, 0.1)
        F.binary_cross_entropy(x.clamp(0, 1), y.sigmoid()), F.soft_margin_loss(x, y.sign())
        F.gaussian_nll_loss(x, y, y.abs()), torch._weight_norm(W, P[:, None]), m._is_all_true(), m._is_any_true()
        torch.linalg.solve_triangular(W, x, upper=True, left=False, unitriangular=True)
        torch._grouped_mm(x, W.repeat(len(x), 1, 1))
        e = torch.arange(len(k)) * k.shape[1]; F.embedding_bag(k.flatten(), W, e, mode="max", padding_idx=-1)
        F.embedding_bag(k.flatten(), W, e // 2, mode="sum", per_sample_weights=a.flatten())
        torch.embedding_bag(W, k.flatten(), e, mode=1)[0]
    """,
    "resampling": """
        g = y.unflatten(2, (2, 2)); F.grid_sample(x[:, None], g, align_corners=True)
        torch.grid_sampler_2d(x[:, None], g, 2, 1, True)
        torch.grid_sampler_3d(g[:, None], y[:, None, None, :, 1:], 0, 2, False)
        F.interpolate(x[None], (3, 2), mode="bilinear", antialias=True)
        F.interpolate(x[None], scale_factor=(1.7, 0.6), mode="bicubic", antialias=True)
        aten._upsample_bilinear2d_aa(x[None], [2, 7], True)
        aten._upsample_bicubic2d_aa(x[None], [x.shape[1], 3], False)
        F.max_unpool2d(*F.max_pool2d(x, (1, 2), return_indices=True), (1, 2))
        F.max_unpool3d(*F.max_pool3d(x[None], (1, 1, 2), return_indices=True), (1, 1, 2))
        aten.affine_grid_generator(y[:, :1].expand(-1, 3, 4), [len(x), 1, 2, x.shape[1], 3], False)
        aten.affine_grid_generator(W[None, :2, :3], [1, 1, *a.shape], True)
    """,
}

# The number of results, or their rank, follows the sizes.
WITH_A_PROGRAM_FOR_SOME_SIZES = "x.squeeze(), x.squeeze(1), x.chunk(2, 1), x.split(2), x.unbind(0), list(a)"

INVALID = lines("""
    x.topk(5)
    x.kthvalue(0)
    x[:0].median(0)
    x.quantile(V + 9)
    a.flatten().repeat_interleave(k.flatten() - 1)
    W.repeat_interleave(I, 0)
    W[1:].repeat_interleave(I, 0, output_size=4)
    i.flatten().bincount()
    s.histc()
    x.masked_scatter(m, V)
    x.index_copy(2, I + 1, y[..., 1:])
    V.take(i)
    torch._assert_async((i > 0).all(), "not {positive}")
    x + x[..., :3]
    m.sub(m)
    i.add(j, alpha=0.5)
    i // (j * 0)
    i.addcdiv(i, j)
    i.lerp(i, 0.5)
    x.lerp(d, 0.5)
    x.bitwise_and(y)
    F.hardsigmoid(i)
    F.mish(i)
    F.softshrink(x, -1)
    F.glu(x, 1)
    F.prelu(x, P)
    F.dropout(x, 2.0, False)
    x.clamp()
    i.mean()
    i.softmax(0)
    x.sum(3)
    x.sum((0, 0))
    x[:, :0].max(1)
    x[:0].max()
    x.trace()
    x.view(7, -1)
    x.t()
    x.permute(0, 0, 1)
    x.expand(2, 5, 4)
    x.narrow(1, 4, 2)
    x.diagonal(0, 1, 1)
    x.split([2], 1)
    aten.split.sizes(x, [2], 1)
    x.tensor_split(0)
    x.repeat_interleave(-1, 0)
    x.repeat_interleave(2, 0, output_size=5)
    torch.cat([x, a])
    torch.stack([x, x[1:]])
    x[3]
    x[..., I + 2]
    x.gather(2, i)
    embedding(k - 4)
    F.one_hot(k + 4, 4)
    F.one_hot(j, 20)
    i.clone().add_(x)
    a.clone().add_(a[None])
    a.clone().copy_(a[None])
    x.matmul(d.mT)
    x @ y
    x.mm(W)
    x.bmm(W[None])
    torch.addmm(x, a, a.T)
    torch.einsum("bn,bn", x, y)
    torch.einsum("bnd->be", x)
    torch.einsum("bnd->bb", x)
    torch.einsum("bnd,bdn", x, y)
    torch.einsum("bbd", x)
    torch.einsum("b1d", x)
    torch.einsum("bnd,bnd", x)
    torch.einsum("bnd,bmd->bnm", x, d)
    torch.cdist(x, a)
    layer_norm(a)
    batch_norm(x)
    F.group_norm(x, 2)
    F.cross_entropy(x.mT, k + 4)
    F.cross_entropy(x.mT, k.int())
    F.nll_loss(x.mT, k[1:])
    F.huber_loss(x, y, delta=0)
""")

# Valid code, and a word that the error must have.
REFUSED = {
    "torch.randn(x.shape, generator=torch.Generator())": "randn",
    "x.as_strided((2,), (2,))": "as_strided",
    "x.to_sparse()": "sparse",
    "x.unsqueeze_(0)": "unsqueeze_",
    "torch.add(x, y, out=a.clone())": "resized",
    "bool(m.any())": "cannot decide",
    "m.any().is_nonzero()": "cannot decide",
    "torch.equal(x, y)": "cannot decide",
    "torch.allclose(x, y)": "cannot decide",
}
