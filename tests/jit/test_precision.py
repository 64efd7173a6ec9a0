"""`precision=` as a user meets it. The kernels have their own tests, and the fuzzer draws layers."""

import pickle

import pytest
import safetensors
import torch
from archive.documents import edited, node
from support import assert_close, raises_saying, relative_error
from torch import nn
from torch.nn import functional

import anyshape
from anyshape.archive import replay
from anyshape.ops import PRIMITIVES
from anyshape.ops.quantization import Dequantize

pytestmark = pytest.mark.filterwarnings("error:anyshape runs")
ERRORS = {"int16": (1e-6, 1e-3), "int8": (1e-3, 0.03), "int4": (0.03, 0.25)}


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4200, 64)
        self.query, self.key, self.value, self.gate = (nn.Linear(64, count) for count in (64, 32, 32, 2))

    def forward(self, ids, mask):
        x = self.table(ids)
        q, k, v = (layer(x).unflatten(-1, (-1, 16)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        mixed = functional.scaled_dot_product_attention(q[:, :2], k, v, mask[:, None, None].bool())
        x = torch.cat([mixed, q[:, 2:]], 1).transpose(1, 2).flatten(2) * self.gate(x).sigmoid()[..., :1]
        return functional.linear(x, self.table.weight)


def tokens(batch, length):
    return torch.randint(4200, (batch, length)), (torch.arange(length) <= torch.arange(batch)[:, None] * 3).long()


def remarks_of(fast):
    return "\n".join(fast.programs[-1].graph.remarks)


@pytest.mark.parametrize("precision", list(ERRORS))
def test_a_file_holds_integers_once_and_gives_what_the_compiled_model_does(precision, tmp_path, no_grad):
    model, (least, most) = Decoder(), ERRORS[precision]
    fast = anyshape.compile(model, precision=precision)
    fast(*tokens(2, 5))
    fast(tokens(2, 5)[0].int(), tokens(2, 5)[1])
    anyshape.save(fast, path := tmp_path / "model.anyshape")
    loaded = anyshape.load(path)
    for arguments in tokens(1, 1), tokens(3, 40):
        assert least < relative_error(fast(*arguments), model(*arguments)) < most
        assert_close(loaded(*arguments), fast(*arguments))
    assert_close(pickle.loads(pickle.dumps(loaded))(*arguments), fast(*arguments))
    assert "table.weight" not in {x.name for program in loaded.programs for x in program.weights_read}
    with safetensors.safe_open(path, "pt") as file:
        matrices = {name: x.dtype for name in file.keys() if (x := file.get_tensor(name)).ndim == 2}  # noqa: SIM118
    whole = torch.int16 if precision == "int16" else torch.int8
    assert matrices == {
        **dict.fromkeys(["table.weight", "key.weight", "value.weight"], whole),
        "query.weight": torch.uint8 if precision == "int4" else whole,
        "gate.weight": torch.float32,
    }


def test_the_report_lists_what_was_narrowed_and_padding_is_still_skipped(no_grad):
    model, (ids, mask) = Decoder(), tokens(4, 12)
    fast = anyshape.compile(model, precision="int4", padding="mask")
    assert relative_error(fast(ids, mask), model(ids, mask) * mask[..., None]) < 0.25
    assert remarks_of(fast).splitlines() == [
        "272,896 weights are int8: table.weight, key.weight, value.weight",
        "4,096 weights are int4: query.weight",
        "128 weights stay as they are, since they have fewer than 16 inputs or outputs: gate.weight",
        "padding is skipped in 5 of the 5 matmuls over tokens",
    ]
    assert "4,096 weights are int4" in str(fast.explain())


def test_a_large_input_with_small_weights_does_not_drown_the_others(no_grad):
    layer, x = nn.Linear(256, 256, bias=False), torch.randn(20, 256)
    x[:, 7] *= 1000
    layer.weight[:, 7] /= 1000
    assert relative_error(anyshape.compile(layer, precision="int8")(x), layer(x)) < 0.02


def test_weights_that_are_zero_or_not_finite_affect_only_their_own_outputs(no_grad):
    layer, x = nn.Linear(32, 32, bias=False), torch.randn(5, 32)
    layer.weight[:, 3], layer.weight[4], layer.weight[5, 0], layer.weight[6, 1] = 0, 0, torch.nan, torch.inf
    x[2] = 0
    got = anyshape.compile(layer, precision="int8")(x)
    assert not got[:, 5:7].isfinite().any() and not got[:, 4].any() and not got[2, 7:].any()
    assert relative_error(got[:, 7:], layer(x)[:, 7:]) < 0.03


def test_a_table_that_no_head_shares_is_saved(reloaded, no_grad):
    table, ids = nn.Embedding(4200, 64), torch.randint(4200, (2, 5))
    assert 1e-3 < relative_error(reloaded(table, [ids], precision="int8")(ids), table(ids)) < 0.02


def test_a_depth_that_is_a_product_of_sizes(no_grad):
    model = nn.Sequential(nn.Flatten(), nn.Linear(96, 32))
    fast = anyshape.compile(model, precision="int8")
    for x in torch.randn(3, 8, 12), torch.randn(5, 2, 48):
        assert 1e-3 < relative_error(fast(x), model(x)) < 0.03


def test_half_precision_models_keep_their_dtype(no_grad):
    model, arguments = Decoder().bfloat16(), tokens(2, 9)
    got = (fast := anyshape.compile(model, precision="int8"))(*arguments)
    assert got.dtype is torch.bfloat16 and relative_error(got, model(*arguments)) < 0.03
    assert remarks_of(fast).startswith("276,992 weights are int8")


def test_a_weight_in_a_loop_and_one_that_is_computed_are_narrowed(reloaded, no_grad):
    cell, normed = nn.GRU(32, 32), nn.utils.parametrizations.weight_norm(nn.Conv1d(32, 32, 3))

    def model(x):
        return normed(cell(x)[0].permute(1, 2, 0))

    x = torch.randn(7, 2, 32)
    assert 1e-3 < relative_error(reloaded(model, [x], precision="int8")(x), model(x)) < 0.03


def test_the_parts_of_a_split_call_are_narrowed(no_grad):
    layer, x = nn.Linear(32, 32), torch.randn(4, 32)
    fast = anyshape.compile(lambda x: (id(open), open(__file__).close(), layer(x))[-1], precision="int8")
    with pytest.warns(RuntimeWarning, match="uncompiled"):
        results = [fast(x) for _ in range(3)]
    assert 1e-3 < relative_error(results[-1], layer(x)) < 0.03


def test_with_gradients_it_says_that_it_does_not_apply_and_is_exact():
    layer, x = nn.Linear(32, 32), torch.randn(4, 32)
    fast = anyshape.compile(layer, precision="int8")
    with pytest.warns(RuntimeWarning, match="precision='int8' does not apply with gradients on; call it under torch"):
        assert_close(result := fast(x), layer(x))
    assert result.requires_grad and "does not apply" in remarks_of(fast)
    with torch.no_grad():
        assert 1e-3 < relative_error(fast(x), layer(x)) < 0.03
    with raises_saying(anyshape.UnsupportedError, "does not apply with gradients on"):
        anyshape.compile(layer, precision="int8", strict=True)(x)


def test_on_a_gpu_it_says_that_it_does_not_apply(on_gpu, no_grad):
    layer, x = nn.Linear(32, 32), torch.randn(4, 32)
    with pytest.warns(RuntimeWarning, match="precision='int4' does not apply on a GPU"):
        assert_close(anyshape.compile(layer, precision="int4")(x), layer(x))


def test_a_gpu_runs_a_narrow_file_on_the_floats_that_it_stands_for(gpu, saved, no_grad):
    layer, x = nn.Linear(32, 32), torch.randn(4, 32)
    path = saved(layer, [x], precision="int4")
    assert 0 < relative_error(anyshape.load(path, device="cuda")(x), anyshape.load(path)(x)) < 0.02


def test_a_release_without_integers_refuses_the_file_by_name(saved, monkeypatch, no_grad):
    path = saved(nn.Linear(32, 32), [torch.randn(4, 32)], precision="int8")
    monkeypatch.setattr(replay, "STORED", replay.STORED - {PRIMITIVES[Dequantize.operator]})
    with raises_saying(anyshape.ArchiveError, "prim::dequantize"):
        anyshape.load(path)


def test_a_file_whose_scales_do_not_fit_is_refused(saved, no_grad):
    def swap(_, program):
        arguments = node(program, "prim::dequantize")["args"]
        arguments["scales"] = arguments["equalizer"]

    path = saved(nn.Linear(32, 48), [torch.randn(4, 32)], precision="int8")
    with raises_saying(anyshape.ArchiveError, "the arguments of prim::dequantize do not fit"):
        anyshape.load(edited(path, swap))


def test_an_unknown_precision_is_refused_and_a_useless_one_is_reported():
    with raises_saying(anyshape.ArgumentError, "precision must be one of 'int16', 'int8', 'int4' or None, not 8"):
        anyshape.compile(torch.relu, precision=8)
    (fast := anyshape.compile(torch.relu, precision="int8"))(torch.ones(3))
    assert "narrows nothing" in remarks_of(fast)


@torch.no_grad()
def test_a_weight_that_a_convolution_makes_is_narrowed_in_a_file(reloaded):
    code, widen, x = torch.randn(1, 16, 8, 8), nn.Conv2d(16, 32, 3, padding=1), torch.randn(5, 64)

    def layer(x):
        return functional.linear(x, widen(code).reshape(32, 64))

    least, most = ERRORS["int8"]
    assert least < relative_error(reloaded(layer, (x,), precision="int8")(x), layer(x)) < most
