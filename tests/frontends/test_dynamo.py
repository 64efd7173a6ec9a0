"""`torch.compile(backend="anyshape")` against eager."""

import copy

import pytest
import torch
from architectures import difference, working_model
from support import assert_close, runs_in_python
from torch import nn

from anyshape.frontends.torch.interop import dynamo

pytestmark = pytest.mark.filterwarnings("error:anyshape")


@pytest.fixture
def pieces(monkeypatch):
    """Collects the pieces that the back end makes."""
    made = []

    class Noted(dynamo.Piece):
        def __init__(self, *args):
            super().__init__(*args)
            made.append(self)

    monkeypatch.setattr(dynamo, "Piece", Noted)
    torch.compiler.reset()
    with torch.no_grad():
        yield made


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4).eval()

    def forward(self, x, gain=1.0):
        hidden = self.norm(self.first(x))
        if x.sum() > 0:
            return self.second(hidden).view(x.shape[0] * 2, 2) * gain
        return hidden[: len(x) // 2].relu()


def assert_native(pieces):
    assert pieces and all(x.compiled.programs and not (x.compiled.eager_calls or x.compiled.fallbacks) for x in pieces)


@pytest.mark.parametrize("dynamic", [True, pytest.param(None, marks=pytest.mark.slow)])
def test_python_branches_on_values_at_any_size(pieces, dynamic):
    model = Gated()
    fast = torch.compile(model, backend="anyshape", dynamic=dynamic)
    for rows, sign, gain in (3, 1, 0.5), (6, -1, 0.5), (9, 1, 2.5), (5, -1, 1.5):
        x = torch.rand(rows, 4) * sign
        assert_close(fast(x, gain), model(x, gain))
        model.first.weight.mul_(1.5)
    assert_native(pieces)
    assert not dynamic or [len(piece.compiled.programs) for piece in pieces] == [1, 2, 1]  # The gain changed.
    assert any(piece.compiled.programs[0].graph.weights for piece in pieces)


def test_modules_that_share_their_code_keep_their_own_weights(pieces):
    models, x = [Gated(), Gated()], torch.rand(3, 4)
    for model in models * 2:
        assert_close(torch.compile(model, backend="anyshape")(x), model(x))
    assert [len(piece.compiled.programs) for piece in pieces] == [1, 1]


def test_views_and_writes_outlive_a_piece(pieces):
    def function(x):
        made = x.mul_(2).exp()
        row, halves, turned = x[0], made.chunk(2), made.add_(1).T
        torch._dynamo.graph_break()
        row.add_(1), halves[1].zero_()
        return made, turned, x.sum()

    ours, theirs = (copy.deepcopy(x) for x in [torch.randn(4, 3)] * 2)
    assert_close(torch.compile(function, backend="anyshape")(ours), function(theirs))
    assert_close(ours, theirs)
    assert_native(pieces)


def test_a_change_of_the_gradient_mode_outlives_a_piece(pieces):
    def function(x):
        torch.set_grad_enabled(False)
        return x + 1

    fast = torch.compile(function, backend="anyshape")
    for _ in range(2):
        with torch.enable_grad():
            fast(torch.ones(2))
            assert not torch.is_grad_enabled()
    assert_native(pieces)


def test_cond_stays_inside_a_piece(pieces):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() * x.shape[0], torch.cos, (x,))

    fast = torch.compile(function, backend="anyshape", dynamic=True, fullgraph=True)
    assert_close(fast(x := torch.ones(3)), x.sin() * 3)
    assert_close(fast(x := -torch.ones(5)), x.cos())
    assert_native(pieces)


def test_a_piece_that_cannot_be_compiled_is_left_to_pytorch(pieces):
    x = torch.randn(4).to(torch.float8_e5m2)
    with runs_in_python("float8_e5m2 is not supported"):
        assert torch.equal(torch.compile(lambda x: x.float() * 2, backend="anyshape")(x), x.float() * 2)


@pytest.mark.slow
def test_gradients_flow_through_the_pieces(pieces):
    ours, x = Gated(), torch.rand(3, 4)
    theirs = copy.deepcopy(ours)
    with torch.enable_grad():
        for model in torch.compile(ours, backend="anyshape"), theirs:
            model(x).square().sum().backward()
    assert_close([weight.grad for weight in ours.parameters()], [weight.grad for weight in theirs.parameters()])
    assert_native(pieces)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_a_transformers_model_is_right(pieces, model_type):
    model, calls = working_model(model_type)
    fast = torch.compile(model, backend="anyshape", dynamic=True)
    for inputs, expected in calls:
        assert difference(fast(**inputs), expected) is None
    assert_native(pieces)
