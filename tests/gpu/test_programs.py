"""Whole programs on a GPU: the shape cases, models, failures, weights that change, and saved files."""

import copy
import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from capture.shape_cases import CASES
from gpu.placing import CUDA, HAS_GPU, SLOW_TO_SIMULATE, needs_simulator, placed
from support import assert_close, relative_error
from torch import nn
from typer.testing import CliRunner

import anyshape
from anyshape.backends.cuda import toolchain
from anyshape.cli.main import app
from anyshape.frontends.torch import storages


@pytest.mark.filterwarnings("ignore:var_mean")
@pytest.mark.parametrize("name", [pytest.param(x, marks=SLOW_TO_SIMULATE * (at % 2)) for at, x in enumerate(CASES)])
def test_a_program_whose_shapes_change(name, gpu):
    """Eager runs on the CPU, where a bad index is an ordinary error."""
    build, programs = CASES[name]
    function, calls = build()
    torch.manual_seed(0)
    twin = build()[0]
    for cell in getattr(twin, "__closure__", None) or ():
        if isinstance(cell.cell_contents, torch.Tensor | nn.Module):
            cell.cell_contents = placed(cell.cell_contents)
    fast = anyshape.compile(placed(twin))
    for args in calls:
        theirs, ours = copy.deepcopy(args), placed(copy.deepcopy(args))
        try:
            with torch.no_grad():
                expected = function(*theirs)
        except (RuntimeError, IndexError, ValueError) as error:
            with pytest.raises(type(error)), torch.no_grad(), torch.device(CUDA):
                fast(*ours)
            continue
        with torch.no_grad(), torch.device(CUDA):
            assert_close(fast(*ours), expected)
        assert_close(ours, theirs)
    assert len(fast.programs) <= programs and (fast.fallbacks, fast.eager_calls) == ([], 0)


def text(batch, length):
    mask = (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).long()
    return {"input_ids": torch.randint(0, 100, (batch, length)), "attention_mask": mask}


def bert():
    sizes = {} if HAS_GPU else {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "vocab_size": 100}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **sizes))
    return model, [text(2, 9), text(1, 2), text(3, 70), *[text(32, 256)] * HAS_GPU]


def llama():
    width = 1024 if HAS_GPU else 64
    config = transformers.LlamaConfig(
        vocab_size=100, hidden_size=width, intermediate_size=2 * width, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    return transformers.LlamaModel(config), [text(2, 9), text(1, 2), text(2, 70), *[text(4, 600)] * HAS_GPU]


def resnet():
    width = 64 if HAS_GPU else 8
    config = transformers.ResNetConfig(depths=[1, 1], embedding_size=width, hidden_sizes=[width, 2 * width])
    model = transformers.ResNetModel(config)
    shapes = [(1, 3, 16, 20), (2, 3, 21, 17), *[(4, 3, 224, 224)] * HAS_GPU]
    return model, [{"pixel_values": torch.randn(shape)} for shape in shapes]


PRECISIONS = [
    pytest.param(torch.float16, 3e-3, id="half"),
    pytest.param(torch.bfloat16, 2e-2, id="bfloat16", marks=SLOW_TO_SIMULATE),
    pytest.param(torch.float32, 1e-5, id="float32", marks=SLOW_TO_SIMULATE),
]


@pytest.mark.parametrize("build", [bert, llama, resnet])
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_a_model_matches_eager(build, dtype, tolerance, gpu):
    """Eager runs in float64, on the same rounded weights."""
    model, calls = build()
    fast, exact = anyshape.compile(placed(model.to(dtype).eval())), model.double().to("cuda" if HAS_GPU else "cpu")
    for call in calls:
        ours = {name: x.to(dtype) if x.is_floating_point() else x for name, x in call.items()}
        theirs = {name: (x.double() if x.is_floating_point() else x).to(exact.device) for name, x in ours.items()}
        with torch.no_grad():
            actual, expected = fast(**placed(ours)).last_hidden_state, exact(**theirs).last_hidden_state
        assert actual.dtype is dtype and actual.is_cuda and relative_error(actual, expected) < tolerance
    assert (len(fast.programs), fast.fallbacks, fast.eager_calls) == (1, [], 0)


def test_a_bad_index_raises_the_first_error_and_the_next_call_works(gpu):
    fast = anyshape.compile(lambda table, ids, divisor: (table[ids], ids // divisor, table[table > 1]))
    table, ids = torch.arange(5.0), torch.tensor([4, 0] * 2000)
    for bad_table, bad_ids, failing_value in (
        (table, ids.index_fill(0, ids[:1] * 900, 10**12), 10**12),
        (table[:0], ids, 4),
    ):
        with pytest.raises(IndexError, match=f"index {failing_value} is out of range"):
            fast(*placed((bad_table, bad_ids, ids * 0)))
    with pytest.raises(ZeroDivisionError):
        fast(*placed((table, ids, ids)))
    assert_close(fast(*placed((table, ids, ids + 1)))[0], table[ids])


def test_too_little_memory_is_an_error_and_the_next_call_works(gpu):
    fast, x = anyshape.compile(lambda x, n: x.expand(n, n) * 2), placed(torch.ones(1))
    for size in 2**20, 2**40:
        with pytest.raises(MemoryError, match="more memory than can be allocated on cuda:0"):
            fast(x, size)
    assert_close(fast(x, 3), torch.full((3, 3), 2.0))


@needs_simulator
def test_the_host_waits_only_for_checks_and_for_sizes_that_the_data_decides(gpu):
    x, ids = anyshape.randn(5, 3, device="cuda"), anyshape.tensor([1, 2], device="cuda")
    for function, waits in [
        (lambda x, ids: (x.softmax(0) @ x.T).sum(), 0),
        (lambda x, ids: x[ids].T[ids] + x[ids + 1].sum(), 1),
        (lambda x, ids: x.sum() * (x > 0).sum().item(), 1),
    ]:
        fast = anyshape.compile(function)
        fast(x, ids)
        before, blocks = gpu.waits, len(gpu.blocks)
        fast(x, ids)
        assert (gpu.waits - before, len(gpu.blocks)) == (waits, blocks)


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.other = nn.Linear(8, 16), nn.Linear(8, 24)

    def forward(self, x):
        return self.one(x).sum(-1) * self.other(x).amax(-1)


@pytest.mark.parametrize("is_marked", [False, True])
def test_a_changed_weight_shows_in_the_next_call(gpu, is_marked, monkeypatch):
    monkeypatch.setattr(storages, "is_private", lambda storage: is_marked)  # The simulator's memory is not PyTorch's.
    model, x = placed(Projections()), placed(torch.randn(3, 8))
    fast = anyshape.compile(model)
    changes = [
        lambda: None,
        lambda: model.one.weight[1, 2].add_(1),
        lambda: model.other.weight.data.mul_(2),
        lambda: model.other.weight.data[1, 2].add_(1),
        lambda: setattr(model.one, "bias", None),
        lambda: setattr(model.other, "weight", nn.Parameter(model.other.weight * 3)),
        lambda: setattr(model.one, "bias", nn.Parameter(model.other.bias[:16] + 1)),
        lambda: model.load_state_dict(Projections().state_dict()),
    ]
    with torch.no_grad():
        for change in changes:
            change()
            for _ in range(3):  # From the third on, a call launches before it compares.
                assert_close(fast(x), model(x))
    assert sum(type(step.kernel).__name__ == "MatmulKernel" for step in fast.programs[0].schedule.launches) == 1


def test_a_launch_with_a_stale_table_raises_nothing(gpu):
    table = placed(nn.Embedding(3, 2))
    fast, ids = anyshape.compile(table), placed(torch.tensor([2]))
    with torch.no_grad():
        for _ in range(3):
            fast(ids)
        table.weight = nn.Parameter(placed(torch.randn(9, 2)))
        assert_close(fast(ids * 4), table(ids * 4))


def test_a_write_that_no_counter_saw_is_found_on_the_gpu(gpu):
    weight = anyshape.ones(40, device="cuda")
    fast = anyshape.compile(lambda x: x * weight.exp())
    assert_close(fast(weight * 2), np.full(40, 2 * np.e, np.float32))
    weight._resident.write(np.zeros(40, np.float32))
    assert_close(fast(weight + 2), np.full(40, 2, np.float32))


def test_calls_on_many_threads_keep_their_own_results_and_errors(gpu):
    table = placed(torch.arange(50.0))
    fast = anyshape.compile(lambda ids: table[ids].cumsum(0)[-1])

    def call(count):
        try:
            return fast(placed(torch.arange(count))).item()
        except IndexError:
            return None

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(40, 60))) == [n * (n - 1) / 2 if n <= 50 else None for n in range(40, 60)]


def test_a_report_times_each_kernel(gpu):
    fast = anyshape.compile(lambda x: (x @ x.T).softmax(-1))
    with fast.profiling():
        fast(placed(torch.randn(4, 5)))
    assert all(fast.programs[0].profile.nanoseconds) and fast.programs[0].profile.calls == 1


def test_cached_code_needs_no_compiler(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("ANYSHAPE_CACHE_MB", "64")
    monkeypatch.setenv("ANYSHAPE_CACHE_DIR", str(tmp_path))
    x = torch.randn(3, 5)
    for _ in range(2):
        assert_close(anyshape.compile(lambda x: (x * 1.234).softmax(-1))(placed(x)), (x * 1.234).softmax(-1))
        gc.collect()
        monkeypatch.setattr(toolchain, "compile_function", None)


class Counting(Projections):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(8))

    def forward(self, x):
        self.seen += x.sum(0)
        return super().forward(x + self.seen)


def test_a_saved_file_runs_on_either_device_and_answers_where_it_was_asked(gpu, tmp_path):
    model, x, path = Counting(), torch.randn(3, 8), tmp_path / "model.anyshape"
    fast = anyshape.compile(placed(copy.deepcopy(model)))
    with torch.no_grad():
        fast(placed(x)), model(x)
        anyshape.save(fast, path)
        assert_close(anyshape.load(path)(x), copy.deepcopy(model)(x))
        loaded = anyshape.load(path, device="cuda")
        for given in x.numpy(), x, placed(x), anyshape.tensor(x), anyshape.tensor(x, device="cuda"):
            result = loaded(given)
            assert (type(result), str(result.device)) == (type(given), str(given.device))
            assert_close(result, model(x))
        assert_close(pickle.loads(pickle.dumps(loaded))(x), model(x))
    with pytest.raises(anyshape.DeviceError, match=r'loaded for cpu, and got a tensor on cuda:0(?s:.*)device="cuda:0"'):
        anyshape.load(path)(anyshape.tensor(x, device="cuda"))


def test_the_command_runs_a_file_on_the_gpu(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (fast := anyshape.compile(lambda x: x * 2))(x := np.arange(3.0))
    anyshape.save(fast, "file")
    np.savez("in.npz", x=x)
    for device, code in ("cuda", 0), ("cuda:99", 1):
        assert CliRunner().invoke(app, ["run", "file", "in.npz", "-o", "out.npz", "--device", device]).exit_code == code
    assert_close(list(np.load("out.npz").values()), [x * 2])


def test_a_loaded_file_runs_on_the_gpu_without_pytorch(gpu, run_python, tmp_path):
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    with torch.no_grad():
        (fast := anyshape.compile(layer))(x)
    anyshape.save(fast, tmp_path / "layer")
    code = f"""
import sys
sys.modules["torch"] = None
sys.path.append({os.path.dirname(os.path.dirname(__file__))!r})
if {not HAS_GPU}:
    from gpu.simulator import Simulator
    Simulator().install()
import anyshape
print(*anyshape.load({str(tmp_path / "layer")!r}, device="cuda")({x.tolist()}).ravel())
"""
    assert_close(np.array(run_python(code).split(), np.float32), layer(x).flatten())


def test_without_a_gpu_the_error_says_so(run_python, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = """
import anyshape
try:
    anyshape.zeros(2, device="cuda")
except anyshape.DeviceError as error:
    print(error)
"""
    message = run_python(code)
    assert ("no NVIDIA driver" in message or "finds no GPU" in message) and "use the cpu" in message
