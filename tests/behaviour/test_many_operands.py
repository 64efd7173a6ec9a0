"""Programs with many operands, arguments or steps: their results, and that the work to compile them is linear."""

import pytest
import torch
from behaviour.comparing import like_eager

import anyshape
from anyshape.backends.llvm import toolchain
from anyshape.shapes import ShapeEnvironment, ge, knowledge, symbol

MANY = 50  # More than a fused `cat` takes, and than one host function launches or tests.


@like_eager
def test_cat_of_ragged_pieces(compile):
    """Some pieces are empty, one comes twice, and the rows do not fill the last task."""
    f = compile(lambda *xs: torch.cat([*xs, xs[1]], 1) + 1)
    return [f(*(torch.randn(rows, (i + rows) % 7, 2) for i in range(MANY))) for rows in (19, 2, 0)]


@like_eager
def test_stack_of_results_and_views(compile):
    def f(x, y):
        pieces = [x > 0, y.T > 0, x[:1].expand_as(x) > 0] * 12
        return torch.stack(pieces, -1), torch.stack([x.half(), y.T.half()] * 17)

    f = compile(f)
    return [f(torch.randn(n, 5), torch.randn(5, n)) for n in (3, 17, 1)]


@like_eager
def test_cat_of_selected_rows_and_its_gradient(compile):
    x = torch.randn(9, 3, requires_grad=True)
    y = compile(lambda x: torch.cat([x[x[:, 0] > 0], x] * 17))(x)
    return y, torch.autograd.grad(y.square().sum(), x)


@like_eager
def test_long_sum_of_ints_that_overflows(compile):
    f = compile(lambda x, *numbers: x + sum(numbers) // 2**50)
    x = torch.zeros(2)
    return [f(x, *(step * i for i in range(2, MANY + 10))) for step in (1, -(2**45), 2**53)]


def test_a_report_shows_a_long_cat(tmp_path):
    f = anyshape.compile(lambda x: torch.cat([x] * MANY))
    f(torch.ones(2, 3))
    assert "pieces: b0, b0" in f.explain().to_html(tmp_path / "report.html").read_text()


def test_the_last_of_many_checks_gives_its_own_error():
    f = anyshape.compile(lambda *xs: torch.cat(xs), strict=True)
    pieces = [torch.ones(2, 3) for _ in range(2 * MANY)]
    f(*pieces)
    with pytest.raises(anyshape.ShapeError, match=r"2, 3.*2, 4"):
        f(*pieces[1:], torch.ones(2, 4))


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda *xs: torch.cat(xs), lambda i: torch.ones(2, 3)),
        (lambda *numbers: torch.ones(2) * sum(numbers), lambda i: i + 2),
    ],
    ids=["cat", "ints"],
)
def test_code_grows_with_the_arguments(function, argument, monkeypatch):
    monkeypatch.setenv("ANYSHAPE_CACHE_MB", "0")
    optimised, lines = toolchain._optimised, []
    monkeypatch.setattr(toolchain, "_optimised", lambda text, to: lines.append(text.count("\n")) or optimised(text, to))

    def lines_for(count):
        lines.clear()
        anyshape.compile(function, strict=True)(*map(argument, range(count)))
        return sum(lines)

    lines_for(2)  # This compiles what all programs share.
    assert lines_for(3 * MANY) <= 4 * lines_for(MANY)


def test_a_query_meets_only_the_facts_that_bear_on_it(monkeypatch):
    environment, lower_bound, proofs = ShapeEnvironment(), knowledge.lower_bound, []
    rows, *others = (environment.new_symbol(symbol("n"), 1000) for _ in range(MANY))
    monkeypatch.setattr(knowledge, "lower_bound", lambda *args: proofs.append(args) or lower_bound(*args))
    for step, other in enumerate(others):
        assert environment.assume(ge(rows, step + 1)) and environment.assume(ge(other, 2))
    assert environment.range_of(rows)[0] == len(others)
    assert len(proofs) <= 10 * MANY
