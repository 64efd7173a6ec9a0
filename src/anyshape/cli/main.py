"""The `anyshape` command."""

from __future__ import annotations

import importlib.util
from typing import Annotated

import typer

from anyshape.errors import Error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """A tensor compiler for shapes that change."""


@app.command()
def demo(
    model: Annotated[
        str, typer.Option(help="A Hugging Face text encoder: its id, or a folder.")
    ] = "sentence-transformers/all-MiniLM-L6-v2",
) -> None:
    """Compile a sentence encoder once, and compare it with eager PyTorch on batches of changing shape."""
    if missing := [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]:
        raise _failure(f'the demo needs {" and ".join(missing)}: run `pip install ".[hf]"` in a clone of anyshape')
    from anyshape.cli.demo import run_demo

    try:
        run_demo(model)
    except Error as error:
        raise _failure("\n".join([error.cause, *error.because])) from None


def _failure(message: str) -> typer.Exit:
    typer.echo(f"error: {message}", err=True)
    return typer.Exit(1)
