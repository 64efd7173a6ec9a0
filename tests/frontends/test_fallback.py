"""An operator that we lack is run by PyTorch in the middle of the program."""

import pytest
import torch
from frontends.cases import NOT_EMPTY, assert_cases_match
from frontends.torch_cases import NAMESPACE, inputs
from support import assert_close, lines, runs_in_python

import anyshape

pytestmark = pytest.mark.filterwarnings("ignore:anyshape lets PyTorch run")


@torch.library.custom_op("long_tail::positives", mutates_args=())
def positives(x: torch.Tensor, scale: float, skip: int) -> tuple[torch.Tensor, int]:
    kept = x[x > 0][skip:] * scale
    return kept, len(kept)


@torch.library.custom_op("long_tail::accumulate", mutates_args=("totals",))
def accumulate(totals: list[torch.Tensor], x: torch.Tensor) -> None:
    for total in totals:
        total.add_(x).add_(x)


@torch.library.custom_op("long_tail::rows", mutates_args=())
def rows(x: torch.Tensor) -> list[torch.Tensor]:
    return [row.clone() for row in x]


@torch.library.custom_op("long_tail::square", mutates_args=())
def matrix_square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


LIBRARY = torch.library.Library("long_tail", "FRAGMENT")
LIBRARY.define("sly(Tensor x) -> Tensor")
LIBRARY.impl("sly", lambda x: x.add_(1).clone(), "CPU")
LIBRARY.define("mixed(Tensor x) -> Tensor")
LIBRARY.impl("mixed", lambda x: torch.special.airy_ai(x * 2) + 1, "CompositeImplicitAutograd")

FAMILIES = {
    "results and arguments": """
        torch.special.airy_ai(x * 2) + y, torch.special.chebyshev_polynomial_t(x.tanh(), x.shape[1] % 3)
        g = x.mT @ x + torch.eye(4); torch.linalg.slogdet(g), torch.linalg.eigvalsh(g, "U"), g.det() > 0
        torch._foreach_erfc([x, a]), torch.histogram(x, x.shape[1] + 1, range=(-1.0, x.shape[0] / 2))
    """,
    "writes": """
        t = x.abs(); t[:, -1].igamma_(P); t
        t = torch.empty_like(x); torch.special.airy_ai(x, out=t) is t, t
        t = torch.empty(0); torch.special.airy_ai(x, out=t); t + y
        t = torch.empty_like(d[0]); torch.sum(x, 0, out=t); t
        t = [x * 1, a * 1]; torch._foreach_add_(t, 2); t
    """,
    "complex numbers": """
        torch.fft.fftn(x, dim=(1, 2)).real, torch.fft.rfft(x).abs() ** 2, torch.fft.irfft(torch.fft.rfft(x)[..., :2])
        c = torch.complex(x, y); torch.view_as_real((c.conj() + 1j).exp().T.sum(0)), (c * d).imag
    """,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_one_program_matches_eager_at_every_size(family):
    assert_cases_match(lines(FAMILIES[family]), inputs, NAMESPACE, NOT_EMPTY, native=False)


def test_out_forms_and_reshapes_in_place_are_native_where_the_pure_operator_is():
    cases = """
        t = torch.zeros_like(x); torch.mul(x[:, 0], 2, out=t[:, -1]); t
        t, u = torch.empty(0), torch.empty(0, dtype=torch.int64); torch.max(x, 1, out=(t, u)); t, u
        t = torch.empty(0, dtype=torch.int16); torch.arange(x.shape[1], out=t); t
        t = x * 1; u = t[:]; u.unsqueeze_(0).transpose_(1, 2).squeeze_(0).add_(1); t, u
        c = torch.view_as_complex(x.unflatten(2, (2, 2))) * torch.polar(P[:2], a[..., None]); torch.view_as_real(c)
        c = torch.complex(x, y).transpose(0, 1).unsqueeze(-1)[..., 1:, 0].clone() * 2; c.abs(), c.reshape(-1).imag
    """
    assert_cases_match(lines(cases), inputs, NAMESPACE, NOT_EMPTY)


def test_a_complex_result_is_complex():
    x = torch.randn(3, 6)
    torch.testing.assert_close(anyshape.compile(lambda x: torch.fft.fft(x * 2))(x), torch.fft.fft(x * 2))


def test_a_library_operator_gives_tensors_and_sizes_that_follow_the_data():
    def function(x, scale, skip):
        kept, count = positives(x - 1, scale, skip)
        return kept.exp(), torch.ones(count), torch.ops.long_tail.mixed(x)

    fast = anyshape.compile(function)
    for length, scale, skip in (9, 0.5, 1), (1, 2.0, 0), (0, 1.0, 0), (40, -1.0, 3):
        x = torch.arange(float(length))
        assert_close(fast(x, scale, skip), function(x, scale, skip))
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


def test_a_library_operator_writes_once_to_arguments_and_their_views():
    fast = anyshape.compile(lambda one, other, x: accumulate([one, other[1]], x))
    for length in 3, 5:
        one, other = torch.zeros(length), torch.zeros(2, length)
        fast(one, other, torch.ones(length))
        assert (one.tolist(), other.tolist()) == ([2] * length, [[0] * length, [2] * length])
    assert fast.eager_calls == 0


def uncompiled_like_eager(function, *calls, reason):
    fast = anyshape.compile(function)
    with pytest.warns(RuntimeWarning, match=reason):
        for x in calls:
            assert_close(fast(x), function(x))


def test_a_written_argument_that_another_overlaps_runs_uncompiled():
    def function(x):
        y = x + 1
        accumulate([y], y)
        return y

    uncompiled_like_eager(function, torch.ones(2), reason="may share")


def test_a_write_through_a_view_that_pytorch_made_runs_uncompiled():
    def function(x):
        y = x + 1
        y.view(torch.int16).zero_()
        return y

    uncompiled_like_eager(function, torch.ones(2), reason="reaches another tensor")


def test_code_that_catches_a_fallbacks_error_runs_uncompiled_when_it_raises():
    def function(x):
        try:
            return torch.linalg.cholesky(x)
        except torch.linalg.LinAlgError:
            return x * 0

    fast = anyshape.compile(function)
    with runs_in_python("linalg.cholesky"):
        for x in -torch.eye(2), torch.eye(2), -torch.eye(2), torch.eye(2):
            assert_close(fast(x), function(x))
    assert (len(fast.programs), fast.eager_calls) == (1, 2)


def test_pytorchs_error_reaches_the_caller_and_the_next_call_works():
    fast = anyshape.compile(lambda x: torch.linalg.cholesky(x * 4))
    for _ in range(2):
        with pytest.raises(torch.linalg.LinAlgError, match="positive-definite"):
            fast(-torch.eye(2))
        assert_close(fast(torch.eye(3)), torch.eye(3) * 2)


def test_another_number_of_results_bails_out():
    fast = anyshape.compile(lambda x: [row + 1 for row in rows(x)])
    for count in 2, 2, 3, 3:
        assert_close(fast(torch.zeros(count, 2)), [torch.ones(2)] * count)
    assert fast.eager_calls == 1


def test_a_write_that_the_schema_hides_is_refused():
    with pytest.raises(anyshape.UnsupportedError, match="schema does not say so"):
        anyshape.compile(lambda x: torch.ops.long_tail.sly(x), strict=True)(torch.ones(2))
    with runs_in_python("schema does not say so"):
        result = anyshape.compile(lambda x: torch.ops.long_tail.sly(x))(x := torch.ones(2))
    assert (result.tolist(), x.tolist()) == ([2, 2], [2, 2])


def test_autocast_inside_the_function_reaches_the_operator():
    def function(x):
        with torch.autocast("cpu"):
            narrow = matrix_square(x)
        return narrow, matrix_square(x)

    fast = anyshape.compile(function)
    for x in torch.randn(3, 3), torch.randn(4, 4):
        assert_close(fast(x), function(x))
    assert fast.eager_calls == 0


def test_a_random_fallback_draws_what_eager_draws_from_the_first_call_on():
    fast, rates = anyshape.compile(lambda x: torch.poisson(x + 1)), torch.full((50,), 9.0)
    torch.manual_seed(3)
    expected = [torch.poisson(rates + 1) for _ in range(2)]
    torch.manual_seed(3)
    assert_close([fast(rates) for _ in range(2)], expected)


@pytest.mark.parametrize("key", ["CPU", "CompositeImplicitAutograd"])
def test_an_operator_of_ours_takes_torch_tensors_compiled_or_not(define, key):
    shift = define("long_tail::shift(Tensor(a!) total, Tensor x, SymInt by) -> (Tensor, Tensor)")
    shift.register(key, lambda total, x, by: (x + by, total.add_(x.sum()) * 2))
    fast = anyshape.compile(lambda total, x: shift(total, x.exp(), len(x)))
    for call, length in (fast, 3), (fast, 5), (fast.__wrapped__, 4):
        total = torch.tensor(1.0)
        first, second = call(total, torch.zeros(length))
        assert isinstance(first, torch.Tensor)
        assert (first.tolist(), second.item(), total.item()) == ([length + 1] * length, 2 * length + 2, length + 1)
    assert (len(fast.programs), fast.eager_calls, fast.fallbacks) == (1, 0, [])


def test_a_fallback_is_listed_and_warned_of_once_at_its_line():
    def function(x):
        return torch.special.airy_ai(torch.special.airy_ai(x) * 2)

    fast = anyshape.compile(function)
    with pytest.warns(RuntimeWarning, match="aten::special_airy_ai") as caught:
        for shape in (2,), (5,), (2, 3):
            assert_close(fast(torch.ones(shape)), function(torch.ones(shape)))
    assert [(one.filename, one.lineno) for one in caught] == [(__file__, function.__code__.co_firstlineno + 1)]
    assert fast.fallbacks == ["aten::special_airy_ai"]
    assert "fallbacks     aten::special_airy_ai" in str(fast.explain())
