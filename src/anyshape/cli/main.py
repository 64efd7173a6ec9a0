"""The `anyshape` command."""

from __future__ import annotations

import ast
import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from anyshape.archive.kinds import SAVED
from anyshape.cli import saved
from anyshape.cli.numerics import FloatType, IntegerType, Numerics
from anyshape.cli.paths import REPORT, expanded, model_named, require_replaceable
from anyshape.errors import DataDependentError, Error, UnsupportedError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_USUAL_SHAPES = ("2x16", "1x5", "4x48", "1x1", "3x128")
_HubModel = Annotated[str, typer.Argument(help="A Hugging Face model: its id, or a folder.")]
_Shapes = Annotated[
    list[str] | None,
    typer.Option(metavar="BATCHxLENGTH", help="A call to make. Repeat it.", show_default=" ".join(_USUAL_SHAPES)),
]
_Tolerance = Annotated[
    float | None,
    typer.Option(min=0, help="The largest relative L2 error against eager.", show_default="1e-4 in float32"),
]
_DType = Annotated[FloatType, typer.Option(help="The type of the weights and the activations.")]
_Precision = Annotated[IntegerType | None, typer.Option(help="Run matmuls and convolutions in these integers.")]
_GENERATING = "With --prompt"
_SavedFile = Annotated[Path, typer.Argument(help="A file that `anyshape export` or `anyshape.save` wrote.")]


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib import metadata

        typer.echo(f"anyshape {metadata.version('anyshape')}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the release.")] = False,
) -> None:
    """A tensor compiler for shapes that change."""


@app.command()
def demo(
    model: Annotated[
        str, typer.Option(help="A Hugging Face text encoder: its id, or a folder.")
    ] = "sentence-transformers/all-MiniLM-L6-v2",
) -> None:
    """Compile a sentence encoder once, and compare it with eager PyTorch on batches of changing shape."""
    _require_hugging_face("the demo")
    from anyshape.cli.demo import run_demo

    with _reporting_mistakes():
        run_demo(model_named(model))


@app.command()
def bench(
    model: _HubModel,
    shape: _Shapes = None,
    tokens: Annotated[int, typer.Option(min=0, help="How many a language model is to generate, besides.")] = 16,
    rounds: Annotated[int, typer.Option(min=1, help="Each time is the median of so many.")] = 5,
    dtype: _DType = FloatType.float32,
    precision: _Precision = None,
    tolerance: _Tolerance = None,
) -> None:
    """Time a model beside eager PyTorch on made-up inputs of several shapes, and check its results."""
    shapes = list(map(_batch_and_length, shape or _USUAL_SHAPES))
    _require_hugging_face("this command")
    from anyshape.cli.bench import run_bench

    with _reporting_mistakes():
        run_bench(model_named(model), shapes, tokens, rounds, Numerics(dtype, tolerance, precision))


@app.command()
def explain(
    model: _HubModel,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path("anyshape-report.html"),
    shape: _Shapes = None,
) -> None:
    """Compile a model, call it on made-up inputs of several shapes, and print its report and write it as a page."""
    shapes = list(map(_batch_and_length, shape or _USUAL_SHAPES))
    with _reporting_mistakes():
        require_replaceable(output := expanded(output), REPORT, [expanded(Path(model))])
        model = model_named(model)
    _require_hugging_face("this command")
    from anyshape.cli.explain import explain_model

    with _reporting_mistakes():
        report = explain_model(model, shapes)
        typer.echo(str(report))
        typer.echo(f"Wrote {report.to_html(output)}", err=True)


@app.command()
def export(
    model: _HubModel,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,NAME",
            help="The inputs that the file is to take. Repeat it for other sets.",
            show_default="those that its tokenizer gives",
        ),
    ] = None,
    head: Annotated[bool, typer.Option(help="Keep the checkpoint's head, such as a classifier.")] = True,
    dtype: _DType = FloatType.float32,
    precision: _Precision = None,
    tolerance: _Tolerance = None,
) -> None:
    """Save a model and its tokenizer as a file that runs without PyTorch, and check it against the original."""
    with _reporting_mistakes():
        require_replaceable(output := expanded(output), SAVED, [expanded(Path(model))])
        model = model_named(model)
    _require_hugging_face("this command")
    from anyshape.cli.export import run_export

    with _reporting_mistakes():
        run_export(model, output, inputs or (), head, Numerics(dtype, tolerance, precision))


@app.command()
def inspect(
    file: _SavedFile,
    calls: Annotated[bool, typer.Option("--calls", help="List every call and condition in full.")] = False,
    graph: Annotated[bool, typer.Option("--graph", help="Print each program's graph too.")] = False,
) -> None:
    """Verify a saved file, and show its weights and the calls that it serves."""
    with _reporting_mistakes():
        saved.inspect_file(expanded(file), calls, graph)


def _generating(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=_GENERATING, show_default=False)


@app.command()
def run(
    file: _SavedFile,
    inputs: Annotated[
        Path | None, typer.Argument(help="An .npz or .safetensors file, with each argument under its name.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The .npz or .safetensors to write.")] = None,
    device: Annotated[str, typer.Option(help="Where to run it, such as cuda or cuda:1.")] = "cpu",
    prompt: Annotated[str | None, typer.Option(help="Text to answer, or - to read it from standard input.")] = None,
    system: Annotated[str | None, _generating("A system message to put before the prompt.")] = None,
    raw: Annotated[bool | None, _generating("Continue the prompt, without the chat template.", "--raw")] = None,
    max_new_tokens: Annotated[int | None, _generating("The most tokens to generate.")] = None,
    min_new_tokens: Annotated[int | None, _generating("No end token comes before so many.")] = None,
    temperature: Annotated[float | None, _generating("Sample at this temperature. 0 is greedy.")] = None,
    top_k: Annotated[int | None, _generating("Sample among so many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, _generating("Sample among the likeliest, up to this probability.")] = None,
    repetition_penalty: Annotated[float | None, _generating("Above 1, tokens are repeated less.")] = None,
    seed: Annotated[int | None, _generating("The same seed samples the same answer.")] = None,
    stop: Annotated[list[str] | None, _generating("End the answer before this text. Repeat it.")] = None,
    option: Annotated[list[str] | None, _generating("Any other option of generate(), such as num_beams=1.")] = None,
) -> None:
    """Stream a saved model's answer to a prompt, or call a saved file on arrays and write its results."""
    named = {"max_new_tokens": max_new_tokens, "min_new_tokens": min_new_tokens, "seed": seed, "top_k": top_k}
    floats = {"temperature": temperature, "top_p": top_p, "repetition_penalty": repetition_penalty}
    options = {name: value for name, value in (named | floats).items() if value is not None}
    if prompt is not None:
        if inputs or output:
            raise typer.BadParameter("it goes with neither INPUTS nor --output", param_hint="--prompt")
        given: dict[str, Any] = {
            **options,
            **({"stop_strings": stop} if stop else {}),
            **dict(map(_option, option or ())),
        }
        with _reporting_mistakes():
            saved.answer_prompt(expanded(file), prompt, system, bool(raw), device, given)
        return
    if inputs is None or output is None:
        raise typer.BadParameter("give INPUTS and --output, or give --prompt")
    others = {"system": system, "raw": raw or None, "stop": stop or None, "option": option or None}
    if unused := [name for name, value in {**options, **others}.items() if value is not None]:
        raise typer.BadParameter("it needs --prompt", param_hint=f"--{unused[0].replace('_', '-')}")
    with _reporting_mistakes():
        saved.run_file(expanded(file), expanded(inputs), expanded(output), device)


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Remove every entry first.")] = False) -> None:
    """Show where the cache of machine code is, and how large."""
    with _reporting_mistakes():
        saved.show_cache(clear)


def _batch_and_length(text: str) -> tuple[int, int]:
    if sizes := re.fullmatch(r"\s*([1-9]\d*)\s*[xX,]\s*([1-9]\d*)\s*", text):
        return int(sizes[1]), int(sizes[2])
    raise typer.BadParameter(f"{text!r} is not a batch size and a length, such as 4x32", param_hint="--shape")


def _option(text: str) -> tuple[str, Any]:
    """Reads the value as Python does, since errors suggest values such as `None`. Anything else is text."""
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise typer.BadParameter(f"{text!r} is not a name and a value, such as num_beams=1", param_hint="--option")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError):
        return name, value


def _require_hugging_face(subject: str) -> None:
    if missing := [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]:
        raise _failure(f'{subject} needs {" and ".join(missing)}: run `pip install ".[hf]"` in a clone of anyshape')


@contextmanager
def _reporting_mistakes() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # The reader has seen enough, and Typer ends quietly.
        raise
    except (UnsupportedError, DataDependentError, OSError) as error:  # The first two name a line of the model.
        raise _failure(str(error)) from None
    except Error as error:
        fix = [f"fix: {error.fix}"] if error.fix else []
        raise _failure("\n  ".join([error.cause, *error.because, *fix])) from None


def _failure(message: str) -> typer.Exit:
    typer.echo(f"error: {message}", err=True)
    return typer.Exit(1)
