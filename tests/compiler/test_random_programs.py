"""Random programs of views, arithmetic, reductions, products and writes equal eager PyTorch at several shapes."""

# ruff: noqa: E501  (the tables are easier to read with one family a line)

import random

import pytest
import torch
import torch.nn.functional as F

import anyshape
from anyshape.schedule import choices

pytestmark = pytest.mark.filterwarnings("ignore:Tensor.mT is deprecated")

SHAPES = [(2, 3, 4), (1, 1, 1), (3, 19, 33), (5, 1, 17), (2, 0, 3), (0, 2, 5), (7, 40, 70)]
LARGEST = 200_000
HINTS = (None, 0, 1, 2, 3, 100, 10**12)

# Each is the source of an expression in x and y. d and e are axes, and k is a small number.
EXACT = """
    x + y | x - y | x * 2 - k | torch.maximum(x, y) | x.relu() | x.abs().neg() | torch.where(x > y, x, y + 1)
    x.masked_fill(y > 0, k) | (x > 0).to(x.dtype) + (y == 1) | x.long().remainder(3).to(x.dtype) | x.half().to(x.dtype)
    x.transpose(d, e) | x.transpose(d, e).contiguous() | x.flatten(min(d, e), max(d, e)) | x.flatten() | x.unsqueeze(d)
    x.unsqueeze(d).expand(*x.shape[:d], 3, *x.shape[d:]) | x.reshape(x.shape[::-1]) | x.flip(d) | x.roll(k, d)
    x[..., 1:] | x[..., :-1] | x[..., ::2] | x[:k] | x[-k:] | x[1::3] | x.transpose(0, d)[k % 2 : k + 2] | x.clone()
    F.pad(x, (k, 1)).select(-1, 0) | F.pad(x, (1, k), value=2.0) | F.pad(x, (0, -x.shape[-1] % 4)).unflatten(-1, (x.shape[-1] // 4 + (-x.shape[-1] % 4 + 3) // 4, 4))
    torch.cat([x, y], d) | torch.cat([x, x * 2, x], d) | torch.stack([x, x + 1], d) | x.repeat(2, *[1] * x.dim())
    x.sum(d) | x.sum(d, keepdim=True) | x.sum() | x.sum((d, e)) | x - x.sum(d, keepdim=True) | (x > 0).any(d).to(x.dtype)
    F.pad(x, (1, 0)).amax(-1, keepdim=True) | F.pad(x, (0, 1)).argmin(-1).to(x.dtype) | x + x.shape[d] | x.tril(k - 2)
    x + torch.arange(x.shape[-1]) | x * (torch.arange(x.shape[-1]) >= 0) | torch.ones_like(x) + y | x.new_full(x.shape, k)
    x.index_select(d, torch.arange(x.shape[d]).flip(0)) | TABLE.to(x.dtype)[x.long().remainder(5)] | x.gather(d, y.long().abs() % 1)
    x @ y.mT | x.mT @ y | x @ x.mT | x.unsqueeze(-1) * TABLE[0].to(x.dtype) | x @ TABLE.T.to(x.dtype) | x @ WIDE.to(x.dtype)
    x @ WIDE[:, :3].to(x.dtype) + x @ WIDE[:, 3:6].to(x.dtype) | written(x, y, k) | scattered(x)
"""
SMOOTH = """
    x.softmax(d) | x.log_softmax(-1) | x.tanh() | (x / 7).sigmoid() * y | F.gelu(x) | x / (x.abs().sum(d, keepdim=True) + 1)
    x.mean(d, keepdim=True).nan_to_num() + x | x * (x.square().sum(-1, keepdim=True) + 1).rsqrt() | F.layer_norm(x, (6,), eps=1.0)
    F.scaled_dot_product_attention(x.tanh(), y.tanh(), y) | F.scaled_dot_product_attention(x.tanh(), x.tanh(), x, is_causal=True)
    F.scaled_dot_product_attention(x.tanh(), x.tanh(), x, (x @ x.mT).tanh()).transpose(d, e)
"""
# These would turn a rounding error into a wrong branch.
JUMPS = (">", "==", "long()", "argm", "half()")


def written(x, y, k):
    result = x + 0
    first = result[:1]
    result[..., k % 2 :: 2] += 3
    result.transpose(0, -1)[1:].mul_(-1)
    return result + first.sum() + y


def scattered(x):
    result = x.new_zeros(3, *x.shape[1:])
    result[torch.arange(x.shape[0])[-3:] % 3] = x[-3:]
    return result


_numbers = torch.Generator().manual_seed(0)
NAMESPACE = {
    "torch": torch,
    "F": F,
    "written": written,
    "scattered": scattered,
    "TABLE": torch.randint(-2, 3, (5, 6), generator=_numbers).float(),
    "WIDE": torch.randint(-1, 2, (6, 37), generator=_numbers).float(),
}


def expressions(text):
    return [part.strip() for line in text.splitlines() for part in line.split("|") if part.strip()]


def make_program(seed):
    """Keeps each random step that eager can run at every shape. Returns the source, the function and its calls."""
    choose, dtype = random.Random(seed), torch.float64 if seed % 4 == 0 else torch.float32
    torch.manual_seed(seed)
    shapes = choose.sample(SHAPES, 4)
    calls = [[torch.randint(-3, 4, s).to(dtype) for s in ((a, b, c), (b, c), (a, b, 6))] for a, b, c in shapes]
    runs, is_exact, steps = [list(call) for call in calls], [True] * 3, []
    wanted = choose.randint(6, 18)
    while len(steps) < wanted:
        is_smooth = choose.random() < 0.2
        text = choose.choice(expressions(SMOOTH if is_smooth else EXACT))
        x, y = (max(choose.randrange(len(is_exact)) for _ in range(tries)) for tries in (3, 1))
        d, e = (choose.randrange(max(runs[0][x].dim(), 1)) for _ in range(2))
        if any(jump in text for jump in JUMPS) and not (is_exact[x] and is_exact[y]):
            continue
        step = f"(lambda x, y, d={d}, e={e}, k={choose.randint(1, 4)}: {text})(v{x}, v{y})"
        try:
            results = [eval(step, {**NAMESPACE, f"v{x}": run[x], f"v{y}": run[y]}) for run in runs]
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        if all(r.numel() <= LARGEST and r.dim() <= 5 and bool((r.abs() < 2000).all()) for r in results):
            for run, result in zip(runs, results, strict=True):
                run.append(result)
            steps.append(f"    v{len(is_exact)} = {step}")
            is_exact.append(is_exact[x] and is_exact[y] and not is_smooth)
    returned = sorted({len(is_exact) - 1, *choose.sample(range(len(is_exact)), 3)})
    source = "\n".join(["def program(v0, v1, v2):", *steps, f"    return [{', '.join(f'v{i}' for i in returned)}]"])
    namespace = dict(NAMESPACE)
    exec(source, namespace)
    return source, namespace["program"], calls


def give_random_hints(seed, calls):
    choose = random.Random(seed)
    a, b, c = (choose.choice(HINTS) for _ in range(3))
    for call in calls:
        for x, hints in zip(call, ((a, b, c), (b, c), (a, b)), strict=True):
            for axis, hint in enumerate(hints):
                if hint is not None:
                    anyshape.mark_dynamic(x, axis, hint_override=hint)


def check(seed, with_hints=False):
    source, program, calls = make_program(seed)
    if with_hints:
        give_random_hints(seed, calls)
    fast = anyshape.compile(program)
    for call in calls:
        context = f"at shape {list(call[0].shape)}:\n{source}"
        try:
            results = fast(*call)
        except anyshape.Error as error:
            pytest.fail(f"{error}\n{context}")
        for got, wanted in zip(results, program(*call), strict=True):
            scale = max(float(wanted.abs().max()), 1) if wanted.numel() else 1
            message = lambda text, context=context: f"{text}\n{context}"  # noqa: E731
            torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4 * scale, check_stride=False, msg=message)
    assert fast.eager_calls == 0


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_equals_eager(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30, 1500))
def test_many_more_random_programs_equal_eager(seed):
    check(seed)


@pytest.mark.parametrize(
    "seed", [*range(2000, 2015), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2015, 2500))]
)
def test_a_random_program_equals_eager_whatever_the_hints(seed, monkeypatch):
    if seed % 3:  # So that these small shapes are split into many parts.
        for name, value in {"_LEAST_PART_OF_COLUMNS": 2, "_LONG_COLUMN": 2, "_SHALLOW_PRODUCT": 2}.items():
            monkeypatch.setattr(choices, name, value)
        for kind in choices.Choices, choices.GpuChoices:
            monkeypatch.setattr(kind, "part", 5)
    check(seed, with_hints=True)
