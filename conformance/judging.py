"""Runs one of PyTorch's operator samples eagerly and compiled, and says how the two compare."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

import anyshape

# From best to worst. An entry gets the worst of its samples'. The first three are right answers.
VERDICTS = ("native", "fallback", "uncompiled", "refused", "wrong", "crashed")
RIGHT = VERDICTS[:3]
# Relative and absolute. Integers must be equal.
TOLERANCES = {
    torch.float64: (1e-7, 1e-7), torch.float32: (1e-4, 1e-5), torch.float16: (2e-3, 2e-3), torch.bfloat16: (2e-2, 2e-2),
}  # fmt: skip
# Their contents are undefined, so only shapes and dtypes are compared.
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
DRAWS = 400
# The two-sample Kolmogorov-Smirnov distance that equal distributions exceed once in 10**9 comparisons.
MOST_DISTANCE = math.sqrt(math.log(2e9) / DRAWS)

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Outcome:
    verdict: str = "native"
    detail: str = ""
    samples: int = 0
    fallbacks: list[str] = field(default_factory=list)


def entries(dtype: torch.dtype) -> dict[str, Any]:
    chosen = (entry for entry in database.op_db if dtype in entry.supported_dtypes("cpu"))
    # These claim the CPU, but run only on GPUs.
    return {entry.full_name: entry for entry in chosen if not entry.name.startswith("jiterator")}


def judge_entry(
    entry: Any, dtype: torch.dtype, most: int | None = None, fixes_numbers: bool = False, has_gradients: bool = False
) -> Outcome:
    """Runs at most so many samples, spread evenly. One compiled function gets them all, so programs meet new sizes."""
    torch.manual_seed(0)
    # Without `strict`, a refusal or a crash would run in Python, and be right.
    outcome, shared = Outcome(), anyshape.compile(entry.op, max_programs=10**4, strict=True)
    with warnings.catch_warnings(action="ignore"):
        needs_grad = has_gradients and entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
        samples = list(enumerate(entry.sample_inputs("cpu", dtype, requires_grad=needs_grad)))
        if most is not None and len(samples) > most:
            chosen = [samples[(2 * step + 1) * len(samples) // (2 * most)] for step in range(most)]
            if not any(map(_has_elements, chosen)):  # Their spacing has met the period of the samples' shapes.
                chosen[-1] = next(filter(_has_elements, samples), chosen[-1])
            samples = chosen
        for number, sample in samples:
            call = _with_tensors(((sample.input, *sample.args), sample.kwargs), lambda x: x)
            function, call = _closed_over(entry.op, call) if fixes_numbers else (entry.op, call)
            fast = anyshape.compile(function, strict=True) if fixes_numbers else shared
            verdict, detail = judge_sample(function, fast, call, entry.name in UNINITIALISED)
            outcome.samples += 1
            outcome.fallbacks = sorted({*outcome.fallbacks, *fast.fallbacks})
            if VERDICTS.index(verdict) > VERDICTS.index(outcome.verdict):
                outcome.verdict, outcome.detail = verdict, f"sample {number}: {detail}"
    return outcome if samples else Outcome("refused", "PyTorch has no samples")


def _with_tensors(call: Call, convert: Callable[[torch.Tensor], torch.Tensor]) -> Call:
    """Each becomes a leaf of autograd, so that it can be copied."""

    def converted(x: Any) -> Any:
        return convert(x.detach()).requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x

    return pytree.tree_map(converted, call, is_leaf=_is_size)


def _is_size(value: Any) -> bool:
    return isinstance(value, torch.Size)


def _closed_over(operator: Callable[..., Any], call: Call) -> tuple[Callable[..., Any], Call]:
    """A function of the call's tensors alone."""
    leaves, outline = pytree.tree_flatten(call, is_leaf=_is_size)
    tensors = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
    places, constants = list(tensors), [None if at in tensors else leaf for at, leaf in enumerate(leaves)]

    def function(*passed: torch.Tensor) -> Any:
        merged = dict(enumerate(constants)) | dict(zip(places, passed, strict=True))
        args, kwargs = pytree.tree_unflatten(list(merged.values()), outline)
        return operator(*args, **kwargs)

    return function, (tuple(tensors.values()), {})


def judge_sample(eager: Callable[..., Any], fast: Any, call: Call, is_undefined: bool = False) -> tuple[str, str]:
    # A call that bails out runs uncompiled, and the next is traced afresh. Both must be right.
    for _ in range(2):
        eager_calls = fast.eager_calls
        try:
            # The database seeds some operators itself, which would hide their distributions.
            with mock.patch.object(database, "wrapper_set_seed", _unseeded):
                if fault := _first_fault(eager, fast, call, is_undefined):
                    return "wrong", fault
        except (anyshape.UnsupportedError, anyshape.DataDependentError) as error:
            return "refused", error.cause
        except Exception as error:
            return "crashed", f"{type(error).__name__}: {_brief(error)}"
        if fast.eager_calls == eager_calls or not fast.fallbacks:
            break
    verdict = "uncompiled" if fast.eager_calls > eager_calls else "fallback" if fast.fallbacks else "native"
    return verdict, ", ".join(fast.fallbacks)


def _unseeded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _brief(error: Exception) -> str:
    return " ".join(str(getattr(error, "cause", error)).split())[:240]


def _run(function: Callable[..., Any], call: Call, seed: int = 0) -> list[Any]:
    """The results, the arguments as the call left them, any gradients, and which share memory. Copies keep strides."""
    args, kwargs = copy.deepcopy(call) if all(x.layout is torch.strided for x in _tensors_in(call)) else call
    torch.default_generator.manual_seed(seed)
    results, given = pytree.tree_leaves(function(*args, **kwargs)), _tensors_in((args, kwargs))
    found = [*results, *given, *_gradients(_tensors_in(results), [x for x in given if x.requires_grad])]
    return [*(x.detach() if isinstance(x, torch.Tensor) else x for x in found), _sharing(_tensors_in(results), given)]


def _sharing(results: list[torch.Tensor], given: list[torch.Tensor]) -> torch.Tensor:
    """Says for each result whether it shares its storage with each argument."""
    own, others = (
        [x.layout is torch.strided and x.numel() and x.untyped_storage() for x in xs] for xs in (results, given)
    )
    return torch.tensor(
        [one is other and not isinstance(one, int) for one in own for other in others], dtype=torch.bool
    )


def _gradients(results: list[torch.Tensor], variables: list[torch.Tensor]) -> list[torch.Tensor]:
    results, numbers = [x for x in results if x.requires_grad], torch.Generator().manual_seed(0)
    if not (results and variables):
        return list(map(torch.zeros_like, variables))
    weights = [torch.randn(x.shape, generator=numbers).to(x.dtype) for x in results]
    return [x.to_dense() for x in torch.autograd.grad(results, variables, weights, materialize_grads=True)]


def _has_elements(numbered: tuple[int, Any]) -> bool:
    return all(x.numel() for x in _tensors_in(numbered[1].input))


def _tensors_in(call: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]


def _first_fault(eager: Callable[..., Any], fast: Callable[..., Any], call: Call, is_undefined: bool) -> str:
    expected = _run(eager, call)
    is_random = not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(0).get_state())
    actual = _run(fast, call)
    if (ours := list(map(_kind, actual))) != (theirs := list(map(_kind, expected))):
        return f"{ours} in place of {theirs}"
    if is_undefined or not (fault := _difference(actual, expected)):
        return ""
    if is_random:
        if _difference(_run(fast, call), actual):
            return "the same seed gave another result"
        return _difference_in_distribution(*(_draws(function, call) for function in (fast, eager)))
    return fault if _float64_disagrees(eager, call, actual) else ""


def _kind(value: Any) -> Any:
    return (tuple(value.shape), value.dtype, value.layout) if isinstance(value, torch.Tensor) else type(value)


def _difference(actual: list[Any], expected: list[Any]) -> str:
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        dtype = ours.dtype.to_real() if isinstance(ours, torch.Tensor) else type(ours) is float and torch.float32
        rtol, atol = TOLERANCES.get(dtype, (0, 0))
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True, check_dtype=False, rtol=rtol, atol=atol)
        except AssertionError as error:
            return f"result {number}: {_brief(error)}"
    return ""


def _float64_disagrees(eager: Callable[..., Any], call: Call, actual: list[Any]) -> bool:
    """Where eager's own rounding is past the tolerance, its answer in float64 decides."""
    wide = _with_tensors(call, lambda x: x.double() if x.is_floating_point() else x)
    try:
        exact = _run(eager, wide)
    except RuntimeError:
        return True
    return bool(_difference(actual, exact))


def _draws(function: Callable[..., Any], call: Call) -> torch.Tensor:
    """A row for each call: its elements, and three statistics of them all, which show small shifts and shared draws."""

    def rows() -> Iterator[torch.Tensor]:
        for seed in range(DRAWS):
            row = torch.cat([x.double().flatten() for x in _run(function, call, seed)])
            signs = torch.randint(2, row.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
            yield torch.cat([row[:4096], torch.stack([row.sum(), row.square().sum(), row @ signs.double()])])

    return torch.stack(list(rows())).nan_to_num(1e300)


def _difference_in_distribution(ours: torch.Tensor, theirs: torch.Tensor) -> str:
    ours, theirs = (x.T.sort().values.contiguous() for x in (ours, theirs))
    below, (rtol, atol) = torch.arange(1, DRAWS + 1), TOLERANCES[torch.float32]
    for one, other in (ours, theirs), (theirs, ours):
        excess = (below - torch.searchsorted(other, one + one.abs() * rtol + atol, right=True)) / DRAWS
        if excess.max() > MOST_DISTANCE:
            return f"the distribution of element {excess.amax(1).argmax()} is off by {excess.max():.2f}"
    return ""
