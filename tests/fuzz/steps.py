"""The steps that take no more than a line to draw, by what rounding does to them.

| Kind | Is |
|---|---|
| plain | Exact on small whole numbers: movement, sums and products |
| kink | The same, but its gradient jumps |
| jump | Not continuous, so its operands must be exact |
| smooth | Rounded |
| write | A statement that changes x |

x is the operand, y is like it, and z is any value. d and e are axes of x, k is 1 to 4, j is -3 to 3, and b is a bool.
T is any dtype, and R a floating one. I indexes axis d and has x's shape, and J is a vector of such indices.
K is a vector of whole numbers.
"""

# ruff: noqa: E501  (the tables are easier to read with one family a line)

_POINTWISE = {
    "plain": """
        x + y | x - y | x * y | x + z | x * z | x * 2 - k | -x | k - x | x.add(y, alpha=j) | x.square() | x * 0.5 | x + x.shape[d]
        x.addcmul(y, y, value=j) | x.lerp(y, 0.5) | x.to(R) | x.double() | x.float() | x + torch.arange(x.shape[-1]) | x * 1 + 0
        torch.ones_like(x) + y | x.new_full(x.shape, k) | x.new_zeros(x.shape[d]) | x.pow(k) | x.type_as(z) if z.is_floating_point() else None
        torch.eye(x.shape[-2], x.shape[-1]) * x | x.detach() + y | x + torch.tensor(j) | torch.complex(x, y).mul(1j).real
    """,
    "kink": """
        x.relu() | x.abs() | torch.maximum(x, y) | torch.minimum(x, z) | x.clamp(j, k) | x.clamp(min=y) | x.clamp_max(j) | F.relu6(x)
        F.hardtanh(x) | F.leaky_relu(x, 0.5) | torch.fmax(x, y) | torch.fmin(x, y) | F.softshrink(x, 1.0) | F.prelu(x, x.new_full((1,), 0.25))
    """,
    "jump": """
        x > y | x == z | x <= j | x != y | x >= 0.5 | torch.where(x > y, x, y + 1) | torch.where(y < j, x, k) | x.masked_fill(y > 0, j) | x.bool()
        (x / 2).floor() | (x / 2).ceil() | (x / 2).round() | (x / 4).trunc() | (x / 4).frac() | x.sign() | x.nan_to_num(1, 2, -2).long().to(T)
        x % k | x % -k | x.fmod(k) | x // k | x // (y.abs() + 1) | x.remainder(y * 2 + 1) | x.div(-k, rounding_mode='trunc') | x.div(y * 2 + 1, rounding_mode='floor')
        x.logical_and(y) | x.logical_xor(z) | x.logical_or(y) | x.logical_not() | x.bitwise_and(y) | ~x
        x.nan_to_num(0, 0, 0).int().bitwise_or(k) | x.nan_to_num(0, 0, 0).long() ^ (y > 0) | x.nan_to_num(0, 0, 0).short() << k | x.nan_to_num(0, 0, 0).int() >> k
        x.isnan() | x.isinf() | x.isfinite() | x.nan_to_num(j, k, j) | x.heaviside(y) | F.threshold(x, j, k) | F.hardshrink(x, 1.0) | x.isclose(y) | torch.isin(x, z[..., :2])
    """,
    "smooth": """
        x.tanh() | x.sigmoid() * y | F.gelu(x) | F.gelu(x, approximate='tanh') | F.silu(x) | F.mish(x) | F.softplus(x) | F.logsigmoid(x) | F.softsign(x)
        x.exp() | (x / 4).exp2() | (x / 4).expm1() | (x * x + 1).log() | (x * x).log1p() | (x * x + 1).log2() | (x * x + 1).log10() | x.sin() | x.cos() | x.tanh().tan()
        (x * x + 1).sqrt() | (x * x + 1).rsqrt() | (x * x + 1).reciprocal() | x / (y * y + 1) | x / 3 | x * 0.1 + y | x.erf() | x.atan() | x.asinh() | x.sinh() | x.cosh()
        (x.tanh() / 2).asin() | (x.tanh() / 2).acos() | (x.tanh() / 2).atanh() | (x * x + 2).acosh() | x.atan2(y * y + 1) | x.hypot(y * y + 1) | x.logaddexp(y) | x.xlogy(y * y + 1)
        (x * x + 1).pow(y.tanh()) | (x * x + 1) ** 0.3 | 2.0 ** x.tanh() | x.sinc() | F.elu(x) | F.celu(x, 2.0) | F.tanhshrink(x) | F.glu(x, d) | x.erfc() | x.addcdiv(y, y * y + 1)
    """,
}
_MOVEMENT = {
    "plain": """
        x.transpose(d, e) | x.transpose(d, e).contiguous() | x.movedim(d, e) | x.flatten(min(d, e), max(d, e)) | x.flatten() | x.unsqueeze(d) | x.flatten(2).mT | x.mT
        x.unsqueeze(d).expand(*x.shape[:d], k, *x.shape[d:]) | x.reshape(x.shape[::-1]) | x.view(x.shape[0], -1) | x.flip(d) | x.flip(d, e) | x.roll(j, d) | x.roll(j) | x.clone()
        x[..., 1:] | x[..., :-1] | x[..., ::2] | x[..., 1::2] | x[:k] | x[-k:] | x[1::3] | x[:, j:] | x[:, :j] | x[:, ::k] | x[:, :, 1::k] | x[..., ::2, ::2] | x.select(d, j) | x[:, None, -1]
        x.narrow(d, x.shape[d] // 3, x.shape[d] // 2) | x.chunk(2, d)[-1] | x.split([1, x.shape[d] - 1], d)[1] | x.tensor_split(3, d)[1] | x.unflatten(d, (2, -1)) | x.expand_as(z)
        x.unfold(d, k, 2) | x.diagonal(j, d, e) | x.diag_embed(j) | x.tril(j) | x.triu(j) | x.rot90(k, (d, e)) | x.repeat(2, *[1] * x.dim()) | x.tile(k) | x.repeat_interleave(k, d)
        F.pad(x, (k, j)) | F.pad(x, (1, k), value=2.0) | F.pad(x, (j, 0, 1, k)) | F.pad(x, (0, -x.shape[-1] % 4)).unflatten(-1, (-1, 4)) | F.pad(x, (k, 1), mode='replicate')
        F.pad(x, (1, 1) * (x.dim() - 2), mode='reflect') | F.pad(x, (1, 0) * (x.dim() - 2), mode='circular') | x.contiguous(memory_format=torch.channels_last)
        torch.cat([x, y], d) | torch.cat([x, z], d) | torch.cat([x, x * 2, y], d) | torch.cat([x, y], 1) | torch.cat([x[..., :k], y], -1) | torch.stack([x, y + 1], d)
        torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1) | x.slice_scatter(y[..., ::2], -1, step=2) | x.select_scatter(y.select(d, 0), d, -1) | x.diff(dim=d)
        x.index_select(d, J) | x.gather(d, I) | x[K % x.shape[0]] | x[:, K % x.shape[1]] | x[..., -1 - K % x.shape[-1]] | x.take(J)
        x[K % x.shape[0], K % x.shape[1]] | x[K % x.shape[0], :, K % x.shape[2]] | x[K[:, None] % x.shape[0], K % x.shape[1]] | x.index_fill(d, J, j) | x.scatter(d, I, j)
        x.scatter_add(d, I, y) | x.index_add(d, J, y.index_select(d, J)) | x.index_put((K % x.shape[0],), y[K % x.shape[0]], accumulate=True) | x.index_copy(d, torch.arange(x.shape[d]).flip(0), y)
    """,
    # Eager shares a gradient with a tie in the base even if that is left out, so this base cannot tie.
    "kink": "x.new_full(x.shape, 31.125).scatter_reduce(d, I, x, 'amax', include_self=False) | x.scatter_reduce(d, I, y, 'amin')",
}
_REDUCTIONS = {
    "plain": """
        x.sum(d) | x.sum(d, keepdim=True) | x.sum() | x.sum((d, e), b) | x - x.sum(d, keepdim=True) | (x * y).sum(-1, b) | x.sum(d, dtype=R) | x.cumsum(d) | x[..., :k].prod(-1)
        x[..., :k].cumprod(-1) | x.trace() | x.sum(-1, True) * y + x.sum(-2, True) | torch.linalg.vecdot(x, y, dim=d) | x.sum_to_size(x.shape[1:]) | torch.trapezoid(x, dim=d)
    """,
    "kink": """
        x.amax(d, b) | x.amin((d, e)) | x.max() | x - x.amax(d, True) | x.max(d, b)[0] | x.aminmax(dim=d)[0] | x.cummax(d)[0] | x.sort(dim=d, descending=b, stable=True)[0]
        x.detach().topk(k, d, b)[0] | x.detach().median(d)[0] | x.detach().kthvalue(k, d)[0] | x.norm(1, d) | torch.cdist(x, y, 1.0)
    """,
    "jump": """
        x.argmax(d, b) | x.argmin(d) | x.argmax() | x.min(d)[1] | x.argsort(dim=d, descending=b, stable=True) | x.cummin(d)[1] | x.any(d) | (x > -3).all(d, b) | x.count_nonzero(d)
        x.nansum(d) | torch.searchsorted(x.sort()[0].contiguous(), y.contiguous(), right=b) | torch.bucketize(x.contiguous(), torch.arange(-2, k)) | x.double().histc(4, -4, 4)
    """,
    "smooth": """
        x.softmax(d) | x.softmax(-1) | x.log_softmax(d) | x.logsumexp(d, b) | x.mean(d, b) | x.mean((d, e), True) + x | x.var(d, correction=0) | x.var(d, keepdim=b) | x.mean()
        (x.var(d, correction=0, keepdim=True) + 1).rsqrt() * (x - x.mean(d, True)) | x * (x.square().mean(-1, True) + 1).rsqrt() | (x * x + 1).norm(2, d) | x.logcumsumexp(d)
        F.normalize(x * x + 1, dim=d) | F.cosine_similarity(x * x + 1, y * y + 1, d) | (x.softmax(-1) * y).sum(-1, True) + x | (x + y).softmax(-1).log_softmax(-1)
        F.mse_loss(x, y) | F.smooth_l1_loss(x, y, reduction='none') | F.huber_loss(x, y) | F.binary_cross_entropy_with_logits(x, y.sigmoid()) | F.cross_entropy(x, y.softmax(1))
        F.cross_entropy(x, torch.arange(x.shape[0]) % x.shape[1], label_smoothing=0.1 * b, ignore_index=k) | F.kl_div(x, y.tanh(), reduction='sum', log_target=True)
    """,
}
_PRODUCTS = {
    "plain": """
        x @ y.mT | x.mT @ y | x @ x.mT | x @ z | x @ z.mT | x.mT @ z | x[..., ::2] @ y[..., ::2].mT | x @ y.select(-2, 0).unsqueeze(-1) | x @ z.flatten()[: x.shape[-1]]
        torch.einsum('...ij,...kj->...ki', x, y) | torch.einsum('bij,bik->jk', x, y) | torch.tensordot(x, y, ([d], [d])) | torch.baddbmm(x[..., :1], x, y.mT, beta=j, alpha=k)
        torch.addmm(x[:, :1], x, y.T, beta=j) | x.flatten().dot(y.flatten()) | torch.outer(x.flatten()[:9], z.flatten()[:20]) | torch.kron(x[..., :2], y[:1, ..., :2]) | F.linear(x, z)
    """,
}
_DATA_DEPENDENT = {  # Eager numbers the NaNs of `unique` in no fixed order.
    "jump": """
        x[y > 0] | x[x.flatten(1).sum(1) > 0] | x[:, y.transpose(0, 1).flatten(1).sum(1) > j] | x[..., y.flatten(0, -2).sum(0) > 0] | (x > j).nonzero() | x.masked_select(y < j)
        x.detach().unique() | x.detach().nan_to_num(9, 9, -9).unique(return_inverse=True)[1] | x.detach().unique_consecutive(return_counts=True)[1] | x.masked_scatter(y > 0, x * 2)
        x.repeat_interleave(J.new_ones(x.shape[d]).cumsum(0) % 3, d) | x[: (z > 2).sum().item()] | x.new_ones((x > 2).sum().item() % 5, k) | x * (z > 0).sum().clamp(max=3).item()
        x.flatten().nan_to_num(0, 0, 0).long().abs().clamp(max=40).bincount(minlength=k) | F.one_hot(x.nan_to_num(0, 0, 0).long() % 3, 3) | x.gather(d, y.nan_to_num(0, 0, 0).long() % x.shape[d])
    """,
}
_RARE = {  # Eager's gradient of `polar` holds only for a positive length, and `unique` has no order for NaNs.
    "plain": """
        torch.addbmm(x[0, :, :1], x, y.mT) | torch.addmv(x[:, 0], x, y[0], alpha=j) | torch.addr(x, y[:, 0], y[0]) | torch.block_diag(x, z) | torch.cross(x[..., :3], y[..., :3], -1)
        x.diag(j) | x.diagonal_scatter(y.diagonal(j, d, e), j, d, e) | torch.broadcast_tensors(x, z)[1] | x.take_along_dim(I, d) | x[..., :1].squeeze(-1) | x[..., :2].unbind(-1)[1]
        torch.linalg.multi_dot([x, y.T, x]) | torch.linalg.matrix_power(x.mT @ y, 2) | x[..., torch.tril_indices(x.shape[-1], 3)[0]] | x.put(J, y.flatten()[J], True) | torch.full_like(x, j)
        F.fold(F.unfold(x, 2, padding=1), x.shape[-2:], 2, padding=1) | F.embedding_bag((K % x.shape[0])[None], x, mode='sum') | torch.cartesian_prod(x.flatten()[:5], z.flatten()[:9])
    """,
    "kink": """
        x.index_reduce(d, J, y.index_select(d, J), 'amax') | F.max_unpool1d(*F.max_pool1d(x, 2, return_indices=True), 2) | F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)
        x.dist(y, 1) | torch.pdist(x, 1) | x.detach().nanmedian(d)[0] | x.detach().median() | x.detach().quantile(0.25, d, b) | x.detach().nanquantile(0.5, d, interpolation='lower')
    """,
    "jump": "x.sgn() | x.isposinf() | x.isneginf() | x.detach().nan_to_num(9, 9, -9).unique(dim=d) | (x > 0).nonzero_static(size=k) | (x > j).nonzero(as_tuple=True)[d] | x.detach().mode(d)[0] | x.copysign(y + 0.5)",
    "smooth": """
        F.hardsigmoid(x / 7) | F.hardswish(x / 7) | x.deg2rad() | x.logaddexp2(y) | (x.tanh() / 3 + 0.5).logit() | torch.special.entr(x * x + 1) | torch.special.xlog1py(x, y * y)
        (x + torch.arange(x.shape[-1]) * 0.3).std(-1, keepdim=b) | torch.var_mean(x, d, correction=0)[0] | x.detach().nanmean(d) | (x * x + 1).renorm(2, d, 5.0) | torch.linspace(0, 1, x.shape[-1]) * x.float()
        F.soft_margin_loss(x, y.detach().tanh()) | F.binary_cross_entropy(x.tanh() / 3 + 0.5, y.sigmoid()) | F.nll_loss(x, torch.arange(x.shape[0]) % x.shape[1], reduction='sum')
        x.scatter_reduce(d, I, y, 'mean', include_self=b) | torch.polar(x * x + 1, y).imag | torch.linalg.matrix_norm(x * x + 1) | F.interpolate(x, size=(2, 4), mode='bilinear', antialias=True)
        F.grid_sample(x, F.affine_grid(torch.eye(2, 3, dtype=x.dtype).expand(x.shape[0], 2, 3) * 1.25, (x.shape[0], 1, 3, 5), True), align_corners=b, padding_mode=('zeros', 'border', 'reflection')[k % 3])
    """,
}
_WRITES = {
    "write": """
        x.add_(k) | x.mul_(-1) | x.sub_(y.clone()) | x.copy_(y.flip(d)) | x.relu_() | x.clamp_(j, k) | x.zero_() | x[..., k % 2 :: 2] += 3 | x.transpose(d, e)[1:].mul_(2)
        x[:k] = j | x[:, -1] = y[:, 0] * 2 | x[..., 1:] = y[..., :-1].clone() | x[y > 0] = j | x.masked_fill_(y < 0, k) | x.index_fill_(d, J, j) | x.index_add_(d, J, y.index_select(d, J))
        x.scatter_add_(d, I, y.clone()) | x[K % x.shape[0]] = j | x.diagonal(0, d, e).fill_(k) | x.view(-1)[::3] = k | x.tril_(j) | torch.add(y * 2, 1, out=x) | x.select(d, j).neg_() | x[x > 1] *= 2
    """,
}
# Each keeps the shape and the dtype of a floating x, and so can be a branch.
BRANCHES = "x + y | x * 2 | x.flip(d) * 1 | x.cumsum(d) | x - x.sum(d, True) | x @ (x.mT @ y).clamp(-1, 1) | y.relu() | x + x[y > 0].sum() | torch.zeros_like(x)"
PREDICATES = "z.sum() > 0 | (x > 2).any() | z.flatten()[:1].sum() < 0 | x.shape[d] > k | (y > 0).sum().item() % 2 == 0"
_IMAGES = {
    "plain": """
        F.pixel_shuffle(x, 2) | F.pixel_unshuffle(x, 2) | F.channel_shuffle(x, 2) | F.unfold(x, 2, padding=1, stride=k) | x.movedim(1, -1) | x.flatten(2).mT | x.flatten(1) | x + y
        torch.cat([x, y], 1) | torch.cat([x, z], 1) | x[:, :k] | x.chunk(2, 1)[1] | x.sum(1, b) | x.flatten(2).sum(2) | x.sum(0) | x * x.sum(1, True) | F.interpolate(x, scale_factor=2.0)
    """,
    "kink": "x.relu() | (x + y).relu() | x.amax(1, b) | x.flatten(2).amax(2)",
    "smooth": "x.softmax(1) | x.mean(tuple(range(2, x.dim())), True).sigmoid() * x | F.silu(x) | F.local_response_norm(x, k)",
}
# M is the mask, and N the same with an axis for the features.
_MASKED = {
    "plain": """
        x * N | (x * N).sum(1) | x.masked_fill(N == 0, j) | torch.where(N != 0, x, y) | torch.where(N == 0, x, y) | x * (N == 0) | x + N | x[:, 0] | x[:, -1] | x[:, :k] | x[:, 1::2]
        x[torch.arange(x.shape[0]), (M != 0).sum(1) - 1] | x[torch.arange(x.shape[0]), k] | x * N.flip(1) | x * N.roll(1, 0) | x + (M != 0).cumsum(1)[..., None] | x[M != 0] | x + y | x * y
        x.transpose(0, 1) | x.flatten(0, 1) | x.transpose(0, 1).flatten(0, 1) | x.reshape(*M.shape, -1) | x.unflatten(-1, (2, -1)).transpose(1, 2) | torch.cat([x, y], -1) | x[..., :k]
        x.sum(-1, b) | x + x[:, :1] | x + (x * N).sum(1, True) | x + torch.arange(x.shape[1])[:, None] | x + torch.arange(x.shape[0])[:, None, None] | x[:, -k:] | x[:1] | x * N[:1] | x * N[:, :1]
    """,
    "kink": "x.relu() | x.masked_fill(N == 0, -99).amax(1)",
    "smooth": "(x * N).sum(1) / N.sum(1).clamp(min=1) | F.gelu(x) | x.softmax(-1) | x.masked_fill(N == 0, -1e9).softmax(1) * y",
}


def split(text):
    return [part.strip() for line in text.splitlines() for part in line.split("|") if part.strip()]


TABLES = {
    family: [(text, kind) for kind, texts in table.items() for text in split(texts)]
    for family, table in {
        "pointwise": _POINTWISE,
        "movement": _MOVEMENT,
        "reduction": _REDUCTIONS,
        "product": _PRODUCTS,
        "data": _DATA_DEPENDENT,
        "rare": _RARE,
        "write": _WRITES,
        "image": _IMAGES,
        "masked": _MASKED,
    }.items()
}
