"""What `anyshape export` asks of the float32 original, and then of the finished file."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, prod
from typing import TYPE_CHECKING, Any

import typer

from anyshape.cli.arrays import flattened
from anyshape.cli.comparing import Inputs, RealText, describe, median_error, relative_error, widened
from anyshape.cli.numerics import Numerics
from anyshape.cli.samples import SENTENCES, UNUSUAL_TEXTS
from anyshape.errors import ArgumentError, Error, ShapeError, UnsupportedError
from anyshape.tasks.text.settings import EMBEDDING
from anyshape.tensor import Array

if TYPE_CHECKING:
    from anyshape.frontends.torch.interop.hub import HubModel
    from anyshape.frontends.torch.interop.pipeline import Pipeline
    from anyshape.tasks.model import LoadedModel

# (batch, length) pairs. The file is also checked at shapes that no trace has seen.
_TRACED, _UNSEEN = ((2, 9), (1, 1)), ((1, 7), (3, 17), (5, 40), (1, 512))
# Rounding can change a model's whole result at a few random tokens, in eager mode too. So a lossy file is held to the
# median of its positions there, or if they are fewer than this, only to being finite.
_FEWEST_FOR_A_MEDIAN = 16


class DirectCalls:
    """Made-up inputs of several shapes, and real text, for each set of inputs that the file is to take."""

    def __init__(self, hub: HubModel, input_sets: Sequence[str]) -> None:
        sets = [text.replace(",", " ").split() for text in input_sets] or hub.input_sets()
        self._traced: list[Inputs] = []
        self._cases: list[tuple[Inputs, dict[str, Array]]] = []
        for names in sets:
            for shape in (*_TRACED, *_UNSEEN):
                inputs = hub.named_inputs(*shape, names)
                try:
                    self._cases.append((inputs, flattened(hub.run(hub.model, inputs))))
                except Exception as error:
                    if shape == _TRACED[0]:
                        raise ArgumentError(f"the model does not run on {describe(inputs)}: {error}") from None
                    continue  # The eager model does not run at this shape either.
                if shape in _TRACED:
                    self._traced.append(inputs)
        self._text = RealText(hub, sets[0])

    def traced(self, hub: HubModel) -> list[Inputs]:
        return list(map(hub.in_own_dtype, self._traced))

    def check(self, loaded: LoadedModel, hub: HubModel, numerics: Numerics) -> None:
        served = [self._is_served(loaded, hub.in_own_dtype(inputs), wanted, numerics) for inputs, wanted in self._cases]
        if not any(served):
            raise Error("the file serves none of the shapes that it was checked at")
        if self._text.is_real or numerics.is_lossy:
            error = self._text.error_of(lambda inputs: loaded(**hub.in_own_dtype(inputs)))
            _require_close(f"on {self._text.title}, it", error, numerics)
            typer.echo(f"  {self._text.report(error)}", err=True)

    @staticmethod
    def _is_served(loaded: LoadedModel, inputs: Inputs, expected: dict[str, Array], numerics: Numerics) -> bool:
        """Returns whether the file accepts the inputs, and raises if its results are wrong."""
        try:
            actual = widened(flattened(loaded(**inputs)))
        except ShapeError as refusal:
            typer.echo(f"  {describe(inputs)}: warning: not served, because {refusal.cause}", err=True)
            return False
        measure = median_error if numerics.is_lossy else relative_error
        errors = {name: measure(actual.get(name), wanted) for name, wanted in expected.items()}
        for name, error in errors.items():
            if not (numerics.is_lossy and prod(expected[name].shape[:-1]) < _FEWEST_FOR_A_MEDIAN and error < inf):
                _require_close(f"at {describe(inputs)}, {name}", error, numerics)
        kind = "median error" if numerics.is_lossy else "error"
        typer.echo(f"  {describe(inputs)}: {kind} {max(errors.values(), default=0):.1e}", err=True)
        return True


class PipelineCalls:
    """What sentence-transformers gives for ordinary and unusual text, with a prompt and without."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._method = "encode" if pipeline.task == EMBEDDING else "predict"

        def batch(texts: Sequence[str]) -> list[Any]:
            return list(texts) if pipeline.task == EMBEDDING else [(SENTENCES[1], text) for text in texts]

        self.traced = [batch(SENTENCES[:2]), batch(SENTENCES[:1])]  # The model may branch on whether any is padded.
        calls: dict[str, tuple[list[Any], dict[str, Any]]] = {
            "real text": (batch(SENTENCES), {}),
            "one text with a prompt": (batch(SENTENCES[2:3]), {"prompt": "Find this: "}),
            "empty, non-English and long text": (batch(UNUSUAL_TEXTS), {}),
        }
        self._cases: list[tuple[str, list[Any], dict[str, Any], Array]] = []
        for title, (inputs, options) in calls.items():
            try:
                self._cases.append((title, inputs, options, pipeline.expected(inputs, **options)))
            except Exception as error:
                if not self._cases:
                    raise UnsupportedError(f"sentence-transformers does not run it on text: {error}") from None

    def check(self, loaded: LoadedModel, numerics: Numerics) -> None:
        for title, inputs, options, expected in self._cases:
            error = relative_error(getattr(loaded, self._method)(inputs, **options), expected)
            _require_close(f"on {title}, {self._method}()", error, numerics, "sentence-transformers")
            typer.echo(f"  {self._method}() of {title}: error {error:.1e} against float32", err=True)


def _require_close(subject: str, error: float, numerics: Numerics, original: str = "eager") -> None:
    if not error <= numerics.tolerance:
        raise Error(f"{subject} differs from {original} by {error:.1e}, and {numerics.tolerance:.1e} is allowed")
