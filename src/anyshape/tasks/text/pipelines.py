"""`encode` and `predict`, as sentence-transformers has them. One native call runs the model and all that follows it."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from anyshape.archive.fields import malformed
from anyshape.errors import ArgumentError
from anyshape.tasks.text.settings import EMBEDDING, PROMPT_LENGTH, RERANKING, PipelineSettings
from anyshape.tasks.text.templated import templated_inputs
from anyshape.tasks.text.tokenizer import Text, Tokenizer, checked_pair, checked_text, checked_texts
from anyshape.tensor import Array

# sentence-transformers has these options too. Only the values that ask for nothing are accepted.
_DEFAULTS: dict[str, tuple[object, ...]] = {
    "convert_to_numpy": (True,),
    "convert_to_tensor": (False,),
    "device": (None,),
    "pool": (None,),
    "chunk_size": (None,),
}
_ENCODE_DEFAULTS = {**_DEFAULTS, "output_value": ("sentence_embedding",), "precision": ("float32", None)}


class HasPipeline(Protocol):
    device: str

    @property
    def _tokenizer(self) -> Tokenizer: ...

    @property
    def _pipeline(self) -> PipelineSettings: ...

    def function(self, name: str) -> Callable[..., Any]: ...


class _Pipeline:
    _function: str

    def __init__(self, model: HasPipeline) -> None:
        self._model = model

    def _refuse(self, options: Mapping[str, Any], method: str, defaults: Mapping[str, tuple[object, ...]]) -> None:
        for name, value in options.items():
            if name not in defaults:
                raise ArgumentError(f"{method}() has no option {name!r}")
            accepted = (*defaults[name], self._model.device) if name == "device" else defaults[name]
            if not any(type(value) is type(own) and value == own for own in accepted):
                fix = "give the device to anyshape.load()" if name == "device" else "leave it out"
                cause = f"{method}() does not support {name}={reprlib.repr(value)}, only {accepted[-1]!r}"
                raise ArgumentError(cause, fix=fix)

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        settings = self._model._pipeline
        if prompt is not None:
            if name is not None:
                raise ArgumentError("both a prompt and a prompt_name were given", fix="pass one of them")
            return checked_text(prompt, "the prompt")
        if (name := settings.default_prompt_name if name is None else name) is None:
            return ""
        if not isinstance(name, str) or name not in settings.prompts:
            raise ArgumentError(f"there is no prompt named {name!r}; the file has {reprlib.repr([*settings.prompts])}")
        return checked_text(settings.prompts[name], "the prompt")

    def _inputs(self, texts: Sequence[Text], prompt: str, task: str | None) -> dict[str, Array]:
        tokenizer, settings = self._model._tokenizer, self._model._pipeline
        if "attention_mask" not in tokenizer.settings.input_names:
            raise malformed("its pipeline has no attention_mask")
        if settings.chat:
            inputs = templated_inputs(tokenizer, settings.chat, texts, prompt, task)
        else:
            inputs = tokenizer.encode([_after(prompt, text) for text in texts])
        if not inputs["input_ids"].size:  # The texts are empty, and this tokenizer adds nothing to them.
            inputs = {name: np.zeros((len(texts), 1), np.int64) for name in inputs}
        return inputs if settings.include_prompt else inputs | {PROMPT_LENGTH: _prompt_length(tokenizer, prompt)}

    def _run(
        self, texts: Sequence[Text], prompt: str, task: str | None, batch_size: int, shows_progress: Any, output: str
    ) -> Array:
        """Returns a row of the named output for each text, in their order."""
        batch_size, results = _positive(batch_size, "batch_size"), None
        function = self._model.function(self._function)
        # The batches are those of sentence-transformers, in case a model's results depend on its padding.
        order = np.argsort([-len(x) if isinstance(x, str) else -len(x[0]) - len(x[1]) for x in texts])
        for start in _with_progress(range(0, len(texts), batch_size), shows_progress):
            rows = order[start : start + batch_size]
            result = function(**self._inputs([texts[row] for row in rows], prompt, task))
            found = result.get(output) if isinstance(result, Mapping) else None
            if not (isinstance(found, np.ndarray) and found.ndim == 2 and found.dtype == np.float32):
                raise malformed(f"its pipeline does not return `{output}` as a float32 matrix")
            results = np.empty((len(texts), found.shape[1]), np.float32) if results is None else results
            if found.shape != (len(rows), results.shape[1]):
                raise malformed(f"the `{output}` of its pipeline does not have one row of one length for each text")
            results[rows] = found
        assert results is not None
        return results


class Embedder(_Pipeline):
    _function = EMBEDDING

    def encode(
        self,
        inputs: Any = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        *,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        task: str | None = None,
        **options: Any,
    ) -> Array:
        """Returns a float32 row for each text, or a vector for one string, as `SentenceTransformer.encode` does."""
        inputs = options.pop("sentences", None) if inputs is None else inputs
        self._refuse(options, "encode", _ENCODE_DEFAULTS)
        texts = checked_texts([inputs] if isinstance(inputs, str) else inputs, "inputs")
        prompt = self._prompt(prompt_name, prompt)
        width = self._model._pipeline.truncate_dim if truncate_dim is None else _positive(truncate_dim, "truncate_dim")
        if not texts:
            return np.empty(0, np.float32)
        embeddings = self._run(texts, prompt, task, batch_size, show_progress_bar, "sentence_embedding")
        embeddings = np.ascontiguousarray(embeddings[:, :width])
        if normalize_embeddings:
            embeddings /= np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-12)
        return embeddings[0] if isinstance(inputs, str) else embeddings

    def encode_query(
        self, inputs: Any, prompt_name: str | None = None, prompt: str | None = None, **more: Any
    ) -> Array:
        """As `encode`, with the prompt named `query` unless another is given."""
        return self.encode(inputs, self._name_among(["query"], prompt_name, prompt), prompt, task="query", **more)

    def encode_document(
        self, inputs: Any, prompt_name: str | None = None, prompt: str | None = None, **more: Any
    ) -> Array:
        """As `encode`, with the prompt named `document`, `passage` or `corpus` unless another is given."""
        name = self._name_among(["document", "passage", "corpus"], prompt_name, prompt)
        return self.encode(inputs, name, prompt, task="document", **more)

    def _name_among(self, usual: Sequence[str], name: str | None, prompt: str | None) -> str | None:
        if name is not None or prompt is not None:
            return name
        return next((own for own in usual if own in self._model._pipeline.prompts), None)


class Reranker(_Pipeline):
    _function = RERANKING

    def predict(
        self,
        inputs: Any = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        activation_fn: Callable[[Array], Any] | None = None,
        apply_softmax: bool | None = False,
        **options: Any,
    ) -> Any:
        """Returns a score for each pair, or a row of them if there are several labels, as `CrossEncoder.predict` does.

        `activation_fn` takes the place of the model's own, and is given the logits as a NumPy array.
        """
        inputs = options.pop("sentences", None) if inputs is None else inputs
        self._refuse(options, "predict", _DEFAULTS)
        if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
            raise ArgumentError(f"inputs must be a pair of strings or a list of pairs, not {reprlib.repr(inputs)}")
        if activation_fn is not None and not callable(activation_fn):
            raise ArgumentError(f"activation_fn must be a function, not {reprlib.repr(activation_fn)}")
        prompt = self._prompt(prompt_name, prompt)
        if not (items := list(inputs)):
            return np.empty(0, np.float32)
        if is_one := isinstance(items[0], str):
            pairs = [checked_pair(items, "inputs")]
        else:
            pairs = [checked_pair(item, f"inputs[{at}]") for at, item in enumerate(items)]
        scores = self._run(pairs, prompt, None, batch_size, show_progress_bar, "logits" if activation_fn else "scores")
        scores = np.asarray(activation_fn(scores)) if activation_fn else scores
        if scores.shape[1:] == (1,):
            scores = scores[:, 0]
        elif apply_softmax and scores.ndim > 1:
            scores = np.exp(scores - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        return scores[0] if is_one else scores

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        return_documents: bool = False,
        **more: Any,
    ) -> list[dict[str, Any]]:
        """Returns the `corpus_id` and the `score` of each document, best first, as `CrossEncoder.rank` does."""
        if (labels := len(self._model._pipeline.labels)) != 1:
            raise ArgumentError(f"rank() needs a model with one label, and this has {labels}", fix="call predict()")
        if isinstance(documents, str) or not isinstance(documents, Iterable):
            raise ArgumentError(f"documents must be a list of strings, not {reprlib.repr(documents)}")
        count, texts = None if top_k is None else _positive(top_k, "top_k"), list(documents)
        scores = self.predict([(query, text) for text in texts], **more)
        return [
            {"corpus_id": at, "score": float(scores[at]), **({"text": texts[at]} if return_documents else {})}
            for at in np.argsort(-scores, kind="stable")[:count].tolist()
        ]


def _prompt_length(tokenizer: Tokenizer, prompt: str) -> Array:
    """Counts the tokens that pooling leaves out: the prompt's own, without the special one that ends a text."""
    tokens = tokenizer.encode([prompt])["input_ids"][0].tolist() if prompt else []
    return np.array(len(tokens) - bool(tokens and tokens[-1] in tokenizer.settings.special_ids), np.int64)


def _after(prompt: str, text: Text) -> Text:
    return prompt + text if isinstance(text, str) else (prompt + text[0], text[1])


def _positive(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ArgumentError(f"{name} must be a positive integer, not {reprlib.repr(value)}")
    return operator.index(value)


def _with_progress(steps: range, is_shown: Any) -> Iterable[int]:
    if not is_shown:
        return steps
    from rich.console import Console
    from rich.progress import track

    return track(steps, "Batches", console=Console(stderr=True))
