"""Layers and idioms that do little arithmetic for each element, compiled against eager PyTorch.

    python benchmarks/memory_bound.py [NAME ...]

They are measured as those of `layers.py` are. Some fit in the cache, and some do not.
"""

import sys

import torch
import torch.nn.functional as F
from layers import ids, main, r
from torch import nn


def on(function, *shape, dtype=torch.float32):
    """Returns a case of one argument, whose first axis grows with the batch."""
    return lambda: (function, lambda b: [(r(b * shape[0], *shape[1:]) * 3).to(dtype)])


def on_two(function, *shape):
    return lambda: (function, lambda b: [r(b * shape[0], *shape[1:]) for _ in range(2)])


def between_convolutions(channels, *layers):
    return nn.Sequential(nn.Conv2d(4, channels, 1), *layers, nn.Conv2d(channels, 4, 1))


CASES = {
    "sum": on(torch.sum, 50000),
    "sum_large": on(torch.sum, 2000, 1000),
    "row_means": on(lambda x: x.mean(-1), 64, 768),
    "row_sums_of_32": on(lambda x: x.sum(-1), 4000, 32),
    "row_sums_of_12": on(lambda x: x.sum(-1), 10000, 12),
    "column_sums": on(lambda x: x.sum(0), 128, 512),
    "column_sums_large": on(lambda x: x.sum(0), 2000, 1000),
    "column_sums_of_3": on(lambda x: x.sum(0), 50000, 3),
    "middle_mean": on(lambda x: x.mean(1), 8, 128, 384),
    "channel_means": on(lambda x: x.mean((0, 2, 3)), 4, 64, 28, 28),
    "global_pool": on(nn.AdaptiveAvgPool2d(1), 4, 1024, 7, 7),
    "sum_float64": on(lambda x: x.sum(-1), 64, 768, dtype=torch.float64),
    "sum_bfloat16": on(lambda x: x.sum(-1), 256, 768, dtype=torch.bfloat16),
    "sum_int64": on(lambda x: x.sum(-1), 64, 768, dtype=torch.int64),
    "row_maxima": on(lambda x: x.amax(-1), 128, 1000),
    "column_maxima": on(lambda x: x.amax(0), 500, 1000),
    "argmax": on(lambda x: x.argmax(-1), 4, 50000),
    "argmax_of_channels": on(lambda x: x.argmax(1), 1, 21, 128, 128),
    "any": on(lambda x: x.any(-1), 256, 2048, dtype=torch.bool),
    "variance": on(lambda x: x.var(-1), 128, 768),
    "column_deviations": on(lambda x: x.std(0), 500, 256),
    "vector_norm": on(lambda x: x.norm(dim=-1), 128, 768),
    "logsumexp": on(lambda x: x.logsumexp(-1), 128, 1000),
    "layer_norm": on(nn.LayerNorm(768), 64, 768),
    "layer_norm_of_32": on(nn.LayerNorm(32), 4000, 32),
    "layer_norm_large": on(nn.LayerNorm(1024), 2048, 1024),
    "layer_norm_bfloat16": on(nn.LayerNorm(768).bfloat16(), 256, 768, dtype=torch.bfloat16),
    "batch_norm": on(nn.BatchNorm2d(64), 2, 64, 56, 56),
    "batch_norm_7x7": on(nn.BatchNorm2d(512), 4, 512, 7, 7),
    "instance_norm": on(nn.InstanceNorm2d(64), 1, 64, 64, 64),
    "group_norm_alone": on(nn.GroupNorm(8, 64), 1, 64, 32, 32),
    "group_norm_inside": on(between_convolutions(128, nn.GroupNorm(32, 128), nn.SiLU()), 1, 4, 32, 32),
    "global_pool_inside": on(between_convolutions(256, nn.AdaptiveAvgPool2d(1)), 1, 4, 28, 28),
    "softmax": on(lambda x: x.softmax(-1), 256, 512),
    "softmax_of_8": on(lambda x: x.softmax(-1), 20000, 8),
    "softmax_of_10": on(lambda x: x.softmax(-1), 20000, 10),
    "softmax_of_channels": on(lambda x: x.softmax(1), 1, 21, 128, 128),
    "log_softmax": on(lambda x: x.log_softmax(-1), 4, 32000),
    "average_pool": on(nn.AvgPool2d(2), 1, 64, 56, 56),
    "max_pool_1d": on(nn.MaxPool1d(4), 2, 64, 4000),
    "nearest_up": on(nn.Upsample(scale_factor=2), 1, 64, 32, 32),
    "zero_pad": on(nn.ZeroPad2d(1), 1, 64, 56, 56),
    "reflection_pad": on(nn.ReflectionPad2d(3), 1, 32, 64, 64),
    "circular_pad": on(nn.CircularPad2d(1), 1, 32, 64, 64),
    "flip": on(lambda x: x.flip(-1), 1, 3, 224, 224),
    "roll": on(lambda x: x.roll((3, 3), (1, 2)), 1, 56, 56, 96),
    "repeat": on(lambda x: x.repeat(2, 3), 128, 256),
    "repeat_interleave": on(lambda x: x.repeat_interleave(4, 1), 1, 4, 256, 64),
    "to_channels_last": on(lambda x: (x * 2).permute(0, 2, 3, 1).contiguous(), 1, 64, 56, 56),
    "to_channels_first": on(lambda x: x.permute(0, 3, 1, 2).float().contiguous(), 1, 224, 224, 3, dtype=torch.uint8),
    "split_heads": on(lambda x: (x * 2).transpose(1, 2).contiguous(), 2, 128, 12, 64),
    "scaled_transpose": on(lambda x: (x * 2).mT.contiguous(), 1, 1024, 768),
    "symmetrise": on(lambda x: x + x.mT, 1, 512, 512),
    "lower_triangle": on(torch.tril, 2, 256, 256),
    "clone": on(torch.clone, 200000),
    "cat": on_two(lambda x, y: torch.cat([x, y], 1), 1, 64, 32, 32),
    "cat_of_rows": on_two(lambda x, y: torch.cat([x, y], -1), 512, 100),
    "stack_last": on_two(lambda x, y: torch.stack([x, y], -1), 256, 256),
    "embedding": lambda: (nn.Embedding(30000, 384), lambda b: [ids(30000, b * 4, 128)]),
    "select_columns": lambda: (lambda x, i: x.index_select(1, i), lambda b: [r(b * 128, 1000), ids(1000, 300)]),
    "gather": lambda: (lambda x, i: x.gather(1, i), lambda b: [r(b * 128, 1000), ids(1000, b * 128, 500)]),
    "one_hot": lambda: (lambda x: F.one_hot(x, 100), lambda b: [ids(100, b * 1000)]),
    "running_sums": on(lambda x: x.cumsum(-1), 64, 1000),
    "mse_loss": on_two(F.mse_loss, 64, 1000),
    "binary_cross_entropy": on_two(F.binary_cross_entropy_with_logits, 64, 1000),
    "cosine_similarity": on_two(F.cosine_similarity, 256, 384),
    "pixel_cross_entropy": lambda: (F.cross_entropy, lambda b: [r(b, 21, 128, 128), ids(21, b, 128, 128)]),
    "add": on_two(torch.add, 64, 1000),
    "relu": on(F.relu, 64, 1000),
    "gelu": on(F.gelu, 64, 1000),
    "sigmoid": on(torch.sigmoid, 64, 1000),
    "softplus": on(F.softplus, 64, 1000),
    "elu": on(F.elu, 64, 1000),
    "exp": on(torch.exp, 64, 1000),
    "log": on(lambda x: x.abs().log(), 64, 1000),
    "log2": on(lambda x: x.abs().log2(), 64, 1000),
    "exp_float64": on(torch.exp, 64, 1000, dtype=torch.float64),
    "tanh_float64": on(torch.tanh, 64, 1000, dtype=torch.float64),
    "softmax_float64": on(lambda x: x.softmax(-1), 64, 1000, dtype=torch.float64),
    "silu_float16": on(F.silu, 64, 1000, dtype=torch.float16),
    "to_bfloat16": on(lambda x: x.bfloat16(), 128, 1000),
    "to_int32": on(lambda x: x.int(), 128, 1000),
    "compare": on(lambda x: x > 0, 128, 1000),
    "invert_mask": on(lambda x: ~x, 512, 1000, dtype=torch.bool),
    "add_uint8": on(lambda x: x + 1, 512, 1000, dtype=torch.uint8),
}

if __name__ == "__main__":
    sys.exit(main(CASES))
