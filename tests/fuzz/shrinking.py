"""Makes a failing case smaller for as long as it fails in the same way."""

import re

from fuzz.cases import Data
from fuzz.oracle import Invalid, expectations_of


def shrink(case, verdict, check):
    """Gives the smallest case that was found, and its verdict."""
    while True:
        for candidate in _smaller(case):
            try:
                expectations = expectations_of(candidate)
            except Invalid:
                continue
            if (found := check(candidate, expectations)).kind == verdict.kind:
                case, verdict = candidate, found
                break
        else:
            return case, verdict


def _pruned(case):
    """Without what no result needs. Any write may matter, through a view."""
    needed, steps = {*case.results, case.padding}, []
    for step in reversed(case.steps):
        if step.name in needed or step.kind == "write":
            needed.update(step.operands)
            steps.insert(0, step)
    if case.padding or case.carries or needed.isdisjoint(case.calls[0]):
        needed.update(case.calls[0])
    return case._replace(
        steps=tuple(steps),
        calls=tuple({name: data for name, data in call.items() if name in needed} for call in case.calls),
        weights={name: data for name, data in case.weights.items() if name in needed},
        hints=tuple(hint for hint in case.hints if hint[0] in needed),
        constants=tuple(axis for axis in case.constants if axis[0] in needed),
    )


def _smaller(case):
    carried = case.results[: case.carries]
    names = dict.fromkeys(step.name for step in case.steps)
    candidates = [case._replace(results=tuple(dict.fromkeys([*carried, name]))) for name in names]
    yield from (
        one
        for one in map(_pruned, candidates)
        if (len(one.steps), len(one.results)) < (len(case.steps), len(case.results))
    )
    if len(case.calls) > 1:
        yield from (case._replace(calls=(call,)) for call in case.calls if not case.carries)
        yield from (case._replace(calls=case.calls[:n] + case.calls[n + 1 :]) for n in range(len(case.calls)))
    yield from map(_pruned, _without_a_step(case))
    for option, usual in case._field_defaults.items():
        if option not in ("steps", "results") and getattr(case, option) != usual:
            yield case._replace(**{option: usual})
    yield from _with_simpler_data(case)


def _without_a_step(case):
    """It becomes an argument, or its readers take one of its operands."""
    runs = [expectation.run for expectation in expectations_of(case)]
    for position, step in reversed(list(enumerate(case.steps))):
        others = case.steps[:position] + case.steps[position + 1 :]
        if step.kind == "write":
            yield case._replace(steps=others)
        elif step.name not in case.results:
            values = [run.values[step.name] for run in runs]
            calls = [
                call | {step.name: Data(tuple(x.shape), x.dtype, 0)} for call, x in zip(case.calls, values, strict=True)
            ]
            yield case._replace(steps=others, calls=tuple(calls))
            for operand in step.operands:
                renamed = (one._make(re.sub(rf"\b{step.name}\b", operand, part) for part in one) for one in others)
                yield case._replace(steps=tuple(renamed))


def _with_simpler_data(case):
    for number, call in enumerate(case.calls):
        sizes = sorted({size for data in call.values() for size in data.shape if size > 2})
        simpler = [{name: data._replace(layout="dense") for name, data in call.items()}]
        for old, new in ((size, smaller) for size in sizes for smaller in dict.fromkeys((2, (size + 1) // 2))):
            shapes = (tuple(new if size == old else size for size in data.shape) for data in call.values())
            simpler.append({name: call[name]._replace(shape=shape) for name, shape in zip(call, shapes, strict=True)})
        for other in simpler:
            if other != call:
                yield case._replace(calls=(*case.calls[:number], other, *case.calls[number + 1 :]))
