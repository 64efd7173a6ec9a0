"""Python that looks at a tensor's values, in the ways that still compile."""

import functools
import logging
from types import SimpleNamespace

import pytest
import torch
from support import assert_close, assert_follows_eager, runs_in_python
from torch import nn
from torch.nn import functional

import anyshape

# pytest rewrites the assertions of a test module.
DEMANDS = """
def asserts(x):
    kept = x[x > 0]
    assert len(kept) and not x.isnan().any(), "nothing is left"
    assert kept.shape == x[x > 1].shape
    return kept.max() if len(kept) > 0 else None

def raises(x):
    if x.max().item() >= 9:
        raise IndexError(f"the largest is {x.max()}, which is too large")
    if not (x < 5).all():
        raise ValueError("some are large")
    return x * 2

def does_more(x):
    if x.sum() > 0:
        x = x + 1
        raise ValueError
    return x
"""
exec(DEMANDS, functions := {})


@pytest.mark.parametrize(
    ("name", "values", "error", "mention"),
    [
        ("asserts", [-1.0, -2.0], AssertionError, "nothing is left"),
        ("asserts", [3.0, torch.nan], AssertionError, "nothing is left"),
        ("asserts", [3.0, 0.5], AssertionError, "^(\\n|$)"),
        ("raises", [9.0], IndexError, "too large"),
        ("raises", [0.0, 6.0], ValueError, "some are large"),
    ],
)
def test_a_test_that_only_raises_is_a_check(name, values, error, mention):
    fast, good = anyshape.compile(functions[name]), torch.tensor([2.0, -1.0, 3.0])
    for _ in range(2):
        with pytest.raises(error, match=mention):
            fast(torch.tensor(values))
        assert_close(fast(good), functions[name](good))
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


def test_a_distribution_validates_its_parameters():
    calls = [(torch.rand(3) + 1,), (torch.tensor([1.0, -1.0]),), (torch.rand(5) + 1,)]
    assert_follows_eager(lambda x: torch.distributions.Normal(x, x).log_prob(x * 2), calls)


def test_any_other_branch_is_speculated_and_under_strict_points_to_cond():
    with pytest.raises(anyshape.DataDependentError, match=r'torch\.cond.*backend="anyshape"'):
        anyshape.compile(functions["does_more"], strict=True)(-torch.ones(2))
    fast = anyshape.compile(functions["does_more"])
    assert_close(fast(-torch.ones(2)), -torch.ones(2))
    with pytest.raises(ValueError):
        fast(torch.ones(2))
    assert fast.eager_calls == 0


class Settings(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
        self.register_buffer("chosen", torch.tensor(1))
        self.register_buffer("step", torch.tensor(4))

    def forward(self, x):
        x = self.layers[self.chosen].to(x.dtype)(x)
        return x if torch.ceil(x.shape[0] / self.step) > 1 else -x


@pytest.mark.filterwarnings("ignore:anyshape runs")
def test_python_may_follow_what_weights_and_sizes_decide():
    model = Settings()
    fast = assert_follows_eager(model, [(torch.randn(n, 2),) for n in (9, 5, 30)])
    with torch.no_grad():
        for change in lambda: None, lambda: model.chosen.fill_(0):
            change()
            for n in 2, 3, 7:
                assert_close(fast(x := torch.randn(n, 2)), model(x))


def test_a_module_cannot_be_converted_inside_compiled_code():
    layer = nn.Linear(2, 2)
    with pytest.raises(anyshape.UnsupportedError, match="converting or moving a module"):
        anyshape.compile(lambda x: layer.double()(x), strict=True)(x := torch.ones(2).double())
    assert layer.weight.dtype is torch.float32
    with runs_in_python("converting or moving a module"):
        assert_close(anyshape.compile(lambda x: layer.double()(x))(x), layer(x))


def windows(x):
    turned = functional.pad((x * 2).transpose(0, 1)[1:], (0, 1)) if x.ndim == 2 else (x * 2).transpose(0, 1)[1:, :, 0]
    outer, inner = turned.stride()
    return turned.as_strided((len(turned), turned.shape[1] - 1, 2), (outer, inner, turned.stride(-1))), outer


@pytest.mark.parametrize("more", [(), (3,)])
def test_windows_are_cut_by_the_strides_of_eager_code(more):
    assert_follows_eager(windows, [(torch.randn(*shape, *more),) for shape in [(4, 3), (7, 5), (3, 9)]])


def test_a_write_through_strides_runs_uncompiled():
    def function(x):
        x = x + 1
        x.as_strided((2,), (2 * x.stride(0),)).zero_()
        return x

    with pytest.warns(RuntimeWarning, match="uncompiled"):
        assert anyshape.compile(function)(torch.ones(3)).tolist() == [0, 2, 0]


def test_arithmetic_on_sizes_stays_symbolic_inside_tensors():
    def function(x):
        count = torch.div(len(x), 4, rounding_mode="trunc") + torch.tensor(len(x)) // 8 - 1
        return x[: count * 2] if count.item() < 99 else None

    fast = assert_follows_eager(function, [(torch.randn(n),) for n in (9, 2, 30)])
    assert "read_numbers" not in str(fast.programs[0].graph)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.xfail(torch.__version__ < "2.13", reason="in 2.11, its numel() needs fixed sizes", raises=RuntimeError)
def test_torchscript_runs_inside_compiled_code():
    unit = torch.jit.CompilationUnit(
        "def gate(x): return x * x.sigmoid()\ndef mean(x): return x / x.size(0) / x.numel()\n"
    )
    calls = [(torch.randn(n, 2),) for n in (3, 5)]
    assert_follows_eager(lambda x: unit.gate(x), calls)
    assert_follows_eager(lambda x: unit.mean(x), calls, 2)


def test_a_cache_of_the_users_keeps_no_tensor_without_data():
    table = functools.lru_cache(lambda n: torch.ones(n, n).tril())

    def function(x):
        return x @ table(3) @ table(len(x))

    assert_close(anyshape.compile(function)(x := torch.randn(3, 3)), function(x))


def test_code_that_prints_sizes_runs_in_python(capsys):
    fast = anyshape.compile(lambda x: print(x.shape, f"{len(x):03d}", len(x[x > 0])))
    with runs_in_python("print"):
        fast(torch.ones(3)), fast(-torch.ones(5))
    assert capsys.readouterr().out == "torch.Size([3]) 003 3\ntorch.Size([5]) 005 0\n"


def test_a_size_in_a_log_costs_no_program_but_one_in_a_result_does(caplog):
    def function(x):
        logging.getLogger(__name__).warning(f"{x.shape} {len(x):03d} {len(x[x > 0])}")
        logging.getLogger(__name__).warning(f"padding from {len(x)}")
        return x + 1

    fast = anyshape.compile(function)
    assert [len(fast(torch.ones(n))) for n in (3, 5)] == [3, 5]
    assert caplog.messages == ["torch.Size([3]) 003 ?", "padding from 3"]
    assert (len(fast.programs), fast.eager_calls) == (1, 0)
    log = SimpleNamespace(info=str.upper)
    assert_follows_eager(lambda x: (x, log.info(f"{len(x)}x")), [(torch.ones(3),), (torch.ones(5),)], 2)
