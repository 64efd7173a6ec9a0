"""`anyshape.load`: a loaded function, with a method for each task that its file holds."""

from __future__ import annotations

import os
import reprlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshape.archive import ContainerFile
from anyshape.errors import ArgumentError, Error
from anyshape.saved.load import LoadedFunction, naming_the_file, require_path
from anyshape.system.forking import cached_property
from anyshape.tasks.text.generating import TextGenerator, template_variables
from anyshape.tasks.text.pipelines import Embedder, Reranker
from anyshape.tasks.text.settings import EMBEDDING, GENERATION, RERANKING, TOKENIZER, PipelineSettings
from anyshape.tasks.text.tokenizer import Tokenizer, checked_texts, is_conversation
from anyshape.tensor import Array
from anyshape.tensor.options import CPU

if TYPE_CHECKING:
    from anyshape.tasks.generation import TokenGenerator

# The attachments that each method needs.
_NEEDS = {
    "encode": [EMBEDDING],
    "encode_query": [EMBEDDING],
    "encode_document": [EMBEDDING],
    "predict": [RERANKING],
    "rank": [RERANKING],
    "labels": [RERANKING],
    "generate": [GENERATION],
    "stream": [GENERATION, TOKENIZER],
    "tokenize": [TOKENIZER],
    "decode": [TOKENIZER],
}
_IN_WORDS = {
    EMBEDDING: "sentence-transformers pipeline",
    RERANKING: "cross-encoder",
    GENERATION: "programs for generation",
    TOKENIZER: "tokenizer",
}


def load(path: str | os.PathLike[str], /, *, device: Any = CPU) -> LoadedModel:
    """Verify a file that `save` wrote, and compile it for this machine. It needs no PyTorch, and runs no Python.

    It runs on the device, such as "cuda", wherever it was traced. Its results go to where its arguments came from.
    A file that `anyshape export` wrote may also have `encode`, `predict`, or `generate` and `stream`.
    """
    require_path(path, "load(path)")
    with naming_the_file(path):
        return LoadedModel(ContainerFile(os.path.expanduser(path)), str(device))


def methods_of(attachments: Mapping[str, str]) -> list[str]:
    return [name for name, needs in _NEEDS.items() if all(need in attachments for need in needs)]


class _MissingTaskError(ArgumentError, AttributeError):
    """With this, `hasattr` tells what a file holds."""


class LoadedModel(LoadedFunction):
    """Nothing of a task is read before it is used, so a direct call needs none of it."""

    @property
    def encode(self) -> Callable[..., Array]:
        return Embedder(self._having("encode")).encode

    @property
    def encode_query(self) -> Callable[..., Array]:
        return Embedder(self._having("encode_query")).encode_query

    @property
    def encode_document(self) -> Callable[..., Array]:
        return Embedder(self._having("encode_document")).encode_document

    @property
    def predict(self) -> Callable[..., Any]:
        return Reranker(self._having("predict")).predict

    @property
    def rank(self) -> Callable[..., list[dict[str, Any]]]:
        return Reranker(self._having("rank")).rank

    @property
    def labels(self) -> list[str]:
        return list(self._having("labels")._pipeline.labels)

    @property
    def generate(self) -> Callable[..., Array]:
        return TextGenerator(self._having("generate")).generate

    @property
    def stream(self) -> Callable[..., Iterator[str]]:
        return TextGenerator(self._having("stream")).stream

    @property
    def tokenize(self) -> Callable[..., dict[str, Array]]:
        return self._having("tokenize")._tokenize

    @property
    def decode(self) -> Callable[..., Any]:
        return self._having("decode")._decode

    def _having(self, method: str) -> LoadedModel:
        if missing := [need for need in _NEEDS[method] if need not in self.attachments]:
            methods = methods_of(self.attachments)
            raise _MissingTaskError(
                f"this file has no `{method}`, since it holds no {_IN_WORDS[missing[0]]}",
                because=[f"it has {', '.join(methods)}, and direct calls" if methods else "it has only direct calls"],
                fix="write it with `anyshape export`, which says what it leaves out",
            )
        return self

    def _tokenize(
        self,
        inputs: Any,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, Array]:
        """Returns the model's inputs, as a padded batch, for one or several strings, pairs or conversations."""
        batch = [inputs] if isinstance(inputs, str) or is_conversation(inputs) else inputs
        if isinstance(batch, list | tuple) and batch and all(map(is_conversation, batch)):
            return self._tokenizer.encode_chats(batch, template_variables(tools, chat_template_kwargs))
        if tools is not None or chat_template_kwargs is not None:
            raise ArgumentError("tools and chat_template_kwargs are for a chat template", fix="pass messages")
        return self._tokenizer.encode(checked_texts(batch, "inputs"))

    def _decode(self, ids: Any, skip_special_tokens: bool = True) -> Any:
        """Returns the text of a row of token ids, or a list with that of each row of a batch."""
        rows = ids.tolist() if hasattr(ids, "tolist") else ids
        if isinstance(rows, list | tuple) and rows and isinstance(rows[0], list | tuple | np.ndarray):
            return [self._decode(row, skip_special_tokens) for row in rows]
        if not (
            isinstance(rows, list | tuple) and all(isinstance(n, int | np.integer) and 0 <= n < 2**32 for n in rows)
        ):
            raise ArgumentError(f"decode() takes rows of token ids, not {reprlib.repr(ids)}")
        return self._tokenizer.decode(rows, skip_special_tokens)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if TOKENIZER not in self.attachments:
            raise ArgumentError("this needs a tokenizer, and the file holds none", fix="export a model that has one")
        with self._naming_the_file("cannot use"):
            return Tokenizer(self.attachments)

    @cached_property
    def _pipeline(self) -> PipelineSettings:
        with self._naming_the_file("cannot use"):
            return PipelineSettings.read(self.attachments, EMBEDDING if EMBEDDING in self.attachments else RERANKING)

    @cached_property
    def _generator(self) -> TokenGenerator:
        from anyshape.tasks.generation import TokenGenerator

        weak: Any = weakref.proxy(self)  # A cycle would keep the weights until the next collection.
        with self._naming_the_file("cannot use"):
            return TokenGenerator(weak)

    def _prepare_to_stream(self) -> None:
        """Reads the tokenizer on another thread while the first function loads. From 1.0, that needs no GIL."""
        from anyshape.tasks.generation.description import ENCODE, PROMPT

        def read() -> None:
            with suppress(Error):  # The caller meets it when it asks for the tokenizer itself.
                self._tokenizer  # noqa: B018

        if "_tokenizer" not in vars(self):
            first = self.function(ENCODE if self._generator.is_encoder_decoder else PROMPT)
            (reader := threading.Thread(target=read)).start()
            try:
                first._prepare()
            finally:
                reader.join()

    def __str__(self) -> str:
        methods = methods_of(self.attachments)
        return "\n".join([super().__str__(), *([f"methods: {', '.join(methods)}"] if methods else [])])
