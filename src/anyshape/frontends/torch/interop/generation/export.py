"""Makes a generating model's file: its direct calls and the functions of generation, over one set of weights."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from anyshape.archive import Container
from anyshape.errors import ArgumentError, Error, UnsupportedError
from anyshape.frontends.torch.interop.generation import describing
from anyshape.frontends.torch.interop.generation.calls import ModelCalls
from anyshape.frontends.torch.interop.generation.checking import made_up_source
from anyshape.frontends.torch.interop.generation.paths import Function, Paths, TooManyPaths
from anyshape.frontends.torch.interop.generation.probing import Probe
from anyshape.jit import compile
from anyshape.saved.save import Saver
from anyshape.tasks.generation.description import ATTACHMENT, Description

logger = logging.getLogger(__name__)


def export_generation(model: Any, direct_calls: Sequence[Mapping[str, Any]], **compile_options: Any) -> Container:
    """Returns the contents of a file that generates, and also serves calls with these keyword arguments.

    If the model cannot be exported, it raises `UnsupportedError` with the reason.
    """
    if not direct_calls:
        raise ArgumentError("a file needs at least one direct call")
    compile(**compile_options)  # A wrong option is not the model's fault.
    saver = Saver()
    try:
        with torch.no_grad():
            options = {name: x for name, x in compile_options.items() if name != "padding"}
            description, functions = _trace(model, direct_calls[0], options)
            fast = compile(model, **compile_options)
            for call in direct_calls:
                fast(**call)
            direct = saver.add(fast)  # It comes first, so that the weights have the model's own names.
            container = saver.container(direct, {name: x.add_to(saver) for name, x in functions.items()})
    except MemoryError:
        raise
    except Exception as error:  # The model's own code may raise anything.
        cause = error.cause if isinstance(error, Error) else f"it raises {type(error).__name__}: {error}"
        at, because = (error.at, error.because) if isinstance(error, Error) else (None, ())
        cause = f"{type(model).__name__} cannot generate from a file: {cause}"
        raise UnsupportedError(cause, at=at, because=because) from error
    return container._replace(attachments={**container.attachments, ATTACHMENT: description.to_json()})


def _trace(model: Any, call: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[Description, dict[str, Function]]:
    if not model.can_generate():
        raise UnsupportedError("it has no language-model head")
    speech, calls, name = describing.speech_of(model), ModelCalls(model), model.main_input_name
    if name != "input_ids" and not (calls.is_paired and name in call and call[name].is_floating_point()):
        raise UnsupportedError(f"it begins with {name}, which is neither tokens nor the input of an encoder")
    shape = [] if name == "input_ids" else list(call[name].shape[1:])
    usual = (probe := Probe(calls, shape)).usual_logits()
    description = Description(
        name, probe.vocabulary, describing.defaults_of(model, speech), calls.is_paired, describing.context_of(model),
        describing.source_context_of(model) if calls.is_paired and not shape else None, shape, speech=speech,
    )  # fmt: skip
    with calls.last_position_only():
        probe.require_logits(usual)
        trace = partial(_paths, calls, options=options)
        try:
            each = [trace(description, is_padded=False)]
        except TooManyPaths:
            if calls.is_paired or not probe.is_alike_in_parts([1] * 5):
                raise
            description = description._replace(by_token=True)
            return description, trace(description, is_padded=False).functions
        if "attention_mask" in calls.parameters and not shape:
            with _doing_without("a padded batch"):
                each.append(trace(description, is_padded=True))
        if not calls.is_paired and probe.is_alike_in_parts([2, 3]) and probe.is_alike_in_parts([2, 1, 1, 1]):
            growing, counters = probe.growth()
            description = description._replace(growing=growing, counters=counters)
            for paths in each:
                with _doing_without("a prompt behind a prefix"):
                    paths.trace_extending()
    return description, {name: function for paths in each for name, function in paths.functions.items()}


@contextmanager
def _doing_without(what: str) -> Iterator[None]:
    """A decoder can take a padded batch a row at a time, and any prompt whole."""
    try:
        yield
    except Exception as error:
        logger.info("the file has no function for %s: %s", what, error)


def _paths(calls: ModelCalls, description: Description, is_padded: bool, options: Mapping[str, Any]) -> Paths:
    paths = Paths(calls, description.vocabulary, description.context, is_padded, options)
    if calls.is_paired:
        lengths = (2, 2, 2) if description.source_shape else (6, 1, 11)
        paths.trace_encoder(partial(made_up_source, calls.model, description.source_shape), lengths)
    paths.trace_token_by_token() if description.by_token else paths.trace_steps()
    return paths
