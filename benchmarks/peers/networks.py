"""Convolutional networks with random weights, written out so that the benchmarks need no library of models."""

from __future__ import annotations

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

Activation = type[nn.Module]


def _unit(before: int, after: int, side: int, stride: int = 1, groups: int = 1, act: Activation = nn.Identity):
    convolution = nn.Conv2d(before, after, side, stride, side // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), act())


def with_statistics(model: nn.Module) -> nn.Module:
    """Gives the batch norms the statistics of random images. Without them, a deep network's values explode."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 128, 128))
    return model.eval()


class Excitation(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        few = math.ceil(channels / 32) * 8
        self.gate = nn.Sequential(nn.Conv2d(channels, few, 1), nn.ReLU(), nn.Conv2d(few, channels, 1), nn.Hardsigmoid())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.gate(F.adaptive_avg_pool2d(x, 1))


class InvertedResidual(nn.Module):
    def __init__(self, before: int, side: int, wide: int, after: int, excites: bool, act: Activation, stride: int):
        super().__init__()
        self.adds = stride == 1 and before == after
        self.body = nn.Sequential(
            _unit(before, wide, 1, act=act) if wide != before else nn.Identity(),
            _unit(wide, wide, side, stride, wide, act),
            Excitation(wide) if excites else nn.Identity(),
            _unit(wide, after, 1),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x) if self.adds else self.body(x)


def mobilenet_v3() -> nn.Module:
    """The large one of Howard et al., "Searching for MobileNetV3", table 1."""
    relu, swish = nn.ReLU, nn.Hardswish
    rows = [
        (3, 16, 16, False, relu, 1),
        (3, 64, 24, False, relu, 2),
        (3, 72, 24, False, relu, 1),
        (5, 72, 40, True, relu, 2),
        *[(5, 120, 40, True, relu, 1)] * 2,
        (3, 240, 80, False, swish, 2),
        (3, 200, 80, False, swish, 1),
        *[(3, 184, 80, False, swish, 1)] * 2,
        (3, 480, 112, True, swish, 1),
        (3, 672, 112, True, swish, 1),
        (5, 672, 160, True, swish, 2),
        *[(5, 960, 160, True, swish, 1)] * 2,
    ]
    widths = [16, *(row[2] for row in rows[:-1])]
    blocks = [InvertedResidual(before, *row) for before, row in zip(widths, rows, strict=True)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(960, 1280), swish(), nn.Linear(1280, 1000)
    return nn.Sequential(_unit(3, 16, 3, 2, act=swish), *blocks, _unit(160, 960, 1, act=swish), *head)


class BasicBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = 1 if before == after else 2
        self.body = nn.Sequential(_unit(before, after, 3, stride, act=nn.ReLU), _unit(after, after, 3))
        self.shortcut = nn.Identity() if before == after else _unit(before, after, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def resnet_18() -> nn.Module:
    blocks = [BasicBlock(*widths) for widths in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(_unit(3, 64, 7, 2, act=nn.ReLU), nn.MaxPool2d(3, 2, 1), *blocks, *head)


class TimedResidual(nn.Module):
    def __init__(self, before: int, after: int, times: int, attends: bool) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, after, 3, padding=1))
            for width in (before, after)
        )
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(times, after))
        self.shortcut = nn.Identity() if before == after else nn.Conv2d(before, after, 1)
        self.attention = ImageAttention(after) if attends else nn.Identity()

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        return self.attention(self.shortcut(x) + self.second(self.first(x) + self.time(time)[:, :, None, None]))


class ImageAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.GroupNorm(32, width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.heads = width // 32

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.norm(x).flatten(2).transpose(1, 2)).chunk(3, -1)
        q, k, v = (part.reshape(x.shape[0], -1, self.heads, 32).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.out(mixed).transpose(1, 2).reshape(x.shape)


class DiffusionUNet(nn.Module):
    """After Ho et al., "Denoising Diffusion Probabilistic Models": three levels, with attention at the lowest."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256), times: int = 256) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.exp(-math.log(1e4) * torch.arange(32) / 32))
        self.time = nn.Sequential(nn.Linear(64, times), nn.SiLU(), nn.Linear(times, times))
        self.stem, steps = nn.Conv2d(3, widths[0], 3, padding=1), list(pairwise(widths))
        self.down = nn.ModuleList(TimedResidual(a, b, times, False) for a, b in pairwise([widths[0], *widths[:-1]]))
        self.shrink = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for width in widths[:-1])
        self.middle = nn.ModuleList(TimedResidual(width, widths[-1], times, True) for width in widths[-2:])
        self.grow = nn.ModuleList(nn.Conv2d(wide, wide, 3, padding=1) for _, wide in reversed(steps))
        self.up = nn.ModuleList(TimedResidual(wide + narrow, narrow, times, False) for narrow, wide in reversed(steps))
        self.head = nn.Sequential(nn.GroupNorm(32, widths[0]), nn.SiLU(), nn.Conv2d(widths[0], 3, 3, padding=1))

    def forward(self, sample: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        angles = step[:, None] * self.frequencies
        time, x, skips = self.time(torch.cat([angles.sin(), angles.cos()], -1)), self.stem(sample), []
        for block, shrink in zip(self.down, self.shrink, strict=True):
            skips.append(block(x, time))
            x = shrink(skips[-1])
        for block in self.middle:
            x = block(x, time)
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(F.interpolate(x, scale_factor=2.0)), skips.pop()], 1), time)
        return self.head(x)
