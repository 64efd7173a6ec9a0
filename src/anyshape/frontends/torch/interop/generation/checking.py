"""Compares generation with transformers' own, on made-up prompts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from anyshape.errors import Error
from anyshape.tasks.generation import TokenGenerator
from anyshape.tasks.generation.description import PADDED, STEP

_NEW_TOKENS = 5


def made_up_source(model: Any, shape: Sequence[int], rows: int, length: int) -> Tensor:
    """`shape` is that of a row, unless the model takes tokens."""
    random = torch.Generator().manual_seed(1000 * rows + length)
    if shape:
        return torch.randn(rows, *shape, generator=random)
    embeddings = (model.get_encoder() if model.config.is_encoder_decoder else model).get_input_embeddings()
    return torch.randint(embeddings.weight.shape[0], (rows, length), generator=random)


def start_token(model: Any) -> int:
    config = model.generation_config
    return next((x for x in (config.decoder_start_token_id, config.bos_token_id) if isinstance(x, int)), 0)


@contextmanager
def _without_defaults(model: Any) -> Iterator[None]:
    own, verbosity = model.generation_config, transformers.logging.get_verbosity()
    model.generation_config = transformers.GenerationConfig(decoder_start_token_id=start_token(model), use_cache=True)
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        model.generation_config = own
        transformers.logging.set_verbosity(verbosity)


def eager_logits(model: Any, inputs: Mapping[str, Tensor], new: Tensor, **options: Any) -> Tensor:
    """Returns the logits of each step of transformers' loop, which is made to choose the new tokens."""
    columns = iter(new.T)

    def force(tokens: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter(1, next(columns)[:, None], 0)

    given = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    forcing: Any = transformers.LogitsProcessorList([force])
    options |= {"max_new_tokens": new.shape[1], "return_dict_in_generate": True, "output_logits": True}
    with _without_defaults(model):
        result: Any = transformers.GenerationMixin.generate(model, **given, logits_processor=forcing, **options)
    return torch.stack(result.logits, 1)


def check_generation(model: Any, generator: TokenGenerator, tolerance: float = 1e-4) -> None:
    """Raises unless the file's greedy choices are the eager model's.

    `tolerance` is how far a chosen token's logit may lie below eager's best, as a part of their range.
    """
    description, name = generator.description, generator.main_input
    room = min(x for x in (description.context, description.source_context, 64) if x) - 2 * _NEW_TOKENS - 2
    longest = max(min(room, 19), 2)
    for rows, length in (1, 1), (3, longest), (1, longest):
        inputs = {name: made_up_source(model, description.source_shape, rows, length)}
        if not description.source_shape:
            inputs["attention_mask"] = mask = torch.ones_like(inputs[name])
            if rows > 1 and (generator.has_function(STEP + PADDED) or not generator.is_encoder_decoder):
                mask[1, slice(length // 2, None) if generator.is_encoder_decoder else slice(length // 2)] = 0
        if generator.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.full((rows, min(rows, 2)), start_token(model))
        new = _require_alike(model, generator, inputs, tolerance)
    if not generator.is_encoder_decoder:  # The conversation goes on from the last state.
        longer = torch.cat([inputs[name], new, inputs[name][:, :2]], 1)
        _require_alike(model, generator, {name: longer, "attention_mask": torch.ones_like(longer)}, tolerance)
    generator.forget()


def _require_alike(model: Any, generator: TokenGenerator, inputs: dict[str, Tensor], tolerance: float) -> Tensor:
    options: dict[str, Any] = dict.fromkeys(generator.description.defaults)
    options |= {"max_new_tokens": _NEW_TOKENS, "decoder_start_token_id": start_token(model)}
    options |= {name: x.numpy() for name, x in inputs.items()}
    new = torch.from_numpy(np.stack(list(generator.steps(**options)), 1))
    mask = inputs.get("attention_mask")
    if mask is None or mask.all() or generator.has_function(STEP + PADDED):
        logits = eager_logits(model, inputs, new)
    else:
        rows = (tokens[own.bool()][None] for tokens, own in zip(inputs[generator.main_input], mask, strict=True))
        alone = ({generator.main_input: row, "attention_mask": torch.ones_like(row)} for row in rows)
        logits = torch.cat([eager_logits(model, x, own[None]) for x, own in zip(alone, new, strict=True)])
    best, worst = logits.amax(2), logits.nan_to_num(torch.nan, neginf=torch.inf).amin(2)
    error = float(((best - logits.gather(2, new[..., None])[..., 0]) / (best - worst).clamp_min(1e-30)).max())
    if not error <= tolerance:
        shape = list(inputs[generator.main_input].shape)
        raise Error(
            f"at {generator.main_input} of shape {shape}, the file chooses a token whose logit is below eager's best "
            f"by {error:.1e} of their range, and {tolerance:.1e} is allowed"
        )
    return new
