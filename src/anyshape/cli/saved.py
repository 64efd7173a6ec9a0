"""The commands that need no PyTorch: `inspect`, `run` and `cache`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import typer

from anyshape import settings
from anyshape.archive import ContainerFile, read_document
from anyshape.backends.llvm import cache
from anyshape.cli.arrays import flattened, read_arrays, require_known_suffix, write_arrays
from anyshape.cli.paths import ARRAYS, require_replaceable
from anyshape.saved.load import load, naming_the_file
from anyshape.tensor import Array


def inspect_file(path: Path, shows_graphs: bool) -> None:
    with naming_the_file(path):
        container = ContainerFile(path).read()
        contents = read_document(container.document, container.types)
    weights, programs = container.tensors.values(), contents.programs
    operators = Counter(str(node.primitive) for program in programs for node in program.graph.nodes)
    elements, megabytes = sum(x.size for x in weights), sum(x.nbytes for x in weights) / 1e6
    typer.echo(f"{path}: checksum and graphs verified")
    typer.echo(f"written by  anyshape {contents.release or '(release unknown)'}")
    typer.echo(f"weights     {len(weights)} tensors, {elements:,} elements, {megabytes:.1f} MB")
    typer.echo(f"programs    {len(programs)}, with {sum(len(program.traces) for program in programs)} traces")
    typer.echo(f"operators   {', '.join(f'{name} {count}' for name, count in operators.most_common()) or 'none'}")
    typer.echo("\n".join(["serves", *(f"  {line}" for line in contents.describe_calls())]))
    for program in programs if shows_graphs else ():
        typer.echo(f"\n{program.graph}")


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
