"""How each contender is set up, on the same number of threads."""

from __future__ import annotations

import importlib.util
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from native import require_native
from streams import Inputs, Stream, tensors_of

import anyshape

Binder = Callable[[Inputs], Callable[[], Any]]  # Converts the inputs outside the timing, and gives the call.


class Contender:
    package: str | None = None  # A peer's. What it keeps in its folder holds for one version of this.
    export: Callable[[Stream, Any, Path], None] | None = None  # It has a process of its own, which takes the model.

    def start(self, stream: Stream, model: Any, folder: Path, threads: int) -> Binder:
        compiled = self.compile(model, folder)
        return lambda inputs: stream.bind(compiled, tensors_of(inputs))

    def compile(self, model: Any, folder: Path) -> Any:
        return model

    def check(self) -> None:
        """Raises if the calls so far did not run as this contender's."""


class Anyshape(Contender):
    def __init__(self, **options: Any) -> None:
        self._options = options

    def compile(self, model: Any, folder: Path) -> Any:
        self._fast = anyshape.compile(model, **self._options)
        return self._fast

    def check(self) -> None:
        require_native(self._fast)


class TorchCompile(Contender):
    package = "torch"

    def compile(self, model: Any, folder: Path) -> Any:
        # Its precompiled headers go to the temporary folder, wherever its cache is.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
        return torch.compile(model, dynamic=True, options={"freezing": True})


class _Exportable(torch.nn.Module):
    """With inputs by position, and only the result that is checked."""

    def __init__(self, stream: Stream, model: Any) -> None:
        super().__init__()
        self.stream, self.model = stream, model
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.stream.bind(self.model, dict(zip(self.stream.changing_axes, tensors, strict=True)))()


class OnnxRuntime(Contender):
    package = "onnxruntime"

    def export(self, stream: Stream, model: Any, folder: Path) -> None:
        """The tracing exporter, with attention written out, gives the fastest graph and one that can be fused."""
        if hasattr(model, "set_attn_implementation"):
            model.set_attn_implementation("eager")
        example, axes = tuple(tensors_of(stream.example()).values()), stream.changing_axes
        options = {"dynamo": False, "opset_version": 17, "input_names": list(axes), "dynamic_axes": axes}
        torch.onnx.export(_Exportable(stream, model), example, str(folder / "model.onnx"), **options)

    def start(self, stream: Stream, model: Any, folder: Path, threads: int) -> Binder:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
        return lambda inputs: lambda: session.run(None, inputs)[0]


class OptimisedOnnxRuntime(OnnxRuntime):
    def export(self, stream: Stream, model: Any, folder: Path) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        super().export(stream, model, folder)
        path, config = str(folder / "model.onnx"), model.config
        optimize_model(path, "bert", config.num_attention_heads, config.hidden_size).save_model_to_file(path)


class IntegerOnnxRuntime(OptimisedOnnxRuntime):
    def export(self, stream: Stream, model: Any, folder: Path) -> None:
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        super().export(stream, model, folder)
        path, options = folder / "model.onnx", {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(path, path, per_channel=True, extra_options=options)


class CTranslate2(Contender):
    package = "ctranslate2"

    def export(self, stream: Stream, model: Any, folder: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(model.name_or_path).convert(str(folder / "model"), quantization="int8")

    def start(self, stream: Stream, model: Any, folder: Path, threads: int) -> Binder:
        import ctranslate2

        encoder = ctranslate2.Encoder(str(folder / "model"), compute_type="int8", intra_threads=threads)

        def bind(inputs: Inputs) -> Callable[[], Any]:
            rows = [row[: mask.sum()].tolist() for row, mask in zip(*inputs.values(), strict=True)]
            return lambda: encoder.forward_batch(rows).last_hidden_state

        return bind


def _openvino() -> Any:
    if importlib.util.find_spec("openvino_telemetry"):
        raise RuntimeError("importing openvino would send telemetry: run `pip uninstall openvino-telemetry`")
    import openvino

    return openvino


class OpenVino(Contender):
    package = "openvino"

    def export(self, stream: Stream, model: Any, folder: Path) -> None:
        example, openvino = tensors_of(stream.example()), _openvino()
        shapes = [
            [-1 if axis in stream.changing_axes[name] else size for axis, size in enumerate(x.shape)]
            for name, x in example.items()
        ]
        converted = openvino.convert_model(_Exportable(stream, model), input=shapes, example_input=(*example.values(),))
        openvino.save_model(self.optimise(stream, converted), folder / "model.xml", compress_to_fp16=False)

    def optimise(self, stream: Stream, converted: Any) -> Any:
        return converted

    def start(self, stream: Stream, model: Any, folder: Path, threads: int) -> Binder:
        core = _openvino().Core()
        core.set_property({"ENABLE_MMAP": False})  # Mapped weights would not count as its memory.
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        request = core.compile_model(folder / "model.xml", "CPU", settings).create_infer_request()

        def bind(inputs: Inputs) -> Callable[[], Any]:
            arrays = list(inputs.values())
            return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]

        return bind


class IntegerOpenVino(OpenVino):
    def optimise(self, stream: Any, converted: Any) -> Any:
        import nncf

        return nncf.quantize(converted, nncf.Dataset(stream.calibration(), lambda inputs: list(inputs.values())))


CONTENDERS: dict[str, Contender] = {
    "eager": Contender(),
    "torch.compile": TorchCompile(),
    "onnxruntime": OnnxRuntime(),
    "onnxruntime-optimised": OptimisedOnnxRuntime(),
    "openvino": OpenVino(),
    "onnxruntime-int8": IntegerOnnxRuntime(),
    "ctranslate2-int8": CTranslate2(),
    "openvino-int8": IntegerOpenVino(),
    "anyshape": Anyshape(),
    "anyshape-int16": Anyshape(precision="int16"),
    "anyshape-int8": Anyshape(precision="int8"),
    "anyshape-int8-padding": Anyshape(precision="int8", padding="attention_mask"),
    "anyshape-padding": Anyshape(padding="attention_mask"),
}
