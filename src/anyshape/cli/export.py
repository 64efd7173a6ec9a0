"""`anyshape export`: a Hugging Face model as a file, which is put in place only once it has matched eager PyTorch."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from anyshape.cli.arrays import flattened
from anyshape.cli.comparing import Inputs, describe, relative_error, require_native, step
from anyshape.errors import ArgumentError, Error, ShapeError
from anyshape.jit import compile
from anyshape.saved.load import load
from anyshape.saved.save import save
from anyshape.tensor import Array

# (batch, length) pairs. The file is also checked at shapes that no trace has seen.
_TRACED, _UNSEEN = ((2, 9), (1, 1)), ((1, 7), (3, 17), (5, 40), (1, 512))


def run_export(name: str, output: Path, input_sets: Sequence[str], has_head: bool, tolerance: float) -> None:
    with tempfile.TemporaryDirectory(prefix=".anyshape-", dir=output.resolve().parent) as folder:
        with step(f"Loading {name}"):
            from anyshape.frontends.torch.interop.hub import HubModel

            hub = HubModel(name, has_head)
        if hub.untrained:
            typer.echo(f"warning: the checkpoint lacks {', '.join(hub.untrained)}, so they are random", err=True)
        fast, cases = compile(hub.model), []
        with step(f"Compiling {type(hub.model).__name__}"):
            for names in [text.replace(",", " ").split() for text in input_sets or [""]]:
                for shape in (*_TRACED, *_UNSEEN):
                    inputs = hub.named_inputs(*shape, names)
                    try:
                        cases.append((inputs, flattened(hub.run(hub.model, inputs))))
                    except Exception as error:
                        if shape == _TRACED[0]:
                            raise ArgumentError(f"the model does not run on {describe(inputs)}: {error}") from None
                        continue  # The eager model does not run at this shape either.
                    if shape in _TRACED:
                        hub.run(fast, inputs)
        require_native(fast, "no file was written")
        with step("Saving"):
            try:
                save(fast, unchecked := Path(folder) / output.name)
            except Error as refusal:
                refusal.at = None  # There is no user line to point at.
                raise
            loaded = load(unchecked)
        typer.echo("Checking the file against eager PyTorch", err=True)
        if not sum(_is_served(loaded, inputs, expected, tolerance) for inputs, expected in cases):
            raise Error("the file serves none of the shapes that it was checked at", because=["no file was written"])
        if output.exists():
            shutil.copymode(output, unchecked)
        unchecked.replace(output.resolve())
    typer.echo(f"Wrote {output}, {output.stat().st_size / 1e6:.1f} MB\n{loaded}")


def _is_served(loaded: Any, inputs: Inputs, expected: dict[str, Array], tolerance: float) -> bool:
    """Returns whether the file accepts the inputs, and raises if its results are wrong."""
    try:
        actual = flattened(loaded(**inputs))
    except ShapeError as refusal:
        typer.echo(f"  {describe(inputs)}: warning: not served, because {refusal.cause}", err=True)
        return False
    worst = 0.0
    for name, wanted in expected.items():
        error = relative_error(actual.get(name), wanted)
        if not error <= tolerance:
            cause = f"at {describe(inputs)}, {name} differs from eager by {error:.1e}, and {tolerance:.1e} is allowed"
            raise Error(cause, because=["no file was written"])
        worst = max(worst, error)
    typer.echo(f"  {describe(inputs)}: error {worst:.1e}", err=True)
    return True
