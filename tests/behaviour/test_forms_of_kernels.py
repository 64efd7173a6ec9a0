"""Operators for which the sizes pick one of several kernels, at sizes on both sides of each choice."""

import torch
import torch.nn.functional as F
from behaviour.comparing import like_eager


def on_each(function, *calls):
    return [function(*(torch.randn(shape) for shape in shapes)) for shapes in calls]


@like_eager
def test_resampling_few_and_many_rows(compile):
    def resample(x):
        x = torch.where(x > 3, torch.inf, x)
        return F.adaptive_avg_pool2d(x, (2, 5)), F.interpolate(x, (3, 19), mode="bilinear", antialias=True)

    shapes = (2, 3, 30, 45), (1, 1, 1, 1), (0, 2, 4, 4), (1, 1, 7, 300), (1, 7, 2, 19), (1, 2, 3, 4)
    return on_each(compile(resample), *zip(shapes))


@like_eager
def test_sums_of_gathered_elements_and_slices(compile):
    fast = compile(lambda x, index: (x[:, index].sum(-1), x[index].amax(1)))
    sizes = (20, 5, 4), (3, 9, 2), (200, 2, 3), (17, 0, 3), (33, 40, 1)
    return [fast(torch.randn(side, side), torch.randint(-side, side, shape)) for side, *shape in sizes]


@like_eager
def test_broadcasts_along_a_tiny_last_axis(compile):
    fast = compile(lambda a, b: (torch.minimum(a[:, None], b).clamp(min=0), (a > b[0]).T + 1))
    return on_each(fast, *(((rows, width), (70, width)) for rows in (9, 0, 1) for width in (3, 0, 1, 4, 5, 20)))


@like_eager
def test_a_last_axis_that_merges_two(compile):
    fast = compile(lambda x: (F.unfold(x, 3, padding=1), x.transpose(1, 2).flatten(2) * 2))
    return on_each(fast, *zip([(2, 3, 5, 21), (1, 1, 1, 1), (0, 2, 3, 3), (1, 2, 9, 2)]))


@like_eager
def test_distances_between_few_and_many_points_and_their_gradients(compile):
    fast, found = compile(lambda x, y: torch.cdist(x, y)), []
    for rows, others in (30, 7), (25, 25), (2, 26), (0, 40), (1, 1):
        x, y = torch.randn(2, rows, 6, requires_grad=True), torch.randn(others, 6, requires_grad=True)
        found.append((distances := fast(x, y), torch.autograd.grad(distances.sum(), (x, y))))
    far = torch.randn(5, 6) + 1000  # A matmul would lose these.
    return found, fast(far[None], far)
