"""`check` is a fact while tracing, and a test at run time."""

import pytest
import torch
from support import assert_close, assert_gives_eagers_result, raises_saying, traces_of

import anyshape

both = pytest.mark.parametrize("check", [anyshape.check, torch._check], ids=["anyshape", "torch"])


@both
def test_a_check_on_data_decides_a_branch_and_is_tested_at_every_call(check):
    def function(t):
        u = t.sum().item()
        check(u >= 4)
        return torch.ones(u) if u > 2 else None

    fast = anyshape.compile(function)
    for total in 6, 9:
        assert_close(fast(torch.tensor([total - 1, 1])), torch.ones(total))
    with pytest.raises(RuntimeError, match=r"the check `u >= 4` failed\n +check\(u >= 4\)\n +u is 2") as caught:
        fast(torch.tensor([1, 1]))
    assert caught.value.at == (__file__, function.__code__.co_firstlineno + 2)
    assert len(fast.programs) == 1


def test_without_it_the_branch_is_speculated_or_an_error_that_suggests_it():
    def function(t):
        return t if t.sum().item() > 2 else -t

    with pytest.raises(anyshape.DataDependentError, match=r"anyshape.check\(t.sum\(\).item\(\) > 2\)") as caught:
        anyshape.compile(function, strict=True)(torch.tensor([3]))
    assert caught.value.at == (__file__, function.__code__.co_firstlineno + 1)
    fast = assert_gives_eagers_result(function, torch.tensor([3]), eager_calls=0)
    assert (fast(torch.tensor([2])).tolist(), fast.eager_calls) == ([-2], 0)


@both
def test_a_check_on_a_backed_size_is_a_requirement_and_no_guard(check):
    def function(x):
        check(x.shape[0] % 2 == 0)
        return x + 1 if x.shape[0] % 2 == 0 else None

    fast = anyshape.compile(function)
    fast(torch.ones(2))
    with pytest.raises(RuntimeError, match=r"x.shape\[0\] is 5"):
        fast(torch.ones(5))
    assert traces_of(fast) == 1


@both
def test_what_is_proved_costs_nothing_and_what_is_refuted_fails_to_compile(check):
    fast = anyshape.compile(lambda x: check(len(x[x > 0]) <= len(x)) or x)
    fast(torch.ones(2))
    assert "require" not in str(fast.programs[0].graph)
    fast = anyshape.compile(lambda x: check(len(x[x > 0]) < 0) or x)
    with pytest.raises(RuntimeError, match="check failed"):
        fast(torch.ones(2))
    assert not fast.programs


def test_a_check_is_kept_when_nothing_uses_its_value():
    fast = anyshape.compile(lambda x, t: anyshape.check(t.item() != 3) or x + 1)
    fast(torch.ones(2), torch.tensor(2))
    with pytest.raises(anyshape.ShapeError):
        fast(torch.ones(2), torch.tensor(3))


@pytest.mark.parametrize(("strict", "writes"), [(True, 1), (False, 2)])
def test_a_failed_check_leaves_eagers_writes_or_none_if_strict(strict, writes):
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x, t):
            self.calls += 1
            x.mul_(2)
            anyshape.check(t.max().item() < len(x))
            return x

    fast, x = anyshape.compile(Counting(), strict=strict), torch.ones(3)
    fast(x, torch.tensor([2]))
    with pytest.raises(RuntimeError, match=r"x.shape\[0\] is 3\n +t.max\(\).item\(\) is 7"):
        fast(x, torch.tensor([7]))
    assert (x.tolist(), fast.calls.item()) == ([2**writes] * 3, writes)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: anyshape.check((u := t.item()) < len(x), f"{{{u:03d}}} of {len(x)}"),
        lambda x, t: anyshape.check((u := t.item()) < len(x), lambda: f"{{{u:03d}}} of {len(x)}"),
        lambda x, t: torch._check((u := t.item()) < len(x), lambda: f"{{{u:03d}}} of {len(x)}"),
    ],
)
def test_a_message_shows_the_numbers_of_the_call_that_fails(function):
    fast = anyshape.compile(function)
    fast(torch.ones(2), torch.tensor(1))
    with pytest.raises(RuntimeError, match=r": \{007\} of 5"):
        fast(torch.ones(5), torch.tensor(7))
    assert len(fast.programs) == 1


@pytest.mark.parametrize(("check", "error"), [(torch._check_index, IndexError), (torch._check_value, ValueError)])
def test_pytorchs_other_checks_raise_their_own_errors(check, error):
    fast = anyshape.compile(lambda t: check(t.item() > 0))
    fast(torch.tensor(1))
    with pytest.raises(error):
        fast(torch.tensor(0))


def test_tensors_and_floats_can_be_checked():
    fast = anyshape.compile(
        lambda x: anyshape.check(x.isfinite().all()) or anyshape.check(x.max().item() < 2.5) or x + 1
    )
    assert_close(fast(torch.ones(2)), torch.full((2,), 2.0))
    for bad, mention in (torch.nan, r" x.isfinite\(\).all\(\) is 0"), (3.0, r" x.max\(\).item\(\) is 3.0"):
        with pytest.raises(RuntimeError, match=mention):
            fast(torch.tensor([1, bad]))


def test_on_plain_values_it_simply_tests():
    assert anyshape.check(3 > 2) is None
    with raises_saying(anyshape.ShapeError, r"too \{small\}"):
        anyshape.check(1 > 2, "too {small}")
    with pytest.raises(TypeError, match="must be a bool"):
        anyshape.check(torch.ones(2) > 0)


def test_what_a_late_check_implies_is_not_trusted_before_it_runs():
    """The sum over `x` runs before the checks. Were its size taken to be 4096, it would read far past the end."""

    def function(x):
        u = (x.sum() > 0).long().item() * 0 + x.long().sum().item()
        anyshape.check(u >= 4096)
        anyshape.check(u <= 4096)
        anyshape.check(u == len(x))
        return x.sum()

    def late(x):
        u = x.long().sum().item()
        anyshape.check(len(x) <= 4096)
        anyshape.check(u >= 4096)
        anyshape.check(u == len(x))
        return x.sum()

    for fast in map(anyshape.compile, (function, late)):
        assert fast(torch.ones(4096)).item() == 4096
        assert any("x.shape[0]" in str(fact) for fact in fast.programs[0].graph.facts)
        with raises_saying(RuntimeError, "the check .* failed"):
            fast(torch.ones(3))
