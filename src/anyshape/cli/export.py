"""`anyshape export`: a Hugging Face model as a file, which is put in place only once it has matched the original."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from anyshape.archive import Container, write_container
from anyshape.cli.comparing import Inputs, require_native, step
from anyshape.cli.export_checks import DirectCalls, PipelineCalls
from anyshape.cli.numerics import Numerics
from anyshape.cli.samples import SENTENCES, UNUSUAL_TEXTS
from anyshape.errors import DataDependentError, Error, UnsupportedError
from anyshape.jit import compile
from anyshape.saved.save import Saver
from anyshape.tasks.model import LoadedModel, load
from anyshape.tasks.text.settings import EMBEDDING, GENERATION

if TYPE_CHECKING:
    from anyshape.frontends.torch.interop.hub import HubModel


def run_export(
    name: str, output: Path, input_sets: Sequence[str] = (), has_head: bool = True, numerics: Numerics | None = None
) -> None:
    numerics = numerics or Numerics()
    with tempfile.TemporaryDirectory(prefix=".anyshape-", dir=output.resolve().parent) as folder:
        with step(f"Loading {name}"):
            from anyshape.frontends.torch.interop.hub import HubModel

            hub = HubModel(name, has_head)
        if hub.untrained:
            typer.echo(f"warning: the checkpoint lacks {', '.join(hub.untrained)}, so they are random", err=True)
        with step("Running eager PyTorch"):
            direct = DirectCalls(hub, input_sets)
        exporter = _Exporter(hub := hub.converted(numerics.dtype), direct.traced(hub), numerics)
        try:
            write_container(unchecked := Path(folder) / output.name, exporter.container())
            loaded = load(unchecked)
            typer.echo("Checking the file against the original", err=True)
            direct.check(loaded, hub, numerics)
            exporter.check(loaded)
        except Error as error:
            error.because += ("no file was written",)
            raise
        if output.exists():
            shutil.copymode(output, unchecked)
        unchecked.replace(output.resolve())
    typer.echo(f"Wrote {output}, {output.stat().st_size / 1e6:.1f} MB\n{loaded}")


class _Exporter:
    """Puts in a file what it can of the model's task. For a part that it leaves out, it gives the reason."""

    def __init__(self, hub: HubModel, calls: Sequence[Inputs], numerics: Numerics) -> None:
        self._hub, self._calls, self._numerics = hub, calls, numerics
        self._pipeline_calls: PipelineCalls | None = None

    def container(self) -> Container:
        if container := self._with_pipeline():
            return container
        if not (container := self._with_generation()):
            container = (saver := Saver()).container(self._add_model(saver))
        return container._replace(attachments={**container.attachments, **self._tokenizer_attachments(container)})

    def check(self, loaded: LoadedModel) -> None:
        if self._pipeline_calls:
            self._pipeline_calls.check(loaded, self._numerics)
        if GENERATION in loaded.attachments:
            from anyshape.frontends.torch.interop.generation import check_generation

            check_generation(self._hub.model, loaded._generator, self._numerics.tolerance)
            typer.echo("  generate: its greedy choices are the original's", err=True)

    def _add_model(self, saver: Saver) -> str:
        return self._add(saver, type(self._hub.model).__name__, self._hub.model, self._calls)

    def _add(self, saver: Saver, title: str, function: Any, calls: Sequence[Inputs], **options: Any) -> str:
        with step(f"Compiling {title}"):
            fast = compile(function, **self._numerics.compile_options, **options)
            for inputs in calls:
                self._hub.run(fast, inputs)
            require_native(fast, "they cannot be saved")
            try:
                return saver.add(fast)
            except Error as refusal:
                refusal.at = None  # There is no user line to point at.
                raise

    def _with_pipeline(self) -> Container | None:
        from anyshape.frontends.torch.interop.pipeline import Pipeline, task_of

        hub, dtype = self._hub, self._numerics.dtype
        with _leaving_out("encode() or predict(), only the bare model"):
            task = task_of(hub.name, hub.model)
            if task is None or hub.tokenizer is None or not (hub.has_head or task == EMBEDDING):
                return None
            with step("Running sentence-transformers"):
                calls = PipelineCalls(pipeline := Pipeline(hub.name, task))
            pipeline = pipeline if dtype == "float32" else Pipeline(hub.name, task, dtype)
            pipeline.share_weights_with(hub.model)
            attachments, traced = pipeline.attachments(SENTENCES + UNUSUAL_TEXTS), map(pipeline.inputs, calls.traced)
            direct = self._add_model(saver := Saver())
            whole = self._add(saver, "its pipeline", pipeline.forward, list(traced), padding="attention_mask")
            container = saver.container(direct, {task: whole})
            self._pipeline_calls = calls
            return container._replace(attachments={**container.attachments, **attachments})
        return None

    def _with_generation(self) -> Container | None:
        if (model := self._hub.model).can_generate():
            from anyshape.frontends.torch.interop.generation import export_generation

            with _leaving_out("generate() or stream()"), step(f"Compiling {type(model).__name__} to generate"):
                return export_generation(model, self._calls, **self._numerics.compile_options)
        return None

    def _tokenizer_attachments(self, container: Container) -> dict[str, str]:
        from anyshape.frontends.torch.interop.tokenizer import chat_refusal, tokenizer_attachments

        hub, texts, changed = self._hub, SENTENCES + UNUSUAL_TEXTS, dict[str, Any]()
        if GENERATION in container.attachments:  # A prompt that is too long gets an error, and is not cut short.
            changed = {"max_length": None} | ({} if hub.model.config.is_encoder_decoder else {"padding_side": "left"})
        with _leaving_out("tokenizer"):
            if hub.tokenizer_failure:
                raise UnsupportedError(hub.tokenizer_failure)
            if hub.tokenizer is None:
                if hub.model.main_input_name == "input_ids" or GENERATION in container.attachments:
                    typer.echo("note: the model has no tokenizer, so the file takes and gives no text", err=True)
                return {}
            attachments = tokenizer_attachments(hub.tokenizer, texts, **changed)
            if hub.tokenizer.chat_template and (reason := chat_refusal(hub.tokenizer, attachments, texts)):
                typer.echo(f"warning: the file has no chat template: {reason}", err=True)
                return tokenizer_attachments(hub.tokenizer, texts, **changed, chat_templates={})
            return attachments
        return {}


@contextmanager
def _leaving_out(what: str) -> Iterator[None]:
    try:
        yield
    except (UnsupportedError, DataDependentError) as error:
        typer.echo("\n  ".join([f"warning: the file has no {what}: {error.cause}", *error.because]), err=True)
