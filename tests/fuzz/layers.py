"""The steps that have weights or many options. Each takes a `Draft`, and gives text as in `steps.py`, and its kind."""

import torch
from fuzz.oracle import Invalid
from fuzz.steps import BRANCHES, PREDICATES, split

WIDTHS = 1, 2, 3, 4, 5, 7, 8, 12, 15, 16, 17, 24, 32, 33, 48, 65, 70


def _spatial_rank(draft):
    if not 3 <= draft.rank <= 5:
        raise Invalid
    return draft.rank - 2


def _per_axis(draft, *options):
    if draft.chance(0.5):
        return (draft.pick(*options),) * _spatial_rank(draft)
    return tuple(draft.pick(*options) for _ in range(_spatial_rank(draft)))


def convolution(draft):
    rank, channels = _spatial_rank(draft), draft.fixed_size(1)
    groups = draft.pick(1, 1, draft.pick(*(n for n in range(1, channels + 1) if channels % n == 0)), channels)
    each = draft.pick(*(n for n in (*WIDTHS, channels // groups) if n * groups <= 70))
    each = draft.pick(1, 1, 2, each) if groups == channels > 1 else each
    kernel, stride, dilation = (
        _per_axis(draft, *options) for options in ((1, 2, 3, 3, 5 - rank), (1, 1, 2, 3), (1, 1, 1, 2))
    )
    padding = tuple(
        draft.pick(0, 1, size * gap // 2, size * gap // 2) for size, gap in zip(kernel, dilation, strict=True)
    )
    bias = draft.weight(each * groups) if draft.chance(0.6) else None
    if draft.chance(0.2):
        weight, extra = draft.weight(channels, each, *kernel), tuple(draft.pick(*range(step)) for step in stride)
        return (
            f"F.conv_transpose{rank}d(x, {weight}, {bias}, {stride}, {padding}, {extra}, {groups}, {dilation})",
            "plain",
        )
    if draft.chance(0.1):
        stride, padding = 1, "'same'"
    weight = draft.weight(each * groups, channels // groups, *kernel)
    weight += " * (z > 0).any()" * (draft.chance(0.05) and draft.is_exact)  # Then it cannot be packed ahead.
    return (
        f"F.conv{rank}d(x, {weight}, {bias}, {stride}, {padding}, {dilation}, {groups})",
        "jump" if "z" in weight else "plain",
    )


def pooling(draft):
    rank, kernel, stride = _spatial_rank(draft), _per_axis(draft, 1, 2, 3), _per_axis(draft, 1, 2, 2, 3)
    window = f"x, {kernel}, {stride}, {tuple(draft.pick(0, size // 2) for size in kernel)}"
    return draft.pick(
        (f"F.max_pool{rank}d({window}, {draft.pick(1, 1, 2)}, b)", "kink"),
        (f"F.max_pool{rank}d({window}, ceil_mode=b)", "kink"),
        (f"F.max_pool{rank}d({window}, return_indices=True)[1]", "jump"),
        (f"F.avg_pool{rank}d({window}, b, {draft.chance(0.5)})", "smooth"),
        (f"F.adaptive_avg_pool{rank}d(x, {_per_axis(draft, 1, 1, 2, 5)})", "smooth"),
        (f"F.adaptive_max_pool{rank}d(x, {kernel})", "kink"),
    )


def resizing(draft):
    rank = _spatial_rank(draft)
    size = draft.pick(f"scale_factor={draft.pick(2.0, 0.5, 1.5)}", f"size={_per_axis(draft, 1, 4, 7)}")
    mode = draft.pick(("linear", "bilinear", "trilinear")[rank - 1], "bicubic", "nearest", "nearest-exact")
    if mode.startswith("nearest"):
        return f"F.interpolate(x, {size}, mode='{mode}')", "plain"
    # These put each sample at a position that needs no rounding.
    aligned = f"size={_per_axis(draft, 1, 3, 9)}, align_corners=True"
    size = draft.pick(f"scale_factor={draft.pick(2.0, 0.5)}", f"size={_per_axis(draft, 1, 4, 8)}", aligned)
    return f"F.interpolate(x, {size}, mode='{mode}')", "smooth"


def channel_norm(draft):
    _spatial_rank(draft)
    channels = draft.fixed_size(1)
    affine = f"{draft.weight(channels, fill='small')}, {draft.weight(channels)}"
    statistics = f"{draft.weight(channels)}.detach(), {draft.weight(channels, fill='positive')}.detach()"
    groups = draft.pick(*(n for n in range(1, channels + 1) if channels % n == 0))
    return draft.pick(
        f"F.batch_norm(x, {statistics}, {affine})",
        f"F.batch_norm(x, {statistics}, {affine})",
        f"F.batch_norm(x, None, None, {affine}, True, eps=0.5)",
        f"F.group_norm(x, {groups}, {affine}, 0.5)",
        f"F.instance_norm(x, None, None, {affine}, eps=0.5)",
    ), "smooth"


def row_norm(draft):
    width = draft.fixed_size(-1)
    gain, bias = draft.weight(width, fill="small"), draft.weight(width)
    return draft.pick(
        f"F.layer_norm(x, ({width},), {gain}, {bias}, 0.5)",
        f"F.layer_norm(x + y, ({width},), eps=0.5)",
        f"F.rms_norm(x, ({width},), {gain}, 0.5)",
    ), "smooth"


def linear(draft):
    depth = draft.fixed_size(-1)
    width = draft.pick(depth, draft.pick(*WIDTHS))
    half = draft.pick(torch.float16, torch.bfloat16)
    return draft.pick(
        lambda: f"F.linear(x, {draft.weight(width, depth)}, {draft.weight(width)})",
        lambda: f"F.linear(x, {draft.weight(width, depth)})",
        lambda: f"x @ {draft.weight(depth, width)} + {draft.weight(width)}",
        lambda: f"x @ {draft.weight(depth, 2 * width + 1)}[:, 1::2]",
        lambda: f"x @ {draft.weight(depth, width, dtype=half)}.to(x.dtype)",
        lambda: f"x @ {draft.weight(depth)}",
        lambda: f"{draft.weight(width, depth)} @ x.mT",
        lambda: f"x @ {draft.weight(draft.fixed_size(-3), depth, width)}",
        lambda: f"F.linear(x, {draft.weight(width, depth)}) * F.linear(x, {draft.weight(width, depth)})",
        lambda: f"torch.cat([x @ {draft.weight(depth, width)}, x @ {draft.weight(depth, draft.pick(*WIDTHS))}], -1)",
    )(), "plain"


def embedding(draft):
    table = draft.weight(5, draft.pick(*WIDTHS), dtype=draft.float_dtype)
    return f"F.embedding(x.nan_to_num(0, 0, 0).long() % 5, {table})", "jump"


def attention(draft):
    """Over x's last two axes, or over heads that are cut from its last."""
    if draft.rank < 2 or draft.has_specials:  # Eager's own kernels differ on a NaN that is masked.
        raise Invalid
    keys = "y" if draft.case.padding else draft.pick("y", "y", "z.expand(*x.shape[:-2], -1, x.shape[-1])")
    query, key, value, join = "x", keys, draft.pick(keys, f"{keys}[..., 1:]", f"{keys}.flip(-1)"), ""
    options = [f"scale={draft.pick(None, None, 0.25)}"]
    if has_heads := draft.rank == 3 and draft.chance(0.6):
        width = draft.fixed_size(-1)
        heads = draft.pick(*(n for n in (1, 2, 3, 4) if width % n == 0))
        cut = f".unflatten(-1, ({heads}, {width // heads})).transpose(1, 2)"
        query, key, join = "x" + cut, keys + cut, ".transpose(1, 2).flatten(2)"
        value = draft.pick(key, f"F.linear({keys}, {draft.weight(width, width)}){cut}")
        if heads % 2 == 0 and draft.chance(0.3):
            key, value, options = f"{key}[:, ::2]", f"{value}[:, ::2]", [*options, "enable_gqa=True"]
    queries, positions = "torch.arange(x.shape[-2])[:, None]", f"torch.arange({keys}.shape[-2])"
    allowed = draft.pick(
        f"({queries} >= {positions})", f"({queries} + j >= {positions})", f"(({queries} + {positions}) % 3 > 0)"
    )
    if draft.case.padding:  # To attend to something with no real token at all would look like an inverted mask.
        real = f"(M != 0)[:, None{', None' * has_heads}]"
        allowed = draft.pick(
            real,
            real,
            real,
            f"({real} & {allowed})",
            f"({real} | {allowed} & M.any())",
            f"({real} & {real}.mT)",
            allowed,
        )
    low = draft.pick("-math.inf", "-1e9", "torch.finfo(x.dtype).min", "-30.0", "-2.0")
    bias = f"torch.where({allowed}, x.new_zeros(()), {low})"
    if draft.chance(0.25):
        scores = f"{query} @ {key}.mT / 4"
        masked = draft.pick(f"({scores} + {bias})", f"({scores}).masked_fill(~{allowed}, {low})")
        return f"({masked}.softmax(-1) @ {value}){join}", "smooth"
    masks = [f"attn_mask={allowed}", f"attn_mask={bias}"]
    options.append(draft.pick(*masks, *(masks * 2 if draft.case.padding else []), "is_causal=True", "is_causal=False"))
    return f"F.scaled_dot_product_attention({query}, {key}, {value}, {', '.join(options)}){join}", "smooth"


def recurrence(draft):
    if draft.rank != 3:
        raise Invalid
    name, gates = draft.pick(("lstm", 4), ("gru", 3), ("rnn_tanh", 1))
    inputs, hidden, ways = draft.fixed_size(-1), draft.pick(1, 3, 17), draft.pick(1, 2)
    shapes = (gates * hidden, inputs), (gates * hidden, hidden), (gates * hidden,), (gates * hidden,)
    weights = ", ".join(f"{draft.weight(*shape)} / 4" for shape in shapes * ways)
    state = f"x.new_zeros({ways}, x.shape[0], {hidden})"
    state = f"({state}, {state})" if name == "lstm" else state
    return f"torch.{name}(x, {state}, [{weights}], True, 1, 0.0, False, {ways == 2}, True)[b]", "smooth"


def cond(draft):
    if draft.case.has_gradients:
        raise Invalid
    first, second = (draft.pick(*split(BRANCHES)) for _ in range(2))
    if draft.chance(0.3):
        first = f"x @ {draft.weight(draft.fixed_size(-1), draft.fixed_size(-1))}"
    return f"torch.cond({draft.pick(*split(PREDICATES))}, lambda: {first}, lambda: {second})", "jump"


_ALL = convolution, pooling, resizing, channel_norm, row_norm, linear, embedding, attention, recurrence, cond
LAYERS = {layer.__name__: layer for layer in _ALL}
