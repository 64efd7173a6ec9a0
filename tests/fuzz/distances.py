"""How far each side of a mismatch is from eager in float64. It helps whoever reads the report, and excuses nothing."""

import re

import torch
from fuzz.oracle import Expectation, Invalid

_NARROW = re.compile(r"torch\.(bfloat16|float16|float32)")


def _in_float64(run):
    def widened(tensors):
        return {
            name: x._replace(dtype=torch.float64) if x.dtype.is_floating_point else x for name, x in tensors.items()
        }

    texts = (_NARROW.sub("torch.float64", step.text).replace(".float()", ".double()") for step in run.case.steps)
    steps = tuple(step._replace(text=text) for step, text in zip(run.case.steps, texts, strict=True))
    case = run.case._replace(steps=steps, weights=widened(run.case.weights))
    return Expectation(case, widened(run.call), None if run.carried is None else run.carried.double()).outcome


def describe_distances(expectation, name, got, wrong):
    if not got.is_floating_point() or got.dtype is torch.float64:
        return ""
    try:
        precise = _in_float64(expectation.run)[name]
    except Invalid:
        return ""
    if precise.shape != got.shape:
        return ""
    ours, eagers = ((x - precise)[wrong].abs().max() for x in (got, expectation.outcome[name]))
    return f". Beside float64, these are off by up to {ours:.2g}, and eager's by {eagers:.2g}"
