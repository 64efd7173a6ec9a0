"""What the generated tests cannot learn from an operator's schema. Most operators need no line here.

Every operator of the `anyshape` namespace is compared with its namesake in PyTorch, on arguments drawn by their names
and types (`RECIPES` in drawing.py). If a test says that this is not enough, add one line:

    "topk": entry(k=lambda d: d.pick(0, 1, 3), ranks=[1, 2]),

- `argument=lambda d: ...` draws that argument. `d` is a `Draw`: it has `shape`, `rank`, the earlier arguments by name,
  `pick(*choices)`, `tensor(*shape)`, `indices(size, *shape)` and more. `OMIT` leaves the default.
  A draw need not be valid: where PyTorch raises, so must we.
- `oracle` is PyTorch's function, if the namesake takes other arguments. It gets the required ones by position.
- `ranks` keeps only some ranks of the first tensor, and `shapes` replaces its shapes.
- `keep=lambda **arguments: ...` drops the samples for which it is false. Say why beside it.
- `wider` lists the dtypes that we answer for even if PyTorch has no kernel for them.
- `slow_to_compile=True` compiles one sample, and leaves the rest to the slow tests.
- `needs_data=True`: the result's size depends on values, so Meta tensors may refuse.
- `arbitrary=True`: only the shape and the dtype are promised, and compiled code may refuse.
- `differentiable=False`: the gradient is not the slope of the result.
- `orders_ties=False`: PyTorch sorts unstably, so it does not define which of several equal elements gets a gradient.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from ops.drawing import DTYPES, FLOATS, OMIT, SHAPES

INTEGERS = [dtype for dtype in DTYPES if dtype not in (*FLOATS, torch.bool)]


@dataclass(frozen=True)
class Entry:
    recipes: dict
    shapes: list
    oracle: Callable | None = None
    keep: Callable = lambda **arguments: True
    wider: Collection = ()
    slow_to_compile: bool = False
    needs_data: bool = False
    arbitrary: bool = False
    differentiable: bool = True
    orders_ties: bool = True


def entry(shapes=SHAPES, ranks=range(9), **given):
    fields = {name: given.pop(name) for name in Entry.__dataclass_fields__ if name in given}
    return Entry(given, [shape for shape in shapes if len(shape) in ranks], **fields)


def same(d):
    return d.tensor(*d.shape)


def tensor_only(d):
    return d.tensor(*d.partner_shape())


def new_shape(d):
    count = math.prod(d.shape)
    return d.pick([-1], [count], [1, *d.shape], [*d.shape[:1], -1], list(d.shape[::-1]), [2, -1])


def larger_shape(d):
    return d.pick([2, *d.shape], [3 if size == 1 else size for size in d.shape], [-1] * d.rank, [0, *d.shape], [4])


def right_matrix(d):
    return d.tensor(*d.shape[:-2], d.size(-1) + d.rarely(1, 0), d.pick(0, 1, 3, 19))


def vector(d):
    return d.tensor(d.size(-1) + d.rarely(1, 0))


def distinct_index(d):
    """Of several writes to one place, PyTorch does not say which stays."""
    return d.indices(d.size(d.dim), *d.shape, distinct_along=d.dim % max(d.rank, 1))


def subscripts(d):
    first, last = d.indices(d.size(0), d.pick(0, 1, 3)), d.indices(d.size(-1), 1) - d.size(-1)
    return d.pick([first], [first], [None, last], [first, *[None] * (d.rank - 2), last], [first[:, None], last])


def rows(d):
    return [d.pick(d.indices(d.size(0), d.size(0), distinct_along=0), d.mask(d.size(0)))]


def classes(d):
    return d.indices(d.size(min(d.rank - 1, 1)), *(d.shape[:1] + d.shape[2:] if d.rank > 1 else ())).long()


def per_channel(d):
    return d.tensor(d.size(1), values="unit")


def key_or_value(d):
    heads = [1] * len(d.shape[-3:-2]) if d.shares_heads else d.shape[-3:-2]
    return d.tensor(*d.shape[:-3], *heads, d.length, d.size(-1))


def keys(d):
    d.length, d.shares_heads = d.pick(1, 3, 19), d.pick(False, False, True)
    return key_or_value(d)


def equation(d):
    d.equation = d.pick("ij,jk->ik", "ij,jk", "ij,ij->i", "ij->ji", "...j,jk->...k", "ii->i", "ij,jk,kl->il", "ij->k")
    return d.equation


def einsum_operands(d):
    sizes = {"i": d.shape[0], ".": d.shape[0], "j": d.shape[1], "k": 3, "l": 1}
    return [d.tensor(*map(sizes.get, term)) for term in d.equation.replace("...", ".").split("->")[0].split(",")]


def converts(source, target):
    """NaN and infinity are no particular integer."""
    return target.is_floating_point() or source.isfinite().all()


def attention_is_defined(query, key, value, attn_mask=None, is_causal=False, **_):
    """PyTorch's kernels disagree on a mask with is_causal, and on how far a NaN spreads."""
    given = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    return not (is_causal and attn_mask is not None) and all(x.isfinite().all() for x in given)


def images(rank):
    """Returns shapes with so many axes after the channels: batched, not batched, and empty."""
    spaces = [(3, 5, 4), (5, 3, 3), (3, 1, 5), (7, 4, 3)]
    return [(*lead, *space[:rank]) for lead, space in zip([(2, 4), (1, 2), (1, 1), (2,)], spaces, strict=True)] + [
        (0, 2, 3, 3, 3)[: rank + 2]
    ]


def on_images(rank, **given):
    return entry(shapes=images(rank), slow_to_compile=True, **given)


def convolution(rank, is_transposed=False):
    def weight(d):
        channels = d.size(-rank - 1)
        d.groups = d.pick(1, 1, channels, d.rarely(3, 1))
        d.outputs = d.groups * d.pick(1, 3)
        own = (channels, d.outputs // d.groups) if is_transposed else (d.outputs, channels // d.groups)
        return d.tensor(*own, *(d.pick(1, 2, 3) for _ in range(rank)))

    def padding(d):
        """Whether an axis may be cropped to nothing depends on the rank in PyTorch. We always refuse."""
        return [d.pick(0, 1) * (size > 2) for size in d.shape[-rank:]]

    def is_defined(x, weight, **_):
        if is_transposed and x.is_floating_point() and x.element_size() == 2:
            # These kernels round each partial sum, and put NaN in other places than PyTorch's float64 kernel does.
            return x.isfinite().all() and (weight * 2 % 1 == 0).all()
        return weight.isfinite().all()  # Only some of PyTorch's kernels multiply the padding by the weight.

    def plainly(*args, **kwargs):
        """With AMX, oneDNN gives some strided bfloat16 convolutions other results than PyTorch's own kernel does."""
        with torch.backends.mkldnn.flags(enabled=args[0].dtype is not torch.bfloat16):
            return getattr(torch, f"conv{rank}d")(*args, **kwargs)

    return on_images(
        rank,
        **{"padding": padding} if is_transposed else {"oracle": plainly},
        weight=weight,
        bias=lambda d: d.pick(OMIT, d.tensor(d.outputs)),
        groups=lambda d: d.groups,
        wider=INTEGERS,
        keep=is_defined,
    )


def edge_padding(mode):
    def amounts(d):
        return [d.pick(0, 1, 1, 2) for _ in range(2 * max(d.rank - d.pick(1, 2), 1))]

    return entry(
        oracle=lambda x, pad: F.pad(x, pad, mode), pad=amounts, wider=[torch.bool], shapes=images(1) + images(2)
    )


def windows_along(rank):
    return {
        f"max_pool{rank}d": on_images(rank, wider=INTEGERS),
        f"max_pool{rank}d_with_indices": on_images(rank),
        f"avg_pool{rank}d": on_images(rank, wider=[torch.float16, torch.bfloat16]),
        f"adaptive_avg_pool{rank}d": on_images(rank),
        f"adaptive_max_pool{rank}d": on_images(rank, oracle=getattr(torch.ops.aten, f"adaptive_max_pool{rank}d")),
        f"conv{rank}d.amounts": convolution(rank),
        f"conv{rank}d.padding": convolution(rank),
        f"conv_transpose{rank}d": convolution(rank, is_transposed=True),
    }


def interpolation_mode(d):
    filters = {3: ["linear"], 4: ["bilinear", "bicubic"], 5: ["trilinear"]}.get(d.rank, [])
    return d.pick(OMIT, "nearest-exact", "area", *filters, *filters)


def size_or_factor(d):
    d.has_size = d.pick(True, False)
    return [d.pick(1, 2, 7) for _ in d.shape[2:]] if d.has_size else OMIT


def without_ties(d):
    count = math.prod(d.shape)
    x = torch.randperm(count, generator=torch.Generator().manual_seed(count)).to(d.dtype).view(d.shape)
    return x if d.layout == "expanded" else d.laid_out(x)


def on_contiguous(function):
    """PyTorch's medians read the wrong memory along an expanded axis."""
    return lambda x, *args, **kwargs: function(x.contiguous(), *args, **kwargs)


def slices_compare(x, dim=None, return_inverse=False, **_):
    """PyTorch's order of NaNs, and of slices that hold one, is arbitrary."""
    return x.isnan().sum() <= (0 if dim is not None else 1 if return_inverse else math.inf)


def wraps_what_is_left(x, pad, mode=None, **_):
    """Asked to wrap more than a crop has left, PyTorch copies memory that it has not written."""
    axes = zip(x.shape[::-1], pad[::2], pad[1::2], strict=False)
    return mode != "circular" or not any(min(ends) < 0 and size + min(ends) < max(ends) for size, *ends in axes)


def uses_all_of_source(x, index, src, **rest):
    """PyTorch has this gradient only where the index has the source's shape, and does not always say so."""
    return (x.dtype is not torch.float64 or index.shape == src.shape) and shares_evenly(x, src, **rest)


def reduction(d):
    return d.pick("sum", "prod", "mean", "amax", "amin", d.rarely("median", "prod"))


def shares_evenly(x, src, reduce, include_self=True, **_):
    """PyTorch gives a share of the gradient to an element that it left out, if that ties with the result."""
    return (
        include_self or reduce not in ("amax", "amin") or x.dtype is not torch.float64 or not torch.isin(x, src).any()
    )


QUANTILE = entry(
    q=lambda d: d.pick(0.5, 0.3, 0, 1, d.rarely(1.5, 0.75), d.tensor(3, values="unit")),
    interpolation=lambda d: d.pick(OMIT, "lower", "higher", "midpoint", d.rarely("cubic", "nearest")),
    keep=lambda x, **_: x.dtype in FLOATS,
    orders_ties=False,
)
TRIANGLE = entry(
    row=lambda d: d.pick(0, 1, 3, 4, d.rarely(-1, 6)),
    col=lambda d: d.pick(0, 1, 3, 4, 7),
    offset=lambda d: d.pick(OMIT, 1, -1, 5, -5, 2),
    dtype=lambda d: d.pick(OMIT, torch.int32),
)
ROW_VALUES = {"indices": rows, "values": lambda d: d.pick(d.tensor(), d.tensor(*d.shape[1:]))}
LOSS = {"target": classes, "ignore_index": lambda d: d.pick(OMIT, 1), "ranks": [1, 2, 3]}
# With an alpha of zero, only some of PyTorch's kernels pass on a NaN in the product.
ADDED_PRODUCT = {"x": lambda d: d.tensor(*d.pick((), (1,), (3,))), "alpha": lambda d: d.pick(OMIT, 2, 0.5, -1)}
# We answer for bool too, as NumPy does.
NOT_BOOL = entry(keep=lambda x, **_: x.dtype is not torch.bool)

ENTRIES = {
    # Order. Unless a sort is stable, PyTorch may put equal elements in any order.
    "argsort": entry(stable=lambda d: True),
    "sort": entry(stable=lambda d: True),
    "msort": entry(orders_ties=False),
    "topk": entry(x=without_ties, k=lambda d: d.pick(0, 1, 1, 2, 3, -1), sorted=lambda d: True),
    "kthvalue": entry(x=without_ties),
    "median.dim": entry(oracle=on_contiguous(torch.median)),
    "nanmedian.dim": entry(oracle=on_contiguous(torch.nanmedian)),
    "quantile": QUANTILE,
    "nanquantile": QUANTILE,
    "cumprod": entry(keep=lambda x, dtype=None, **_: (dtype or x.dtype) not in FLOATS[2:] or x.numel() < 16),
    "searchsorted": entry(
        sorted_sequence=lambda d: same(d).sort().values,
        x=lambda d: d.pick(d.tensor(*d.shape[:-1], 4), d.tensor(*d.shape[:-1], 1, dtype=torch.float32), d.number()),
        side=lambda d: d.pick(OMIT, "right", d.rarely("middle", "left")),
        sorter=lambda d: d.pick(OMIT, OMIT, d.sorted_sequence.argsort(stable=True)),
    ),
    "bucketize": entry(boundaries=lambda d: d.tensor(d.pick(0, 1, 4, 9)).sort().values),
    "isin": entry(
        test_elements=lambda d: d.pick(d.tensor(3), d.tensor(5, 8), d.tensor(0), d.number()),
        assume_unique=lambda d: False,
    ),
    # Counts and masks.
    "unique": entry(needs_data=True, differentiable=False, keep=slices_compare),
    "unique_consecutive": entry(needs_data=True, differentiable=False, keep=slices_compare),
    "repeat_interleave": entry(
        repeats=lambda d: d.pick(2, 0, d.indices(3), d.indices(3, 1), d.indices(3, d.size(0)) - d.rarely(1, 0)),
        dim=lambda d: d.pick(OMIT, 0, 0, d.axis()),
        output_size=lambda d: d.pick(OMIT, OMIT, 2 * d.size(0)),
        needs_data=True,
    ),
    "bincount": entry(
        x=lambda d: d.indices(5, *d.shape) - d.rarely(1, 0),
        weights=lambda d: d.pick(OMIT, same(d)),
        minlength=lambda d: d.pick(OMIT, 2, 9, d.rarely(-1, 0)),
        ranks=[0, 1],
        needs_data=True,
        differentiable=False,
    ),
    "histc": entry(bins=lambda d: d.pick(OMIT, 1, 4, 7, d.rarely(0, 2)), differentiable=False),
    "masked_select": entry(needs_data=True),
    "masked_scatter": entry(source=lambda d: d.tensor(d.rarely(1, 2), *d.shape)),
    "nonzero_static": entry(size=lambda d: d.pick(0, 1, 4, 40, -1)),
    "tril_indices": TRIANGLE,
    "triu_indices": TRIANGLE,
    # Pointwise.
    "div": entry(rounding_mode=lambda d: d.pick(OMIT, "floor", "trunc", d.rarely("up", None))),
    "gelu": entry(
        approximate=lambda d: d.pick(OMIT, "tanh", d.rarely("fast", "none")),
        keep=lambda x, **_: not x.isposinf().any(),  # PyTorch gives infinity or NaN, by the dtype and the strides.
    ),
    # PyTorch's own gradient is a sixth rounded to float32, even in float64.
    "hardsigmoid": entry(oracle=lambda x: F.relu6(x + 3) / 6 if x.requires_grad else F.hardsigmoid(x)),
    "atan2": entry(other=tensor_only),
    "elu": entry(oracle=torch.ops.aten.elu),
    "lerp": entry(end=tensor_only, weight=lambda d: d.pick(tensor_only(d), d.number())),
    # PyTorch 2.11 cannot broadcast `x` when NaNs count as equal.
    "isclose": entry(
        other=tensor_only,
        oracle=lambda x, other, **options: torch.isclose(*torch.broadcast_tensors(x, other), **options),
    ),
    "trace": entry(wider=[torch.float16, torch.bfloat16]),
    # Ours keep the slope at a bound that PyTorch had before 2.14.
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max"], entry(orders_ties=torch.__version__ < "2.14")),
    "detach": entry(differentiable=False),
    # Shapes.
    "reshape": entry(shape=new_shape),
    "view": entry(size=new_shape),
    "view_as": entry(other=lambda d: d.tensor(*d.pick(d.shape[::-1], (math.prod(d.shape),), (2,)))),
    "reshape_as": entry(other=lambda d: d.tensor(*d.pick(d.shape[::-1], (math.prod(d.shape),), (2,)))),
    "unflatten": entry(sizes=lambda d: d.pick([1, -1], [d.size(d.dim), 1], [-1, 3], [-1, -1], [])),
    "permute": entry(dims=lambda d: d.pick([*range(d.rank)][::-1], [*range(-1, d.rank - 1)], [0] * d.rank)),
    "expand": entry(size=larger_shape),
    "broadcast_to": entry(size=larger_shape),
    "repeat": entry(repeats=lambda d: [d.rarely(-1, d.pick(1, 1, 2, 3, 0)) for _ in range(d.rank + d.pick(0, 1, -1))]),
    "tile": entry(dims=lambda d: [d.pick(1, 2, 3, 0) for _ in range(d.pick(1, 2, 3))]),
    "split.size": entry(split_size=lambda d: d.pick(1, 2, 7, 0)),
    "split.sizes": entry(split_size=lambda d: d.pick([1, 2], [0, 3], [3], [1], [d.size(0)])),
    "tensor_split.indices": entry(indices=lambda d: d.pick([], [1], [1, 3], [4, -1, 9])),
    "tensor_split.tensor": entry(indices=lambda d: d.indices(6, d.pick(0, 1, 3)) - 1, needs_data=True),
    "split_with_sizes": entry(split_sizes=lambda d: d.pick([1, 2], [0, 2, 3], [1, 0], [d.size(0)], [4, -1])),
    "pad": entry(
        pad=lambda d: [d.pick(0, 1, 2, -1) for _ in range(d.pick(2, 2, 4, d.rarely(1, 2)))],
        mode=lambda d: d.pick(OMIT, OMIT, "constant", "reflect", "replicate", d.rarely("edge", "circular")),
        value=lambda d: d.pick(OMIT, 3, 0.5) if d.mode == "constant" else d.rarely(3, OMIT),
        wider=[torch.bool],
        keep=wraps_what_is_left,
    ),
    "roll": entry(shifts=lambda d: d.pick([1], [-7], [0], [2, -1])),
    # Reductions.
    "prod": entry(
        dim=lambda d: d.pick(OMIT, d.axis()),
        keep=lambda x, dtype=None, **_: dtype is not torch.float16 or x.numel() < 6,  # PyTorch overflows on the way.
    ),
    "argmax": NOT_BOOL,
    "argmin": NOT_BOOL,
    "norm": entry(p=lambda d: d.pick(OMIT, 0.0, 1.0, 3.0, 0.5, -1.0, math.inf, -math.inf)),
    # Products.
    "matmul": entry(other=lambda d: d.pick(right_matrix(d), vector(d), d.tensor(2, 1, d.size(-1), 3))),
    "dot": entry(tensor=vector, ranks=[0, 1]),
    "mv": entry(vec=vector, ranks=[1, 2]),
    "mm": entry(mat2=right_matrix, ranks=[2, 3]),
    "bmm": entry(mat2=right_matrix, ranks=[2, 3]),
    "addmm": entry(**ADDED_PRODUCT, mat1=same, mat2=right_matrix, ranks=[2]),
    "baddbmm": entry(**ADDED_PRODUCT, batch1=same, batch2=right_matrix, ranks=[3]),
    "outer": entry(vec2=lambda d: d.tensor(d.pick(0, 1, 3)), ranks=[0, 1]),
    "linear": entry(weight=lambda d: d.tensor(7, d.size(-1)), bias=lambda d: d.pick(OMIT, d.tensor(7))),
    "einsum": entry(equation=equation, tensors=einsum_operands, ranks=[2]),
    # Indexing.
    "embedding": entry(weight=same, indices=lambda d: d.indices(d.size(0), *d.pick((), (0,), (2, 3))), ranks=[2, 3]),
    "index_select": entry(index=lambda d: d.indices(d.size(d.dim), *d.pick((), (0,), (1,), (7,)))),
    "index": entry(oracle=torch.ops.aten.index, indices=subscripts),
    "take_along_dim": entry(
        indices=lambda d: d.indices(min(d.shape, default=1), *d.shape).long(),
        # PyTorch wraps an index that is too large, and with no dim it refuses what it cannot view as a vector.
        keep=lambda x, indices, dim=None: (
            (indices < min(x.shape, default=1)).all() and (dim is not None or x.is_contiguous())
        ),
    ),
    "nonzero": entry(needs_data=True),
    "one_hot": entry(x=lambda d: d.indices(3, *d.shape), num_classes=lambda d: d.pick(OMIT, 3, 7), needs_data=True),
    "scatter": entry(index=distinct_index, src=lambda d: d.pick(same(d), d.number())),
    "scatter_add": entry(src=lambda d: d.tensor(*d.resized(d.dim, 4))),
    "index_add": entry(
        index=lambda d: d.indices(d.size(d.dim), 4),
        source=lambda d: d.tensor(*d.resized(d.dim, 4)),
        keep=lambda x, dim, source, **_: x.numel() or not source.numel(),  # PyTorch checks no index of an empty tensor.
    ),
    "scatter_reduce": entry(src=lambda d: d.tensor(*d.resized(d.dim, 4)), reduce=reduction, keep=uses_all_of_source),
    "index_reduce": entry(
        index=lambda d: d.indices(d.size(d.dim), 4),
        source=lambda d: d.tensor(*d.resized(d.dim, 4)),
        reduce=reduction,
        keep=lambda x, source, **rest: (x.numel() or not source.numel()) and shares_evenly(x, source, **rest),
        wider=[torch.bool],
    ),
    "index_copy": entry(index=lambda d: d.indices(d.size(d.dim), d.size(d.dim), distinct_along=0), source=same),
    "index_fill": entry(index=lambda d: d.indices(d.size(d.dim), *d.pick((), (0,), (2,))) - d.pick(0, 1)),
    "take": entry(index=lambda d: d.indices(math.prod(d.shape), *d.pick((), (0,), (2, 3))) - d.pick(0, 1)),
    "index_put": entry(**ROW_VALUES, needs_data=True),
    "index_put_": entry(**ROW_VALUES, needs_data=True),
    # We drop leading axes of size one from the source, as an assignment does.
    "copy_": entry(keep=lambda x, src: converts(src, x) and (src.ndim <= x.ndim or len(src) != 1)),
    # Layers.
    "mse_loss": entry(target=same),
    "nll_loss": entry(**LOSS),
    "cross_entropy": entry(**LOSS),
    "batch_norm": entry(
        oracle=F.batch_norm,
        **dict.fromkeys(["running_mean", "running_var", "weight", "bias"], per_channel),
        shapes=[(3, 5), (2, 3, 5), (0, 3), (3, 1, 2), (2, 3, 0), (2, 3, 1, 5), (3,)],
    ),
    "scaled_dot_product_attention": entry(
        key=keys,
        value=key_or_value,
        attn_mask=lambda d: d.pick(OMIT, OMIT, OMIT, d.mask(d.size(-2), d.length), d.tensor(1, d.length)),
        ranks=[2, 3, 4],
        keep=attention_is_defined,
    ),
    # Windows.
    **windows_along(1),
    **windows_along(2),
    **windows_along(3),
    "reflection_pad": edge_padding("reflect"),
    "replication_pad": edge_padding("replicate"),
    "circular_pad": edge_padding("circular"),
    "im2col": on_images(2, oracle=F.unfold),
    "col2im": entry(
        oracle=F.fold,
        output_size=lambda d: [3, 4],
        kernel_size=lambda d: [2, 2],
        dilation=lambda d: d.pick(OMIT, [1, 1], d.rarely([2, 1], OMIT)),
        padding=lambda d: [1, 1] if d.size(-1) == 20 else OMIT,
        stride=lambda d: [2, 2] if d.size(-1) == 2 else OMIT,
        shapes=[(2, 8, 6), (4, 6), (1, 4, 2), (0, 4, 6), (1, 4, 20), (1, 3, 6)],
    ),
    "interpolate": entry(
        size=size_or_factor,
        scale_factor=lambda d: OMIT if d.has_size else [d.pick(2.0, 1.5, 0.7) for _ in d.shape[2:]],
        mode=interpolation_mode,
        align_corners=lambda d: d.pick(OMIT, True, False) if d.mode.endswith(("linear", "cubic")) else OMIT,
        recompute_scale_factor=lambda d: OMIT if d.has_size else d.pick(OMIT, True),
        shapes=images(1) + images(2) + images(3)[:2],
        slow_to_compile=True,
    ),
    "pixel_shuffle": entry(shapes=[(2, 4, 3, 5), (9, 1, 3), (0, 4, 1, 1), (3, 5)]),
    "pixel_unshuffle": entry(shapes=[(2, 3, 4, 6), (1, 3, 9), (3, 5)]),
    # Factories.
    "type_as": entry(keep=lambda x, other: converts(x, other)),
    "to": entry(oracle=lambda x, copy=False, **options: torch.ops.aten.to.dtype_layout(x, **options, copy=copy)),
    # The steps are exact: otherwise PyTorch's integers depend on whether its compiler fused a multiplication.
    "linspace": entry(
        end=lambda d: d.pick(0, 3, 0.5, 7),
        steps=lambda d: d.pick(0, 1, 2, 9, -1),
        dtype=lambda d: d.pick(OMIT, *DTYPES[:-1]),
    ),
    "arange": entry(
        keep=lambda end=None, step=None, **_: step is None or end is not None,  # PyTorch has no such overload.
        start=lambda d: d.pick(0, 1, 5, 0.5),
        end=lambda d: d.pick(OMIT, 5, 7, 2.5, 0),
    ),
    **dict.fromkeys(["empty", "empty_like", "new_empty"], entry(arbitrary=True)),
    **dict.fromkeys(["rand", "randn", "rand_like", "randn_like", "randint.low", "randint.high"], entry(arbitrary=True)),
}
