"""Results that share memory with an argument, a weight or each other, and the order of a result's axes."""

import numpy as np
import pytest
import torch
from behaviour.comparing import like_eager
from behaviour.models import rows
from torch import nn

import anyshape

VIEWS = {
    "slice": lambda x: x[1:, ::2],
    "row": lambda x: x[-1],
    "transpose": lambda x: x.transpose(0, 2),
    "reshape": lambda x: x.reshape(-1, x.shape[-1]),
    "copying reshape": lambda x: x.transpose(0, 1).flatten(),
    "contiguous": lambda x: x.contiguous(),
    "expand": lambda x: x[:, :1].expand(-1, 5, -1),
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data[0],
    "windows": lambda x: x.unfold(1, 2, 1),
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "chunk": lambda x: x.chunk(2, -1)[1],
    "clone": lambda x: x[0].clone(),
    "flip": lambda x: x.flip(0),
    "repeat": lambda x: x.repeat(1, 1, 1),
}


def layout(x):
    return x.shape, [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]


def shares(x, other):
    return x.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def arguments():
    return (
        torch.randn(2, 3, 4),
        torch.randn(5, 4, 4),
        torch.randn(4, 3, 2).transpose(0, 2),
        torch.randn(4, 6, 8)[::2, :3, 4:],
    )


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_of_an_argument_or_a_result_is_eagers(name):
    def function(x):
        hidden = x.tanh()
        return VIEWS[name](x), hidden, VIEWS[name](hidden)

    fast = anyshape.compile(function, strict=True)
    for x in arguments():
        got, want = fast(x), function(x)
        torch.testing.assert_close(got, want)
        assert list(map(layout, got)) == list(map(layout, want))
        assert (shares(got[0], x), shares(got[2], got[1])) == (shares(want[0], x), shares(want[2], want[1]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1,
        lambda x: x.tanh().permute(0, 2, 3, 1),
        lambda x: x.transpose(1, 3).relu().double(),
        lambda x: (x * 2).flatten(2).transpose(1, 2),
        lambda x: torch.ones(x.shape) + x,
        lambda x: x[:1, :, :1, :1] * x,
        lambda x: x.softmax(-1),
        lambda x: torch.cat([x, x], 1),
        lambda x: x.contiguous(memory_format=torch.channels_last) * 2,
        lambda x: x.to(memory_format=torch.channels_last).sin(),
        lambda x: x.clone(memory_format=torch.contiguous_format),
        nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)).eval(),
        nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last),
    ],
)
def test_a_result_lies_in_eagers_order(function):
    fast = anyshape.compile(function, strict=True)
    image = torch.randn(2, 3, 4, 6)
    for x in image, image.contiguous(memory_format=torch.channels_last), image.mT.contiguous().mT, image:
        got, want = fast(x), function(x)
        torch.testing.assert_close(got, want)
        assert layout(got) == layout(want)
    assert len(fast.programs) == 1


def test_a_file_keeps_views(tmp_path):
    def function(x):
        hidden = x.tanh()
        return x[:, 1:], hidden, hidden[0], (x + 1).T

    fast, x = anyshape.compile(function), rows()
    fast(x)
    anyshape.save(fast, tmp_path / "views.anyshape")
    loaded = anyshape.load(tmp_path / "views.anyshape")
    for given in x, x, x[:3].numpy():
        got = [torch.as_tensor(result) for result in loaded(given)]
        torch.testing.assert_close(got, list(function(torch.as_tensor(given))))
        assert np.shares_memory(got[0].numpy(), x.numpy()) and np.shares_memory(got[1].numpy(), got[2].numpy())
        assert got[3].T.is_contiguous()


@like_eager
def test_stored_view_of_a_buffer(compile):
    class Windowed(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("store", torch.zeros(8, 16))
            self.head = None

        def forward(self, x):
            if self.head is None:
                self.head = self.store[:4]
            self.head.add_(x)
            return self.store.sum(0)

    fast = compile(Windowed())
    return [fast(rows()) for _ in range(3)]


@like_eager
def test_view_of_a_weight_follows_it(compile):
    table = nn.Embedding(9, 4)
    fast = compile(lambda x: (table.weight[: len(x)], table.weight.detach().T))
    first, second = fast(rows())
    first.sum().backward()
    table.weight.data.mul_(2)
    return first, second, table.weight.grad


@like_eager
def test_view_of_a_written_argument(compile):
    x = rows()
    view = compile(lambda x: x.mul_(2)[1:].view(-1))(x)
    view += 1
    return x, view


@like_eager
def test_one_view_returned_twice(compile):
    first, second = compile(lambda x: (x[0],) * 2)(rows())
    return first is second


@like_eager
def test_gradient_after_a_write_through_a_returned_view(compile):
    layer = nn.Linear(16, 4)
    whole, part = compile(lambda x: ((y := layer(x)), y[:, :2]))(rows())
    part.mul_(3)
    whole.square().sum().backward()
    return layer.weight.grad


@like_eager
def test_numpy_views(compile):
    image = np.zeros((8, 8), "float32")
    fast = compile(
        lambda x: (x[2:4, ::-2], x.T, x.ravel(), x.flatten(), x[[0]], x[0, 0], np.tile(x, 1), x.astype("f4"))
    )
    results = fast(image)
    results[0][:] = 1
    return image, [bool(np.shares_memory(result, image)) for result in results]


@like_eager
def test_views_of_anyshapes_own_tensors(compile):
    x = anyshape.zeros(4, 4)
    for view in compile(lambda x: (x[1:, 0], x.T[2], x.diagonal(), x.unfold(1, 2, 2)[0, 1]))(x):
        view.add_(1)
    return x.numpy()


@like_eager
def test_stored_tensors_keep_eagers_order_and_follow_a_thawed_weight(compile):
    weight, kept = torch.ones(3, 4), {}
    compile(lambda x: kept.update(doubled=x * 2, column=weight[:, 1]))(rows().T)
    weight.requires_grad_()
    return kept["doubled"].stride(), kept["column"]


@like_eager
def test_view_that_a_fallback_makes(compile):
    x = rows()
    compile(lambda x: x.view(torch.int32))(x).zero_()
    return x
