"""Recurrent layers and cells: one program gives eager's result at every length and batch size."""

from functools import partial

import pytest
import torch
from support import assert_close, assert_follows_eager, assert_matches_eager
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import anyshape

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

SIZES = [(1, 1), (7, 2), (1, 3), (4, 4), (23, 1), (3, 0), (2, 9)]  # Length and batch.
LAYERS = {"lstm": nn.LSTM, "gru": nn.GRU, "tanh": nn.RNN, "relu": partial(nn.RNN, nonlinearity="relu")}
CELLS = {"lstm": nn.LSTMCell, "gru": nn.GRUCell, "tanh": nn.RNNCell, "relu": partial(nn.RNNCell, nonlinearity="relu")}


def state_for(layer, *batch):
    count = layer.num_layers * (1 + layer.bidirectional)
    hidden = torch.randn(count, *batch, layer.proj_size or layer.hidden_size)
    return (hidden, torch.randn(count, *batch, layer.hidden_size)) if isinstance(layer, nn.LSTM) else hidden


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_starts_from_zeros(kind):
    assert_matches_eager(LAYERS[kind](5, 6), [(torch.randn(n, b, 5),) for n, b in SIZES])


@pytest.mark.parametrize("kind", LAYERS)
def test_stacked_layers_run_both_ways_from_a_given_state(kind):
    layer = LAYERS[kind](5, 19, num_layers=2, bias=kind == "gru", batch_first=True, bidirectional=True, dropout=0.5)
    assert_matches_eager(layer.eval(), [(torch.randn(b, n, 5), state_for(layer, b)) for n, b in SIZES])


@pytest.mark.parametrize("bias", [True, False])
def test_an_lstm_projects_its_hidden_state(bias):
    layer = nn.LSTM(5, 6, num_layers=2, bias=bias, bidirectional=bias, proj_size=3)
    assert_matches_eager(layer, [(torch.randn(n, b, 5), state_for(layer, b)) for n, b in SIZES])


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_sequence_needs_no_batch_axis(kind):
    layer = LAYERS[kind](5, 6, batch_first=kind == "gru")
    assert_matches_eager(lambda x, state: layer(x, layer(x, state)[1]), [
        (torch.randn(n, 5), state_for(layer)) for n in (3, 1, 8)
    ])  # fmt: skip


def test_doubles_keep_their_precision():
    assert_matches_eager(nn.LSTM(5, 6).double(), [(torch.randn(n, b, 5).double(),) for n, b in SIZES])


@pytest.mark.parametrize("kind", CELLS)
def test_a_cell_takes_any_batch_or_none(kind):
    cell, plain = CELLS[kind](5, 6), CELLS[kind](5, 6, bias=False)
    assert_matches_eager(
        lambda x, row: (plain(x, cell(x)), cell(row, plain(row))),
        [(torch.randn(b, 5), torch.randn(5)) for b in (1, 3, 0, 8)],
    )


def test_new_weights_are_seen():
    layer, x = nn.GRU(5, 6), torch.randn(4, 2, 5)
    fast = assert_matches_eager(layer, [(x,)])
    layer.reset_parameters()
    assert_close(fast(x), layer(x))
    assert len(fast.programs) == 1


@pytest.mark.parametrize(
    "bad",
    [
        (torch.ones(0, 2, 5), torch.ones(1, 2, 6)),
        (torch.ones(3, 2, 4), torch.ones(1, 2, 6)),
        (torch.ones(3, 2, 5), torch.ones(1, 1, 6)),
        (torch.ones(3, 2, 5), torch.ones(2, 2, 6)),
        (torch.ones(3, 2, 5), torch.ones(1, 2, 6).double()),
    ],
)
def test_what_eager_refuses_is_refused(bad):
    layer = nn.GRU(5, 6)
    fast = assert_matches_eager(layer, [(torch.ones(3, 2, 5), torch.ones(1, 2, 6))])
    for function in layer, fast:
        with pytest.raises(RuntimeError):
            function(*bad)


def test_a_cell_does_not_broadcast_its_state():
    cell = nn.RNNCell(5, 6)
    for function in cell, anyshape.compile(cell):
        with pytest.raises(RuntimeError):
            function(torch.ones(3, 5), torch.ones(1, 6))


LENGTHS = [[2, 4, 1], [1], [5, 5, 3, 6], [3, 0]]  # The last is refused.


@pytest.mark.parametrize("kind", ["lstm", pytest.param("gru", marks=pytest.mark.slow)])
def test_a_packed_sequence_skips_its_padding(kind):
    layer = LAYERS[kind](5, 6, num_layers=1 + (kind == "gru"), bidirectional=True)

    def encode(x, lengths, state):
        output, final = layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False), state)
        return pad_packed_sequence(output, True, -1.5, x.shape[1] if kind == "gru" else None), final

    states = (state_for(layer, len(n)) if kind == "gru" else None for n in LENGTHS)
    assert_follows_eager(encode, [(torch.randn(len(n), 7, 5), torch.tensor(n), next(states)) for n in LENGTHS])


def test_a_packed_sequence_may_be_an_argument_and_a_result():
    sequences = (pack_padded_sequence(torch.randn(6, len(n), 5), n, enforce_sorted=False) for n in LENGTHS[:-1])
    assert_matches_eager(nn.RNN(5, 6), [(packed,) for packed in sequences])


def test_lengths_must_be_sorted_and_exist():
    fast = anyshape.compile(lambda x, lengths: pack_padded_sequence(x, lengths).data, strict=True)
    for lengths, mention in ([1, 2], "decreasing"), ([4, 1], "not within"):
        with pytest.raises(RuntimeError, match=mention):
            fast(torch.ones(3, 2), torch.tensor(lengths))


@pytest.mark.parametrize("layer", [nn.LSTM(5, 6), nn.GRUCell(5, 6)])
def test_under_autocast_pytorch_runs_the_layer(layer, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # Its bfloat16 LSTM fails without AVX-512.
    fast = anyshape.compile(layer)
    with torch.autocast("cpu"), torch.no_grad():
        with pytest.warns(RuntimeWarning, match="PyTorch"):
            fast(torch.ones(2, 5))
        for length in 3, 7:
            x = torch.randn(length, 5)
            torch.testing.assert_close(fast(x), layer(x), rtol=0, atol=0)
    assert fast.fallbacks
