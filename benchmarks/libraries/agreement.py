"""Compares a result with eager's. Each check raises `AssertionError`, or returns the largest error that it saw."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

TOLERANCE = 1e-4  # It is relative to the largest element of the expected tensor.
_FEWEST_DETECTIONS = 10
_MOST_UNMATCHED = 0.1


def same_values(actual: Any, expected: Any) -> float:
    """Types, structure, shapes and integers must be equal, and floats close."""
    assert type(actual) is type(expected), f"it gave a {type(actual).__name__}, not a {type(expected).__name__}"
    if isinstance(expected, Mapping):
        return same_values(list(actual.items()), list(expected.items()))
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"it gave {len(actual)} items, not {len(expected)}"
        return max(map(same_values, actual, expected), default=0.0)
    if not isinstance(expected, torch.Tensor | np.ndarray):
        assert actual == expected, f"it gave {actual!r}, not {expected!r}"
        return 0.0
    actual, expected = (torch.as_tensor(x).as_subclass(torch.Tensor) for x in (actual, expected))
    assert actual.shape == expected.shape, f"it gave the shape {list(actual.shape)}, not {list(expected.shape)}"
    assert actual.dtype == expected.dtype, f"it gave {actual.dtype}, not {expected.dtype}"
    if not expected.is_floating_point():
        assert torch.equal(actual, expected), f"{int((actual != expected).sum())} integers differ"
        return 0.0
    assert expected.isfinite().all() and expected.any(), "eager's result is zero or not finite, so it shows nothing"
    error = float((actual - expected).abs().max() / expected.abs().max())
    assert error <= TOLERANCE, f"a tensor of shape {list(expected.shape)} has a relative error of {error:.1e}"
    return error


def same_detections(actual: Any, expected: Any) -> float:
    """Rounding can reorder close scores and change what is kept, so only nine in ten need a match on each side."""
    assert len(actual) == len(expected), f"it gave {len(actual)} images, not {len(expected)}"
    return max(map(_same_in_image, actual, expected))


def _same_in_image(actual: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> float:
    count, scores = len(expected["scores"]), actual["scores"]
    assert count >= _FEWEST_DETECTIONS, f"eager has only {count} detections, which shows too little"
    kinds = ({name: (x.dtype, x.shape[1:]) for name, x in side.items()} for side in (actual, expected))
    same_values(*kinds)
    assert len(scores), "it detected nothing"
    assert (scores[:-1] >= scores[1:]).all(), "its detections are not in order of score"
    boxes = torch.cdist(actual["boxes"], expected["boxes"], p=torch.inf) / expected["boxes"].max()
    errors = torch.maximum(boxes, (scores[:, None] - expected["scores"]).abs() / expected["scores"].max())
    errors[actual["labels"][:, None] != expected["labels"]] = torch.inf
    is_match = errors <= TOLERANCE
    unmatched = max(int((~is_match.any(axis)).sum()) for axis in (0, 1))
    unmatched = max(unmatched, abs(len(scores) - count))
    assert unmatched <= _MOST_UNMATCHED * count, f"{unmatched} of {count} detections differ"
    return float(errors[is_match].max())
