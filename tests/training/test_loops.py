"""What a training loop does around a compiled model."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from training.comparing import assert_same_gradients, relative_error, saved_bytes, variable

import anyshape
from anyshape.training.joint_graph import programs_of


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2)).double()


def test_a_call_that_is_never_differentiated_compiles_no_more_than_one_without_gradients():
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    fast = anyshape.compile(model)
    for trains in False, True, False:
        model.requires_grad_(trains)
        for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
            with mode():
                assert fast(x).requires_grad == model(x).requires_grad
    (program,) = fast.programs
    assert programs_of(program) == []


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}])
def test_steps_with_accumulation_and_evaluation_follow_eager_with_no_new_program(options):
    model = network()
    models = anyshape.compile(model), copy.deepcopy(model)
    optimisers = [torch.optim.AdamW(one.parameters(), 0.05, **options) for one in models]
    for step in range(4):
        batches, seen = [torch.randn(rows + step, 3, dtype=torch.float64) for rows in (1, 4, 2)], []
        for one, optimiser in zip(models, optimisers, strict=True):
            one.train()
            (one(batches[0]).sum() * one(batches[1]).square().mean()).backward()
            one(batches[2]).abs().sum().backward()
            optimiser.step()
            optimiser.zero_grad()
            with torch.no_grad():
                seen.append(one.eval()(batches[0]))
        torch.testing.assert_close(*seen)
    (program,) = models[0].programs
    assert len(programs_of(program)) == 2


def test_weights_that_are_frozen_and_thawed_are_followed():
    model = network()
    fast, x = anyshape.compile(model), torch.randn(4, 3, dtype=torch.float64)
    for trains in False, True:
        model[0].requires_grad_(trains)
        assert_same_gradients(model, (x,), fast=fast)


def test_a_weight_behind_an_unused_result_gets_no_gradient():
    first, second, x = variable(3), variable(3), variable(3)
    fast = anyshape.compile(lambda x: ((x * first).sin(), (x * second * 0).sqrt()))
    for _ in range(2):
        found = torch.autograd.grad(fast(x)[0].sum(), (x, second), allow_unused=True)
        torch.testing.assert_close(found, ((x * first).cos() * first, None))
    assert torch.autograd.grad(fast(x)[1].sum(), first, allow_unused=True) == (None,)


def test_results_and_unread_arguments_may_be_overwritten():
    weight = variable(3, 3).detach()
    fast, x = anyshape.compile(lambda x: (x @ weight).exp()), variable(2, 3)
    for _ in range(2):
        hidden = x * 1
        hidden += fast(hidden).mul_(2)
        expected = torch.autograd.grad((x + (x @ weight).exp() * 2).sum(), x)
        torch.testing.assert_close(torch.autograd.grad(hidden.sum(), x), expected)


def test_a_change_to_what_the_backward_reads_raises():
    layer, x = nn.Linear(3, 3).double(), variable(2, 3)
    fast, optimiser = anyshape.compile(layer), torch.optim.SGD(layer.parameters(), 0.1, fused=True)
    for _ in range(2):  # Before its first backward, and after.
        result = fast(x)
        layer.weight.grad = torch.ones_like(layer.weight)
        optimiser.step()
        with pytest.raises(RuntimeError, match="weight, which has been modified"):
            result.sum().backward()
        fast(x).sum().backward()
    hidden = x * 1
    result = fast(hidden)
    hidden.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_second_backward_needs_retain_graph_and_the_last_frees_what_was_saved():
    fast, x = anyshape.compile(lambda x: x.sin() * x), variable(4)
    for _ in range(2):
        result = fast(x).sum()
        saved = [weakref.ref(y.untyped_storage()) for y in result.grad_fn.next_functions[0][0].saved_tensors]
        assert {one() for one in saved} - {None, x.untyped_storage()}
        first, second = (torch.autograd.grad(result, x, retain_graph=keeps) for keeps in (True, False))
        torch.testing.assert_close(first, second)
        assert {one() for one in saved} <= {None, x.untyped_storage()}
        with pytest.raises(RuntimeError, match="second time"):
            result.backward()


def test_a_model_that_has_trained_is_freed():
    model = network()
    fast, weight = anyshape.compile(model), weakref.ref(model[0].weight)
    fast(variable(2, 3)).sum().backward()
    del model, fast
    gc.collect()
    assert weight() is None


def test_dropout_masks_the_gradient_as_it_did_the_value_and_follows_the_seed():
    fast, masks = anyshape.compile(lambda x: F.dropout(x, 0.25)), []
    for seed in 1, 2, 1:
        torch.manual_seed(seed)
        x = variable(500)
        result, _ = fast(x), fast(x)
        result.sum().backward()
        torch.testing.assert_close(x.grad, (result != 0).double() / 0.75)
        masks.append(result != 0)
    assert masks[0].equal(masks[2])
    assert not masks[0].equal(masks[1])
    assert saved_bytes(fast, x) == 8  # The seed.


def test_a_cnn_with_batch_norm_trains_at_every_resolution():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Conv2d(8, 8, (2, 3), padding=(2, 1), dilation=(2, 1)), nn.Conv2d(8, 8, 3, stride=2, padding=1, groups=2),
        nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
    )  # fmt: skip
    models = anyshape.compile(model), copy.deepcopy(model)
    for shape in (4, 3, 8, 8), (2, 3, 13, 6), (1, 3, 16, 21):
        images = torch.randn(shape)
        for one in models:
            one.zero_grad()
            (one(images).square().sum() + one(images.flip(2)).sum()).backward()
        assert relative_error(*([p.grad for p in one.parameters()] for one in models)) < 1e-4
        torch.testing.assert_close(*(one.state_dict() for one in models))
    assert len(models[0].programs) == 1


def test_the_report_shows_and_times_both_halves_and_nothing_else_is_compiled(tmp_path):
    fast = anyshape.compile(nn.Sequential(nn.Linear(3, 4), nn.Dropout()))
    with fast.profiling():
        fast(torch.randn(2, 3)).sum().backward()
    report = fast.explain()
    for text in str(report), report.to_html(tmp_path / "report.html").read_text():
        assert "which gives 2 tensors" in text
        assert "backward: " in text
    assert not fast.programs[0].is_compiled


def test_padding_that_is_skipped_gets_no_gradient():
    model, x, mask = network(), variable(2, 5, 3), torch.arange(5) < torch.tensor([[5], [2]])
    fast = anyshape.compile(lambda x, mask: model(x), padding="mask")
    calls = [(x, mask)] * 2
    assert_same_gradients(lambda x, mask: model(x) * mask[..., None], *calls, parameters=model.parameters(), fast=fast)


def test_autocast():
    model, x = network().float(), torch.randn(16, 3)
    found = []
    for one in anyshape.compile(model), model:
        with torch.autocast("cpu", torch.bfloat16):
            result = one(x)
        assert result.dtype is torch.bfloat16
        found.append(torch.autograd.grad(result.float().square().sum(), list(model.parameters())))
    assert {gradient.dtype for gradient in found[0]} == {torch.float32}
    assert relative_error(*found) < 2e-2


def test_a_model_that_has_trained_saves_as_an_ordinary_program(tmp_path):
    model, x = network(), torch.randn(4, 3, dtype=torch.float64)
    fast = anyshape.compile(model)
    fast(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    anyshape.save(fast, tmp_path / "trained.anyshape")
    torch.testing.assert_close(anyshape.load(tmp_path / "trained.anyshape")(x), model(x))
