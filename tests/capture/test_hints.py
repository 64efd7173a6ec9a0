"""A hint chooses between forms of code. It never changes a result, a guard or a fact."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, variants_of

import anyshape
from anyshape.passes import optimise
from anyshape.schedule import schedule
from anyshape.shapes import evaluate

HUGE = 10**12
HINTS = [(None, None), (0, 0), (1, 1), (1, HUGE), (HUGE, 1), (HUGE, HUGE)]
SMALL = (7, 0, 1, 2, 15, 16, 17, 33)
LARGE = [(1, 200_003), (3, 5 << 14), (31, 65_537), (32, 65_537), (100_003, 3), (1025, 1031), (0, 70_000), (70_000, 0)]
SHAPES = [*itertools.product(SMALL, SMALL), *LARGE]

STEERED = {
    "sums": lambda x: (x.sum(), x.sum(0), x.sum(1), x[:, 1:].sum(), (x * x.sum(1, keepdim=True).sign()).T.sum(0)),
    "integers": lambda x: ((x.long() * (2**40 + 1)).sum(1), (x > 2).any(0), (x > -3).all(1), (x.int() * 2 + 1).prod(1)),
    "extremes": lambda x: (F.pad(x, (0, 1), value=-9).argmax(1), F.pad(x, (0, 0, 1, 0), value=9).amin(0)),
    "softmax": lambda x: ((x.double().softmax(1) * x.shape[1]).float(), x.double().log_softmax(0).float()),
    "norm": lambda x: F.layer_norm(x.double(), x.shape[1:]).float(),
    "broadcast": lambda x: x * x[:1].sum(0) + x[:, :1].sum(1, keepdim=True),
    "product": lambda x: ((x[:5] @ x[:40].T + 1).relu(), x[:, :40].T @ x[:, :3], x[:, None] @ x[:, :, None]),
}


def sample(*shape):
    """Whole numbers, whose sums are exact in any order."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(0)).float()


def hinted(x, hints, mark=anyshape.mark_dynamic):
    for axis, hint in enumerate(hints):
        mark(x, axis, hint_override=hint)
    return x


def graph_of(function, *arguments):
    fast = anyshape.compile(function)
    fast(*arguments)
    (program,) = fast.programs
    return program.graph


def kernels_of(function, *arguments):
    return [launch.kernel for launch in schedule(optimise(graph_of(function, *arguments))).launches]


@pytest.mark.parametrize(
    ("name", "hints"),
    [
        pytest.param(name, hints, id=f"{name} {hints}", marks=[pytest.mark.slow] * ((row + column) % 2))
        for row, name in enumerate(STEERED)
        for column, hints in enumerate(HINTS)
    ],
)
def test_one_program_is_right_at_every_size_whatever_the_hint(name, hints):
    fast = anyshape.compile(STEERED[name])
    for shape in SHAPES:
        x = sample(*shape)
        assert_close(fast(hinted(x, hints)), STEERED[name](x))
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


@pytest.mark.parametrize("hints", HINTS, ids=str)
def test_nan_and_small_terms_survive_every_form(hints):
    fast = anyshape.compile(lambda x: (x.sum(1), x.sum(0), x.amax(1), x.amin(0)))
    for shape in (2, 1_000_001), (1_000_001, 2):
        x = torch.full(shape, 0.1)
        x[-1, -1] = torch.nan
        exact = x.double().sum(1).float(), x.double().sum(0).float(), x.amax(1), x.amin(0)
        assert_close(fast(hinted(x, hints)), exact)


@pytest.mark.parametrize("mark", [anyshape.mark_dynamic, anyshape.mark_unbacked])
def test_a_hint_neither_rules_out_rows_side_by_side_nor_forces_them(mark):
    forms = [kernels_of(lambda x: x.softmax(1), hinted(sample(5, 50), (HUGE, length), mark)) for length in (4, 400)]
    for kernels in forms:
        assert [kernel.rows_in_lanes for kernel in kernels] == [False, True] + [False] * 6


def test_a_hint_adds_rows_side_by_side_for_a_small_image():
    for side, is_added in (None, False), (3, True), (300, False):
        kernels = kernels_of(lambda x: x.sum((1, 2)), hinted(sample(5, 6, 7), (None, side, side)))
        assert any(kernel.rows_in_lanes for kernel in kernels) == is_added


def test_a_constant_is_its_own_hint():
    anyshape.mark_static(x := sample(5, 4), 1)
    (kernel,) = kernels_of(lambda x: x.softmax(1), x)
    assert kernel.rows_in_lanes


def test_a_hint_that_columns_are_long_leaves_only_the_split_form():
    kernels = kernels_of(lambda x: x.sum(0), hinted(sample(5, 6), (HUGE, 3)))
    assert [kernel.runs for kernel in kernels] == [1, 1]


@pytest.mark.parametrize(("axis", "hints"), [(1, (2, HUGE)), (1, (HUGE, 1)), (0, (100, 3))])
def test_no_other_hint_decides_whether_a_reduction_is_split(axis, hints):
    forms = [kernels_of(lambda x: x.sum(axis), hinted(sample(5, 6), given)) for given in (hints, (None, None))]
    assert forms[0] == forms[1]


def test_with_no_hint_the_sizes_of_each_call_decide_and_the_first_does_not():
    def softmax(x):
        return x.softmax(1)

    graph = graph_of(softmax, sample(2, 3))
    whole, short, *split = kernels = [launch.kernel for launch in schedule(graph).launches]
    assert kernels == kernels_of(softmax, sample(1, 100_000))
    for shape, expected in ((1000, 1000), [whole]), ((1, 20), [whole]), ((1000, 4), [short]), ((1, 10**7), split):
        sizes = dict(zip(graph.symbols, shape, strict=True))
        assert [kernel for kernel in kernels if evaluate(kernel.runs, sizes)] == expected


def test_guards_and_facts_are_the_same_with_any_hint():
    def function(x):
        anyshape.check(x.shape[1] >= 2)
        return x.softmax(1) if x.shape[0] > 10 else x.view(-1, 2).sum(1)

    def assumptions(hints):
        fast = anyshape.compile(function)
        for shape in (4, 6), (11, 3), (10, 2), (500, 2):
            assert_close(fast(hinted(sample(*shape), hints)), function(sample(*shape)))
        with pytest.raises(anyshape.ShapeError):
            fast(hinted(sample(20, 1), hints))
        guards = [[check.condition for check in variant.captured.signature.checks] for variant in variants_of(fast)]
        return guards, [program.graph.facts for program in fast.programs]

    guards, facts = plain = assumptions((None, None))
    assert len(guards) == 2 and all(guards) and any(facts)
    assert [assumptions(hints) for hints in HINTS[1:]] == [plain] * len(HINTS[1:])


def test_another_hint_is_another_program():
    fast = anyshape.compile(lambda x: x.softmax(1))
    for length, programs in (4, 1), (4, 1), (4000, 2), (4, 2):
        x = hinted(sample(3, 5), (None, length))
        assert_close(fast(x), x.softmax(1))
        assert len(fast.programs) == programs
