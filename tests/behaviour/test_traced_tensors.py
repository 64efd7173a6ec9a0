"""A traced tensor passes for the real one: its type, identity, attributes, layout and text."""

import numpy as np
import torch
from behaviour.comparing import like_eager
from behaviour.models import around, fixed, mlp, rows
from torch import nn

import anyshape


@like_eager
def test_type_is_tensor(compile):
    """The code asks `type(x) is torch.Tensor`, to tell one tensor from a tuple of them."""

    def f(x):
        return (x if type(x) is torch.Tensor else x[0]) * 2

    return compile(f)(rows())


@like_eager
def test_type_equals_tensor_in_hook(compile):
    """A hook steers only outputs whose type equals torch.Tensor."""
    model = mlp()
    model[0].register_forward_hook(lambda m, i, o: o + 1 if type(o) == torch.Tensor else o)  # noqa: E721
    return compile(model)(rows())


@like_eager
def test_argument_attribute(compile):
    """An argument tensor carries an attribute, which the code reads with getattr and a default."""
    x = rows()
    x.scale = 0.5
    return compile(lambda x: x * getattr(x, "scale", 1.0))(x)


@like_eager
def test_identity_with_sentinel(compile):
    """The code asks whether its argument is its own default tensor."""
    default = torch.zeros(4, 16)
    fast = compile(lambda x, h: x + 0 if h is default else x * h)
    return fast(rows(), default)


@like_eager
def test_arg_is_weight(compile):
    """The code asks whether its argument is its own weight."""
    m = nn.Linear(16, 16)
    fast = compile(lambda x: m(x) * (2 if x is m.weight else 1))
    return fast(rows(16).requires_grad_()), fast(m.weight)


@like_eager
def test_key_formatted_from_tensor(compile):
    """A head is chosen by a name that is formatted from a tensor, with a default."""
    scales = {"task0": 2.0, "task1": 3.0}
    fast = compile(lambda x, task: x * scales.get(f"task{task}", 1.0))
    return [fast(rows(), torch.tensor(task)) for task in (0, 1)]


@like_eager
def test_grad_is_none_query(compile):
    """The code asks whether a tensor has a grad_fn."""
    return compile(lambda x: (x * 2).grad_fn is None)(rows().requires_grad_())


@like_eager
def test_is_contiguous_branch(compile):
    """The code asks is_contiguous() of a transposed argument."""
    return compile(lambda x: (x + 1, x.is_contiguous()))(rows().t())


@like_eager
def test_numpy_to_module_isinstance(compile):
    """A module that converts NumPy input itself is given an array, and returns a tensor."""

    class Policy(nn.Linear):
        def forward(self, x):
            if isinstance(x, np.ndarray):
                x = torch.from_numpy(x) / 255
            return super().forward(x)

    with torch.no_grad():
        return np.asarray(compile(Policy(16, 4))(rows().numpy()))


@like_eager
def test_frozen_skipped_then_thawed(compile):
    """An adapter is skipped while it is frozen, and is then thawed."""
    adapter = nn.Linear(16, 16).requires_grad_(False)
    fast, x = compile(lambda x: x + adapter(x) if adapter.weight.requires_grad else x + 0), rows()
    first = fast(x)
    adapter.requires_grad_(True)
    return first, fast(x)


@like_eager
def test_weight_requires_grad_only(compile):
    """The code asks whether a weight is frozen, under no_grad."""

    class Adapter(nn.Linear):
        def forward(self, x):
            return x + super().forward(x) if self.weight.requires_grad else x + 0

    return around(compile, Adapter(16, 16), lambda m: m.requires_grad_(False))


@like_eager
def test_weight_shape_only(compile):
    """The code reads only the length of a buffer, which .data then replaces by a longer one."""
    classes = torch.zeros(3)
    fast, x = compile(lambda x: x[:, : classes.shape[0]] + 0), rows()
    first = fast(x)
    classes.data = torch.zeros(5)
    return first, fast(x)


@like_eager
def test_weight_version_cache(compile):
    """A layer caches its binarised weight until the weight's _version changes."""

    class Binary(nn.Linear):
        version = -1

        def forward(self, x):
            if self.weight._version != self.version:
                self.version, self.signs = self.weight._version, self.weight.detach().sign()
            return x @ self.signs.t()

    model, x, results = Binary(16, 4), rows(), []
    fast = compile(model)
    with torch.no_grad():
        for _ in range(3):
            results += [fast(x), fast(x)]
            model.weight.neg_()
    return results


@like_eager
def test_tensor_attribute_set_later(compile):
    """A parameter gains an attribute after the first call, which the code reads with getattr and a default."""

    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * getattr(self.weight, "scale", 1.0)

    return around(compile, Scaled(16, 4), lambda m: setattr(m.weight, "scale", 0.5))


@like_eager
def test_tag_on_an_argument(compile):
    """The code asks a tensor argument for an optional attribute that the caller may have put on it."""
    fast, seen = compile(lambda x: x * getattr(x, "scale", 1.0)), []
    for n, scale in (3, 0.5), (4, 8.0):
        x = fixed(n)
        x.scale = scale
        seen.append(fast(x))
    return seen


@like_eager
def test_argument_is_a_known_tensor(compile):
    """`is` compares an argument with a tensor that the module holds."""

    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("start", torch.ones(3))

        def forward(self, x, state):
            return x if state is self.start else x + state

    cell = Cell()
    fast = compile(cell)
    return fast(fixed(2, 3), cell.start), fast(fixed(4, 3), fixed(3)), fast(fixed(5, 3), cell.start)


@like_eager
def test_order_of_a_permuted_tensor(compile):
    """dim_order() of a permuted tensor names its axes from the slowest to the fastest."""
    fast = compile(lambda x: (x + 1).permute(2, 0, 1).dim_order())
    return [fast(fixed(n, 3, 4)) for n in (2, 5)]


@like_eager
def test_exact_type_of_a_tensor(compile):
    """`type(x) is torch.Tensor`, and the class's name, choose the path for plain tensors."""
    fast = compile(lambda x: (x * 2 if type(x) is torch.Tensor else x, x * 3 if type(x).__name__ == "Tensor" else x))
    return [fast(fixed(n)) for n in (2, 5)]


def test_a_new_tensor_keeps_its_plain_attributes_in_a_whole_call():
    def tagged(x):
        (y := x * 2).unit, y._scale = "metres", 3
        return y

    fast = anyshape.compile(tagged, strict=True)
    for length in 2, 5, 5:
        result = fast(torch.ones(length))
        assert (result.unit, result._scale, result.tolist()) == ("metres", 3, [2] * length)
