"""The saved format and its compatibility rules. docs/format.md is its specification."""

from anyshape.archive.container import Container, ContainerFile, write_container
from anyshape.archive.contents import Contents, Parameters, StoredProgram, StoredTrace
from anyshape.archive.reading import read_document
from anyshape.archive.writing import write_document

__all__ = [
    "Container", "ContainerFile", "Contents", "Parameters", "StoredProgram", "StoredTrace",
    "read_document", "write_container", "write_document",
]  # fmt: skip
