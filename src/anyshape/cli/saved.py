"""The commands that need no PyTorch: `inspect`, `run` and `cache`."""

from __future__ import annotations

import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import typer

from anyshape import settings
from anyshape.archive import ContainerFile, read_document
from anyshape.archive.container import FUNCTION
from anyshape.archive.fields import shown
from anyshape.backends.llvm import cache
from anyshape.cli.arrays import flattened, read_arrays, require_known_suffix, write_arrays
from anyshape.cli.paths import ARRAYS, require_replaceable
from anyshape.errors import ArgumentError
from anyshape.saved.load import naming_the_file
from anyshape.tasks.model import load, methods_of
from anyshape.tasks.text.settings import EMBEDDING, RERANKING, TOKENIZER, PipelineSettings, TokenizerSettings
from anyshape.tensor import Array

_MOST_OPERATORS = 12


def inspect_file(path: Path, shows_calls: bool, shows_graphs: bool) -> None:
    with naming_the_file(path):
        container = ContainerFile(path).read()
        contents = read_document(container.document, container.types)
        documents = {
            name.removeprefix(FUNCTION): x for name, x in container.attachments.items() if name.startswith(FUNCTION)
        }
        functions = {shown(name, "a name"): read_document(x, container.types) for name, x in documents.items()}
        tasks = list(_describe_tasks(container.attachments))
    weights, programs = container.tensors.values(), contents.programs
    operators = Counter(str(node.primitive) for program in programs for node in program.graph.nodes)
    elements, megabytes = sum(x.size for x in weights), sum(x.nbytes for x in weights) / 1e6
    typer.echo(f"{path}: checksum and graphs verified")
    typer.echo(f"written by  anyshape {contents.release or '(release unknown)'}")
    typer.echo(f"weights     {len(weights)} tensors, {elements:,} elements, {megabytes:.1f} MB")
    typer.echo(f"programs    {len(programs)}, with {sum(len(program.traces) for program in programs)} traces")
    common = [f"{name} {count}" for name, count in operators.most_common(None if shows_graphs else _MOST_OPERATORS)]
    others = [f"and {len(operators) - len(common)} more"] * (len(common) < len(operators))
    typer.echo(f"operators   {', '.join(common + others) or 'none'}")
    if functions:
        typer.echo(f"functions   {_listed(functions)}")
    typer.echo("\n".join([*tasks, "serves", *(f"  {line}" for line in contents.describe_calls(shows_calls))]))
    for name, function in functions.items() if shows_calls else ():
        typer.echo("\n".join([f"function {name}", *(f"  {line}" for line in function.describe_calls(True))]))
    for program in (x for own in (contents, *functions.values()) for x in own.programs) if shows_graphs else ():
        typer.echo(f"\n{program.graph}")


def _listed(names: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(names), 100, placeholder=" ...")


def _describe_tasks(attachments: Mapping[str, str]) -> Iterator[str]:
    if methods := methods_of(attachments):
        yield f"methods     {', '.join(methods)}"
    if TOKENIZER in attachments:
        tokenizer = TokenizerSettings.read(attachments)
        limit = [f"at most {tokenizer.max_length} tokens"] if tokenizer.max_length else []
        template = ["a chat template"] if tokenizer.chat_templates else []
        yield f"tokenizer   {'; '.join([', '.join(tokenizer.input_names), *limit, *template])}"
    for pipeline in (
        PipelineSettings.read(attachments, task) for task in (EMBEDDING, RERANKING) if task in attachments
    ):
        prompts = [name for name, text in pipeline.prompts.items() if text]
        for title, names in {"prompts": prompts, "labels": pipeline.labels}.items():
            if names:
                yield f"{title:12}{_listed(map(repr, names))}"


def answer_prompt(
    path: Path, prompt: str, system: str | None, is_raw: bool, device: str, options: Mapping[str, Any]
) -> None:
    """Streams the answer to standard output."""
    stream = (model := load(path, device=device)).stream
    model._prepare_to_stream()
    is_chat = bool(model._tokenizer.settings.chat_templates) and not is_raw
    if system is not None and not is_chat:
        raise ArgumentError(
            f"--system needs a chat template, and {'--raw skips it' if is_raw else 'the file has none'}"
        )
    turns = {"system": system, "user": (prompt := sys.stdin.read() if prompt == "-" else prompt)}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    is_open = False
    try:
        for piece in stream(messages if is_chat else prompt, **options):
            print(piece, end="", flush=True)
            is_open = not piece.endswith("\n")
    finally:
        if is_open:
            print(flush=True)


def run_file(path: Path, inputs: Path, output: Path, device: str) -> None:
    require_known_suffix(output)
    require_replaceable(output, ARRAYS, [path, inputs])
    named = read_arrays(inputs)
    positional: list[Array] = []
    while (name := f"arr_{len(positional)}") in named:  # numpy.savez names its positional arguments so.
        positional.append(named.pop(name))
    arrays = flattened(load(path, device=device)(*positional, **named))
    write_arrays(output, arrays)
    for name, x in arrays.items():
        typer.echo(f"{name}: {x.dtype}{list(x.shape)}")


def show_cache(clears: bool) -> None:
    limit = settings.cache_bytes()
    if clears:
        cache.clear()
    entries = cache.entries()
    typer.echo(f"folder   {cache.folder()}")
    typer.echo(f"entries  {len(entries)}")
    allowed = f"of at most {limit / 1e6:.0f} MB" if limit else "and ANYSHAPE_CACHE_MB=0 has turned the cache off"
    typer.echo(f"size     {sum(entry.size for entry in entries) / 1e6:.1f} MB {allowed}")
