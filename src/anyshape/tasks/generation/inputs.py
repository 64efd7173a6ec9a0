"""Reads the arrays that a generation starts from."""

from __future__ import annotations

import reprlib
from typing import Any

import numpy as np

from anyshape.call.library import frontend_of
from anyshape.errors import ArgumentError, DTypeError, ShapeError
from anyshape.tasks.generation.options import Options
from anyshape.tensor import Array


def _array(name: str, value: Any) -> Array:
    if not isinstance(value, np.ndarray) and (frontend := frontend_of(type(value))):
        return frontend.copy_as_array(value)
    try:
        array = np.asarray(value)
    except ValueError:
        fix = "pad them on the left, and pass an attention_mask"
        raise ShapeError(f"the rows of {name} differ in length", fix=fix) from None
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise DTypeError(f"{name} must be a tensor, an array or lists of numbers, not {reprlib.repr(value)}")
    return array


def _require_batch(name: str, array: Array, rank: int) -> None:
    if array.ndim != rank:
        fix = f"add an axis for the batch, as in [{name}]" if array.ndim + 1 == rank else None
        raise ShapeError(f"{name} must have {rank} axes, but has the shape {list(array.shape)}", fix=fix)
    if not array.size:
        raise ShapeError(f"{name} is empty: it has the shape {list(array.shape)}")


def read_tokens(name: str, value: Any) -> Array:
    _require_batch(name, array := _array(name, value), 2)
    if array.dtype.kind not in "iu":
        raise DTypeError(f"{name} must hold whole numbers, not {array.dtype.name}")
    if (tokens := array.astype(np.int64)).min() < 0:
        raise ArgumentError(f"{name} holds {array.flat[tokens.argmin()]}, which is not a token")
    return tokens


def read_features(name: str, value: Any, rank: int) -> Array:
    _require_batch(name, array := _array(name, value), rank)
    return array.astype(np.float32)


def read_mask(value: Any, shape: tuple[int, ...]) -> Array:
    if value is None:
        return np.ones(shape, np.int64)
    if (mask := _array("attention_mask", value)).shape != shape:
        raise ShapeError(f"attention_mask must have the shape {list(shape)}, not {list(mask.shape)}")
    if not ((mask == 0) | (mask == 1)).all():
        raise ArgumentError("attention_mask must hold only 0 and 1")
    if not mask.any(1).all():
        raise ArgumentError(f"attention_mask hides every token of row {mask.any(1).argmin()}")
    return mask.astype(np.int64)


def prompt_mask(value: Any, tokens: Array, options: Options) -> Array:
    """Without a mask, pad tokens are padding, unless they are end tokens too."""
    if value is None and options.filler is not None and options.filler not in options.eos_token_id:
        return (tokens != options.filler).astype(np.int64)
    if not (mask := read_mask(value, tokens.shape))[:, -1].all():
        cause = f"row {mask[:, -1].argmin()} is padded on the right, where its new tokens are to go"
        raise ArgumentError(cause, fix='pad on the left, as a tokenizer does with padding_side="left"')
    return mask
