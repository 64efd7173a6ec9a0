"""Ordinary layers and idioms at ordinary sizes, compiled against eager PyTorch.

    python benchmarks/layers.py [NAME ...]

Each is compiled at one batch size and timed at another. The last line gives the geometric mean and the worst speed-up.
"""

import math
import sys
import time
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import anyshape

r = torch.randn


def ids(top, *shape):
    return torch.randint(top, shape)


def message_passing(x, edges):
    source, target = edges.T
    return torch.zeros_like(x).index_add_(0, target, x[source])


def written_out_attention(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def box_overlaps(a, b):
    sides = (torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])).clamp(min=0)
    return sides[..., 0] * sides[..., 1]


def top_p(logits):
    ordered, order = logits.sort(-1, descending=True)
    is_tail = ordered.softmax(-1).cumsum(-1) > 0.9
    return logits.masked_fill(is_tail.scatter(1, order, is_tail), -1e9).amax(-1)


# A name gives the function, and its arguments for a batch size.
CASES = {
    "conv3x3": lambda: (nn.Conv2d(64, 64, 3, padding=1), lambda b: [r(b, 64, 56, 56)]),
    "conv1x1": lambda: (nn.Conv2d(256, 64, 1), lambda b: [r(b, 256, 56, 56)]),
    "conv_to_rgb": lambda: (nn.Conv2d(64, 3, 3, padding=1), lambda b: [r(b, 64, 128, 128)]),
    "depthwise7x7": lambda: (nn.Conv2d(96, 96, 7, padding=3, groups=96), lambda b: [r(b, 96, 56, 56)]),
    "narrow_groups": lambda: (nn.Conv2d(128, 128, 3, padding=1, groups=32), lambda b: [r(b, 128, 56, 56)]),
    "transposed_conv": lambda: (nn.ConvTranspose2d(128, 64, 4, 2, 1), lambda b: [r(b, 128, 32, 32)]),
    "conv3d": lambda: (nn.Conv3d(16, 32, 3, padding=1), lambda b: [r(b, 16, 24, 32, 32)]),
    "dilated_conv1d": lambda: (nn.Conv1d(64, 64, 7, dilation=3), lambda b: [r(b, 64, 4000)]),
    "blur": lambda: (nn.Conv2d(3, 3, 9, padding=4, groups=3), lambda b: [r(b, 3, 256, 256)]),
    "group_norm": lambda: (nn.Sequential(nn.GroupNorm(32, 128), nn.SiLU()), lambda b: [r(b, 128, 64, 64)]),
    "max_pool": lambda: (nn.MaxPool2d(3, 2, 1), lambda b: [r(b, 64, 112, 112)]),
    "adaptive_pool": lambda: (nn.AdaptiveAvgPool2d(7), lambda b: [r(b, 256, 30, 45)]),
    "bilinear_up": lambda: (nn.Upsample(scale_factor=2, mode="bilinear"), lambda b: [r(b, 64, 64, 64)]),
    "antialiased_down": lambda: (
        lambda x: F.interpolate(x, (224, 224), mode="bicubic", antialias=True),
        lambda b: [r(b, 3, 720, 960)],
    ),
    "grid_sample": lambda: (
        lambda x, g: F.grid_sample(x, g, align_corners=False),
        lambda b: [r(b, 32, 64, 64), r(b, 64, 64, 2) / 2],
    ),
    "pixel_shuffle": lambda: (nn.PixelShuffle(2), lambda b: [r(b, 64, 96, 96)]),
    "unfold": lambda: (nn.Unfold(3, padding=1), lambda b: [r(b, 32, 56, 56)]),
    "transpose": lambda: (lambda x: x.mT.contiguous(), lambda b: [r(b, 1024, 768)]),
    "lstm": lambda: (nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True), lambda b: [r(b, 100, 128)]),
    "gru": lambda: (nn.GRU(128, 256, batch_first=True), lambda b: [r(b, 100, 128)]),
    "attention_2048": lambda: (
        lambda *a: F.scaled_dot_product_attention(*a, is_causal=True),
        lambda b: [r(b, 4, 2048, 64) for _ in "qkv"],
    ),
    "written_out_attention": lambda: (written_out_attention, lambda b: [r(b, 8, 512, 64) for _ in "qkv"]),
    "grouped_decode": lambda: (
        lambda *a: F.scaled_dot_product_attention(*a, enable_gqa=True),
        lambda b: [r(b, 16, 1, 64), r(b, 2, 4000, 64), r(b, 2, 4000, 64)],
    ),
    "matmul_of_arguments": lambda: (torch.matmul, lambda b: [r(b * 256, 1024), r(1024, 1024)]),
    "small_matrices": lambda: (torch.matmul, lambda b: [r(b * 20000, 3, 3), r(b * 20000, 3, 3)]),
    "matrix_by_vector": lambda: (torch.matmul, lambda b: [r(b * 10000, 384), r(384)]),
    "nearest_neighbours": lambda: (
        lambda q, x: torch.cdist(q, x).topk(10, largest=False).values,
        lambda b: [r(b * 64, 128), r(10000, 128)],
    ),
    "top_k_of_vocabulary": lambda: (lambda x: x.topk(50).values, lambda b: [r(b, 150000)]),
    "top_p": lambda: (top_p, lambda b: [r(b, 50000)]),
    "sort": lambda: (lambda x: x.sort().values, lambda b: [r(b * 200000)]),
    "unique": lambda: (lambda x: x.unique(return_counts=True), lambda b: [ids(5000, b * 100000)]),
    "median": lambda: (lambda x: x.median(-1).values, lambda b: [r(b * 64, 2001)]),
    "cumsum": lambda: (lambda x: x.cumsum(1), lambda b: [r(b, 1024, 512)]),
    "boolean_mask": lambda: (lambda x: x[x > 0], lambda b: [r(b * 500000)]),
    "message_passing": lambda: (message_passing, lambda b: [r(b * 5000, 64), ids(b * 5000, b * 50000, 2)]),
    "embedding_bag": lambda: (nn.EmbeddingBag(100000, 64), lambda b: [ids(100000, b * 512, 40)]),
    "cross_entropy": lambda: (F.cross_entropy, lambda b: [r(b * 64, 30000), ids(30000, b * 64)]),
    "box_overlaps": lambda: (box_overlaps, lambda b: [r(b * 500, 4), r(1000, 4)]),
    "spectrogram": lambda: (
        lambda x: torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True).abs(),
        lambda b: [r(b, 160000)],
    ),
    "sines": lambda: (lambda x: torch.cat([x.sin(), x.cos()], -1), lambda b: [r(b * 4096, 64) * 20]),
    "power": lambda: (lambda x: x.abs() ** 2.2, lambda b: [r(b, 3, 512, 512)]),
    "integer_division": lambda: (
        lambda x, y: x // y + x % y,
        lambda b: [ids(10**6, b * 200000), ids(99, b * 200000) + 1],
    ),
}


def speed_up(build):
    function, arguments = build()
    function = function.eval() if isinstance(function, nn.Module) else function
    fast, args = anyshape.compile(function), arguments(1)
    fast(*args)
    args = arguments(2)
    expected = function(*args)
    # Two right results may round to neighbouring numbers, which in bfloat16 are further apart than the tolerance.
    spacing = torch.finfo(torch.bfloat16).eps if getattr(expected, "dtype", None) is torch.bfloat16 else 0
    torch.testing.assert_close(fast(*args), expected, rtol=max(2e-3, spacing), atol=2e-3)
    best = {}
    for _ in range(7):
        for contender in function, fast:
            time.sleep(0.02)  # The other's workers stop spinning.
            for _ in range(4):
                start = time.perf_counter()
                contender(*args)
                best[contender] = min(best.get(contender, math.inf), time.perf_counter() - start)
    return best[function] / best[fast], best[fast], fast.fallbacks


@torch.no_grad()
def main(cases):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    ratios = {}
    for name in sys.argv[1:] or cases:
        ratios[name], seconds, fallbacks = speed_up(cases[name])
        print(f"{name:24} {ratios[name]:6.2f}x  {seconds * 1e3:8.2f} ms  {' '.join(fallbacks)}", flush=True)
    mean, slow = math.prod(ratios.values()) ** (1 / len(ratios)), [n for n in ratios if ratios[n] < 0.9]
    print(f"{len(ratios)} cases: mean {mean:.2f}x eager, {len(slow)} under 0.9x, worst {min(ratios.values()):.2f}x")
    return bool(slow)


if __name__ == "__main__":
    sys.exit(main(CASES))
