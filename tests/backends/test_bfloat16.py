"""Products of bfloat16, which have a form of their own on AMX. Results are widened, so that every term shows."""

import pytest
import torch
import torch.nn.functional as F
from backends.test_matmul import whole

import anyshape
from anyshape.backends.cpu import bfloat16_matmul
from anyshape.backends.cpu.integers import amx
from anyshape.backends.llvm.target import current_target

pytestmark = pytest.mark.skipif(not current_target().multiplies_bfloat16, reason="needs AMX")


def narrow(*shape):
    return whole(*shape, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def finished(monkeypatch):
    """Lists the kernels that were given this form."""
    kernels, emit = [], bfloat16_matmul.BFloat16MatmulTasks.emit
    monkeypatch.setattr(bfloat16_matmul.BFloat16MatmulTasks, "emit", lambda *a: kernels.append(a[0]) or emit(*a))
    return kernels


def assert_exact(function, calls):
    fast = anyshape.compile(function)
    for call in calls:
        torch.testing.assert_close(fast(*call), function(*call), rtol=0, atol=0, equal_nan=True)
    assert len(fast.programs) == 1


@pytest.mark.parametrize("is_granted", [True, False])
def test_arguments_of_any_size_and_layout(is_granted, finished, monkeypatch):
    if not is_granted:
        monkeypatch.setattr(amx, "_TILE_DATA", 63)  # Linux knows no such feature.
        monkeypatch.setattr(amx, "_emit", lambda *_: None)
    sizes = [(2, 9, 9, 33), (1, 17, 31, 65), (3, 33, 129, 47), (1, 300, 1025, 70), (1, 16, 2100, 600), (1, 0, 9, 40)]
    calls = [(narrow(b, m, k), narrow(b, k, n)) for b, m, k, n in sizes]
    calls[1][0][0, 3, 30], calls[1][1][0, 30, 64], calls[1][1][0, 0, 0] = torch.inf, -torch.inf, torch.nan
    assert_exact(lambda x, y: (x.float() @ y.float(), (y.float().mT @ x.float().mT).relu()), calls)
    assert len(finished) == 2


def test_packed_weights_in_panels_of_each_width(finished):
    weights = [narrow(columns, depth) for depth, columns in [(33, 9), (64, 32), (45, 144), (1100, 75), (96, 640)]]
    calls = [(narrow(rows, 1100),) for rows in (9, 1, 16, 33, 257)]
    assert_exact(lambda x: [F.linear(x[:, : w.shape[1]].float(), w.float()) for w in weights], calls)
    assert len(finished) == len(weights)


def test_convolutions_in_either_layout(finished):
    first, second, third = narrow(40, 24, 1, 1) // 4, narrow(20, 40, 3, 3), narrow(48, 20, 5, 2)

    def convolve(x):
        hidden = F.conv2d(x.float(), first.float()).bfloat16().float()
        return F.conv2d(hidden, second.float(), padding=1), F.conv2d(hidden, third.float(), None, 2, 2, 1, 2)

    assert_exact(convolve, [(narrow(b, 24, h, w),) for b, h, w in [(2, 9, 11), (1, 1, 1), (5, 2, 3), (1, 30, 31)]])
    assert len(finished) == 3


def test_a_side_that_bfloat16_does_not_hold_keeps_its_precision(finished):
    weight = narrow(40, 50).float() + 2**-10
    assert_exact(
        lambda x, y: (x.float() @ weight, (x.float() + 2**-10) @ y.float()), [(narrow(20, 40), narrow(40, 50))]
    )
    assert not finished
