"""PyTorch's tensors on a GPU: devices, streams, autocast and fallbacks."""

import pytest
import torch
from gpu.placing import CUDA, needs_hardware
from support import assert_close, relative_error
from torch import nn

import anyshape

pytestmark = pytest.mark.usefixtures("gpu")


def test_results_live_where_eager_puts_them():
    def moves(x, host, ids):
        steps = torch.arange(x.shape[0], device=x.device) + torch.tensor([1.0], device=CUDA)
        y = x * host.sum() + host.cuda() + steps + torch.tensor([x.shape[0]], device=x.device)
        host.copy_(y)
        return y[ids], y.cpu() + 1, host.type_as(x), x.new_zeros(2), torch.ones(2), x.to("cpu", torch.float64), y[[0]]

    x, ours, ids = torch.randn(4, device=CUDA), torch.randn(4), torch.tensor([3, 0])
    theirs, fast = ours.clone(), anyshape.compile(moves)
    actual, expected = fast(x, ours, ids), moves(x, theirs, ids)
    assert [y.device for y in actual] == [y.device for y in expected] and fast.eager_calls == 0
    assert_close([*actual, ours], [*expected, theirs])


def test_a_model_may_move_between_calls_and_mixed_devices_are_named():
    model, x = nn.Linear(3, 2).requires_grad_(False), torch.randn(5, 3)
    fast = anyshape.compile(model, strict=True)  # The simulator lets eager code mix devices.
    for device, other in ("cpu", CUDA), (CUDA, "cpu"), ("cpu", CUDA):
        model.to(device)
        assert_close(fast(x.to(device)), model(x.to(device)))
        with pytest.raises(anyshape.DeviceError, match="linear got tensors on different devices"):
            fast(x.to(other))


@needs_hardware
def test_a_call_runs_on_the_current_stream():
    fast, stream = anyshape.compile(lambda x: (x + 1).sum()), torch.cuda.Stream()
    x = torch.zeros(1000, device=CUDA)
    fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        assert fast(x.fill_(1)).item() == 2000


@needs_hardware
def test_a_program_without_checks_can_be_captured_in_a_cuda_graph():
    fast, x, graph = anyshape.compile(lambda x: (x @ x).softmax(0)), torch.eye(8, device=CUDA), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        result = fast(x)
    x.normal_()
    graph.replay()
    assert_close(result, (x @ x).softmax(0))


def test_misaligned_and_strided_arguments():
    fast, whole = anyshape.compile(lambda x: x * 2), torch.randn(4100, device=CUDA).half()
    for x in whole[1:], whole[3::2], whole[:0]:
        assert_close(fast(x), x * 2)


def test_autocast(monkeypatch):
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 8)).cuda(), torch.randn(5, 64).cuda()
    fast = anyshape.compile(model)
    for dtype in torch.float16, torch.bfloat16, None:
        with torch.no_grad(), torch.autocast("cuda", dtype, enabled=dtype is not None):
            assert_close(fast(x), model(x))


@pytest.mark.filterwarnings("ignore:.*PyTorch")
def test_a_fallback_runs_on_the_gpu_with_its_generator():
    def noisy(x):
        return torch.linalg.inv(x + 1) + torch.poisson(x + 9)

    fast, x = anyshape.compile(noisy), torch.eye(3, device=CUDA)
    results = []
    for function in fast, fast, noisy:
        torch.manual_seed(1)
        results.append(function(x))
    assert_close(results[:2], results[2:] * 2)
    assert fast.fallbacks and results[0].is_cuda


def test_a_recurrent_layer():
    layer, x = nn.LSTM(5, 6).cuda(), torch.randn(7, 2, 5).cuda()
    with torch.no_grad():
        assert relative_error(anyshape.compile(layer)(x)[0], layer.cpu()(x.cpu())[0]) < 1e-5


@needs_hardware
def test_dlpack_passes_memory_both_ways():
    x = torch.zeros(3, 2, device=CUDA, dtype=torch.bfloat16)
    ours = anyshape.from_dlpack(x.T)
    ours[1] += 2
    assert x.tolist() == [[0, 2]] * 3 and torch.from_dlpack(ours * 2).sum().item() == 12
