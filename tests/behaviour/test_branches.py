"""Python that depends on a tensor's values or sizes."""

import numpy as np
import torch
from behaviour.comparing import like_eager
from behaviour.models import around, fixed, rows
from torch import nn


@like_eager
def test_buffer_formatted(compile):
    """A module picks a branch by a name that it formats from a buffer."""

    class Staged(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("stage", torch.tensor(0))
            self.heads = nn.ModuleDict({"0": nn.Tanh(), "1": nn.ReLU()})

        def forward(self, x):
            return self.heads[f"{self.stage}"](x)

    return around(compile, Staged(), lambda m: m.stage.add_(1))


@like_eager
def test_torch_layer_drop(compile):
    """LayerDrop by `torch.rand(1) < p`, as in fairseq and timm."""
    layer = nn.Linear(16, 16)
    fast = compile(lambda x: x if torch.rand(1) < 0.5 else layer(x))
    return fast(rows()).shape


@like_eager
def test_nan_guard(compile):
    """`if torch.isnan(x).any():` repairs its input."""
    return compile(lambda x: torch.nan_to_num(x) if torch.isnan(x).any() else x)(rows())


@like_eager
def test_rounded_item(compile):
    """The function returns round(loss.item(), 2)."""
    return compile(lambda x: round(x.sum().item(), 2))(rows())


@like_eager
def test_flag_read_by_cond_then_set(compile):
    """torch.cond reads a flag buffer that the same call sets afterwards."""

    class Smooth(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("started", torch.tensor(False))
            self.register_buffer("level", torch.zeros(3))

        def forward(self, x):
            now = torch.cond(
                self.started, lambda m, old: (m + old) / 2, lambda m, old: m.clone(), (x.mean(0), self.level)
            )
            self.started.fill_(True)
            self.level.copy_(now)
            return x - now

    model = Smooth()
    fast = compile(model)
    with torch.no_grad():
        seen = [fast(fixed(n, 3)) for n in (2, 5, 3)]
        model.started.fill_(False)
        return seen, fast(fixed(4, 3)), model.level


@like_eager
def test_batch_norm_with_a_plain_average(compile):
    """Batch norm without momentum divides by its own count of batches."""
    norm = nn.BatchNorm1d(3, momentum=None)
    fast = compile(norm)
    seen = [fast(fixed(2 + n, 3)).detach() for n in range(12)]
    norm.eval()
    return seen, dict(norm.state_dict()), fast(fixed(4, 3)).detach()


@like_eager
def test_no_detections_left(compile):
    """Post-processing returns early when no box passes, and cuts the list when too many do."""

    def keep(boxes, scores):
        boxes, scores = boxes[scores > 0.5], scores[scores > 0.5]
        if boxes.shape[0] == 0:
            return boxes.new_zeros(0, 5)
        if boxes.shape[0] > 3:
            scores, order = scores.topk(3)
            boxes = boxes[order]
        return torch.cat([boxes, scores[:, None]], 1)

    fast = compile(keep)
    return [fast(fixed(n, 4), fixed(n) + shift) for n, shift in ((6, 0), (4, -9), (9, 9))]


@like_eager
def test_anchors_made_with_numpy(compile):
    """A grid of anchors is built with NumPy from the image's size."""

    def place(image):
        rows, columns = (np.array(image.shape[-2:]) + 3) // 4
        grid = np.stack(np.meshgrid(np.arange(rows), np.arange(columns), indexing="ij"), -1)
        return torch.from_numpy(grid.astype(np.float32)) + image.mean()

    fast = compile(place)
    return [fast(fixed(1, h, w)) for h, w in ((8, 8), (9, 14), (8, 8), (3, 21))]


@like_eager
def test_size_given_as_a_tensor(compile):
    """A tensor with one element is the size of a new tensor."""
    fast = compile(lambda count: torch.ones(count))
    return [fast(torch.tensor([n])) for n in (3, 5)]
