"""Compiles a case, makes its calls, and compares them with eager's."""

import traceback
from typing import NamedTuple

import pytest
import torch
from fuzz.guards import Guards
from fuzz.oracle import outcome_of, track_gradients
from support import quick_machine

import anyshape
from anyshape.backends.cpu import launches, matmul, unpacked_matmul
from anyshape.backends.cpu.program import ProgramBuilder
from anyshape.backends.llvm import toolchain
from anyshape.backends.llvm.target import BASELINES
from anyshape.backends.llvm.toolchain import compile_module
from anyshape.passes import pack_weights, split_off_prepacking
from anyshape.schedule import choices, schedule


class Verdict(NamedTuple):
    """`kind` is "right", one of `EXCUSED`, or the name of a failure."""

    kind: str
    detail: str = ""

    @property
    def is_failure(self):
        return self.kind != "right" and self.kind not in EXCUSED


# A call ran uncompiled, or the compiler said what it cannot do. Such a program is not counted as right.
EXCUSED = "uncompiled", "refused"
_REFUSALS = anyshape.UnsupportedError, anyshape.DataDependentError, anyshape.ConstraintViolationError
_LOW_LIMITS = {
    choices: {"_LEAST_PART_OF_COLUMNS": 2, "_LONG_COLUMN": 2},
    choices.Choices: {"part": 5},
    launches: {"_LEAST_CHUNK_WORK": 1},
    matmul: {"_SLICE_BYTES": 768, "_BLOCK_ROWS": (8, 16)},
    unpacked_matmul: {"_BLOCK_ROWS": 32, "_LEAST_BLOCK_ROWS": 16, "_MOST_STEPS": 5, "_SHALLOW": 8, "_GROUP_BYTES": 512},
}


class _Mismatch(Exception):
    pass


def check(case, expectations):
    guards = Guards(case.guards)
    with pytest.MonkeyPatch.context() as patch, torch.set_grad_enabled(case.has_gradients):
        if case.target:
            patch.setenv("ANYSHAPE_CPU_TARGET", case.target)
        if case.guards:
            guards.install(patch)
        if case.compiles_quickly:
            patch.setattr(toolchain, "_machine", quick_machine)
        if case.splits_early:
            for owner, limits in _LOW_LIMITS.items():
                for name, limit in limits.items():
                    patch.setattr(owner, name, limit)
        try:
            verdict = _make_calls(case, expectations, guards.tensor if case.guards else torch.empty)
        except _Mismatch as mismatch:
            verdict = Verdict("mismatch", str(mismatch))
        except _REFUSALS as error:
            verdict = Verdict("refused", str(error))
        except Exception as error:
            verdict = Verdict(type(error).__name__, "".join(traceback.format_exception(error, limit=-4)))
    return verdict if guards.release() else Verdict("stray write")


def _make_calls(case, expectations, memory):
    weights = {name: data.make(memory) for name, data in case.weights.items()}
    # Without `strict`, a call whose trace or program crashes would run in Python, and be excused.
    fast = anyshape.compile(case.function(weights), shapes=case.shapes, padding=case.padding, strict=True)
    results, kept = None, []
    for number, (call, expectation) in enumerate(zip(case.calls, expectations, strict=True)):
        arguments = {name: data.make(memory) for name, data in call.items()}
        for name, axis, hint in case.hints:
            anyshape.mark_dynamic(arguments[name], axis, hint_override=hint)
        for name, axis in case.constants:
            anyshape.mark_static(arguments[name], axis)
        if case.carries and results:
            arguments[next(iter(call))] = results[0]
        leaves = track_gradients(arguments | weights) if case.has_gradients else {}
        results = fast(*arguments.values())
        outcome = outcome_of(case, results, arguments, leaves)
        _compare(number, outcome, expectation, arguments.get(case.padding))
        if number % 3 == 2 and all(step.kind != "write" for step in case.steps):
            kept.append((number, outcome, expectation, arguments.get(case.padding)))
        del outcome  # A KV cache grows in place only if no other tensor views its memory.
    for earlier in kept:  # No later call may have changed them.
        _compare(*earlier)
    if case.emits_aarch64:
        for program in fast.programs:
            _emit(program.graph, BASELINES["neon"])
    return Verdict("uncompiled" if fast.eager_calls else "right")


def _emit(graph, target):
    _, main = split_off_prepacking(pack_weights(graph, target))
    compile_module(ProgramBuilder(schedule(main), target, 4).module, target)


def _compare(number, outcome, expectation, mask):
    for name, wanted in expectation.outcome.items():
        got, where = outcome[name], f"{name} in call {number}"
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            raise _Mismatch(f"{where} is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}")
        if torch.equal(got, wanted):
            continue
        if mask is not None and name in expectation.run.case.results:
            wrong = _wrong_apart_from_padding(expectation, name, got, mask)
        else:
            wrong = expectation.wrong_elements(name, got)
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            count = f"{int(wrong.sum())} of {list(wrong.shape)}"
            example = f"{got[first].item()} at {first}, not {expectation.right_value(name)[first].item()}"
            raise _Mismatch(f"{where} has {count} wrong: {example}. Eager gives {wanted[first].item()}")


def _wrong_apart_from_padding(expectation, name, got, mask):
    zeroed = (got == 0) & (expectation.outcome[name] != 0)
    padding = min(_paddings(got, mask), key=lambda padding: (bool(got[padding].any()), int((zeroed & ~padding).sum())))
    return expectation.wrong_elements(name, got, padding)


def _paddings(result, mask):
    """Yields each way in which a result could be zeroed: not at all, or with the mask's axes anywhere among its own."""
    yield torch.zeros_like(result, dtype=torch.bool)
    if not mask.numel() or result.numel() % mask.numel():
        return
    others = result.numel() // mask.numel()
    for before in (n for n in range(1, others + 1) if others % n == 0):
        for between in (n for n in range(1, others // before + 1) if others // before % n == 0):
            for padding in mask == 0, mask.T == 0:
                spread = padding[None, :, None, :, None].expand(before, -1, between, -1, others // before // between)
                yield spread.reshape(result.shape)
