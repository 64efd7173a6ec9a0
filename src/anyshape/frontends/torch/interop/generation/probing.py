"""Learns from a few eager calls whether a model generates in the usual way, and whether it can reuse a prefix."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshape.call.arguments import Arguments
from anyshape.call.tree import Leaf, walk
from anyshape.errors import UnsupportedError
from anyshape.frontends.torch.interop.generation.calls import ModelCalls
from anyshape.frontends.torch.interop.generation.checking import eager_logits, made_up_source, start_token

_ROWS, _SHORT, _LONG = 2, 2, 5


def _are_close(one: Tensor, other: Tensor, dtype: torch.dtype) -> bool:
    one, other = (x.float().nan_to_num(torch.nan, neginf=0) for x in (one, other))
    most = 1e-3 if dtype.itemsize >= 4 else 0.1
    return one.shape == other.shape and bool((one - other).norm() <= most * other.norm())


def _contents(cache: Any) -> dict[str, Any]:
    flat = Arguments((cache,), {}, {type(cache)})
    values = {"input": flat.tensors, "number": flat.python_numbers()}
    leaves = ((path.removeprefix("."), x) for path, x in walk(flat.spec[0].children[0]) if isinstance(x, Leaf))
    return {path: values[x.kind][x.which] for path, x in leaves if x.kind in values}


class Probe:
    def __init__(self, calls: ModelCalls, source_shape: Sequence[int]) -> None:
        self._calls, model = calls, calls.model
        self._source = made_up_source(model, source_shape, _ROWS, _LONG)
        self._encoded = calls.encode(self._source, None) if calls.is_paired else None
        self._tokens = torch.full((_ROWS, _LONG), start_token(model)) if calls.is_paired else self._source
        inputs = {model.main_input_name: self._source, "decoder_input_ids": self._tokens[:, :_SHORT]}
        if not calls.is_paired:
            inputs = {"input_ids": self._tokens[:, :_SHORT], "attention_mask": torch.ones(_ROWS, _SHORT).long()}
        self._tokens[:, _SHORT:] = torch.arange(_LONG - _SHORT)  # The model may have fewer logits than embeddings.
        with calls.noting_the_cache():
            try:
                self._usual = eager_logits(model, inputs, self._tokens[:, _SHORT:])
            except UnsupportedError:  # In transformers 5.0, `generate` makes a cache only if its kind is named.
                self._usual = eager_logits(model, inputs, self._tokens[:, _SHORT:], cache_implementation="dynamic")
        self.vocabulary = self._usual.shape[-1]

    def _fed(self, counts: Sequence[int]) -> tuple[Tensor, Any]:
        """Feeds these numbers of tokens in turn. Returns the logits after each, and the cache."""
        cache, end, logits = self._calls.new_cache(), 0, []
        for count in counts:
            start, end = end, end + count
            positions = torch.arange(start, end).repeat(_ROWS, 1)
            logits.append(self._calls.logits(cache, self._tokens[:, start:end], positions, None, self._encoded))
        return torch.stack(logits, 1), cache

    def require_usual_logits(self) -> None:
        """Compares a short prompt and two steps with what transformers' own loop computed."""
        if not _are_close(self._fed([_SHORT, 1, 1])[0], self._usual, self._calls.model.dtype):
            raise UnsupportedError("its `generate` gives it other inputs than the new tokens, a mask and a cache")

    def is_alike_in_parts(self, counts: Sequence[int]) -> bool:
        """Tells whether feeding a prompt in these parts comes to the same as feeding it whole."""
        try:
            parts = self._fed(counts)[0][:, -1]
        except Exception:  # The model cannot take several tokens behind a cache.
            return False
        return _are_close(parts, self._fed([sum(counts)])[0][:, -1], self._calls.model.dtype)

    def growth(self) -> tuple[dict[str, int], list[str]]:
        """Returns the tensors that grow, with their axes, and the counters. There are none if all else changes too."""
        short, long = (_contents(copy.deepcopy(self._fed([n])[1])) for n in (_SHORT, _LONG))
        growing, counters, dtype = {}, [], self._calls.model.dtype
        if short.keys() != long.keys():
            return {}, []
        for path, before in short.items():
            after = long[path]
            if not isinstance(before, Tensor):
                counters += [path] * (before != after)
                is_known = before == after or (before, after) == (_SHORT, _LONG)
            elif axes := [
                at for at, pair in enumerate(zip(before.shape, after.shape, strict=False)) if pair[0] != pair[1]
            ]:
                growing[path], lengths = axes[0], (before.shape[axes[0]], after.shape[axes[0]])
                is_known = lengths == (_SHORT, _LONG) and _are_close(after.narrow(axes[0], 0, _SHORT), before, dtype)
            else:
                is_known = torch.equal(before, after)
            if not is_known:
                return {}, []
        return growing, counters
