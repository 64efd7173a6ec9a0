"""`save`: the traces of a compiled function, as the contents of a file."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from anyshape.archive import (
    Container,
    Contents,
    Parameters,
    StoredProgram,
    StoredTrace,
    Write,
    read_document,
    write_container,
    write_document,
)
from anyshape.archive.structures import CONSTANT_TYPES, Constant
from anyshape.capture.examples import Example
from anyshape.capture.recorder import Captured, Recorder
from anyshape.errors import ArchiveError, ArgumentError, UnsupportedError
from anyshape.jit.function import CompiledFunction, compiled_function_of
from anyshape.jit.variant import Trace
from anyshape.ops import Pattern
from anyshape.saved.coverage import covering
from anyshape.saved.load import LoadedFunction, require_path
from anyshape.saved.stateless import is_independent_of_earlier_calls, without_carried_numbers
from anyshape.saved.weights import StoredTensors, StructureMaker
from anyshape.shapes import negate


def save(compiled: Any, path: str | os.PathLike[str], /) -> None:
    """Write a compiled function's traces and weights to one file, which `load` runs without PyTorch.

    Call it first, once for each set of arguments that the file is to accept. The file that was at the path stays
    whole until the new one is complete.
    """
    require_path(path, "save(compiled, path)")
    is_loaded = isinstance(compiled, LoadedFunction)
    write_container(path, compiled.container() if is_loaded else _container_of(compiled_function_of(compiled, "save")))


def _container_of(function: CompiledFunction) -> Container:
    tensors = StoredTensors()
    with function.paused() as (traces, recorder):
        if not traces:
            fix = "call it once with typical arguments" + (", after its profiling runs" * bool(function.eager_calls))
            raise ArgumentError("there is nothing to save: no call of this function has been compiled", fix=fix)
        _require_one_precision([trace.recording for trace in traces])
        for trace in traces:
            _refuse_python(trace.recording)
            _refuse_records(trace.recording)

        def record(example: Example) -> Captured:
            with example.repeated() as arguments:
                return _saveable(recorder.record(arguments))

        recordings = [_saveable(trace.recording) if _is_fresh(trace) else _again(trace, recorder) for trace in traces]
        recordings = covering(recordings, record)
        parameters = _parameters_of(recorder.function)
        programs: dict[Hashable, list[Captured]] = {}
        for recording in recordings:
            programs.setdefault(recording.graph.fingerprint(), []).append(recording)
        stored = [
            StoredProgram(own[0].graph, _merged([_stored_trace(one, parameters, tensors) for one in own]))
            for own in programs.values()
        ]
    contents = Contents(function._name, parameters, stored, _release())
    if shared := sorted(filter(tensors.shares_memory, contents.state)):
        raise UnsupportedError(
            f"this program cannot be saved, because it writes to {shared[0]}, which shares memory with another tensor",
            fix="give it memory of its own with clone()",
        )
    container = Container(write_document(contents), tensors.arrays)
    try:
        read_document(container.document, container.types)
    except ArchiveError as error:
        raise UnsupportedError(f"this program cannot be saved, since the file would not load: {error.cause}") from error
    return container


def _release() -> str | None:
    from importlib import metadata  # Slow to import, and loading does without it.

    try:
        return metadata.version("anyshape")
    except metadata.PackageNotFoundError:
        return None


def _is_fresh(trace: Trace) -> bool:
    recording = trace.recording
    kinds = ((tuple(tensor.shape), adapter.dtype_of(tensor)) for adapter, tensor in recording.weights)
    return trace.is_current() and not recording.writes and list(kinds) == [x.type for x in recording.graph.weights]


def _again(trace: Trace, recorder: Recorder) -> Captured:
    """The file holds the function as it is now, which is what its next call would run."""
    with trace.recording.example.repeated() as arguments:
        recording = recorder.record(arguments)
        if recording.rebound - recorder.to_carry:  # Only a second trace shows whether what it stores is read again.
            recorder.to_carry |= recording.rebound
            recording = recorder.record(arguments)
    return _saveable(recording)


def _refuse_python(recording: Captured) -> None:
    opaque = {
        str(node.primitive): node.at for node in recording.graph.nodes if node.primitive.pattern is Pattern.OPAQUE
    }
    if opaque:
        raise UnsupportedError(
            f"this program cannot be saved, because Python or PyTorch runs {', '.join(opaque)} for it",
            because=[f"{name} is called at {at}" for name, at in opaque.items() if at],
            fix="write them with operators that anyshape compiles, or move them out of the compiled function",
        )


def _refuse_records(recording: Captured) -> None:
    if kinds := recording.example.record_kinds:
        raise UnsupportedError(
            f"this program cannot be saved, because it keeps state in the {kinds[0].__name__} that it is passed",
            because=["a file's arguments are tensors, numbers, and tuples, lists and dicts of those"],
            fix="compile a function that takes the state's tensors and returns the new ones, or turn the cache off",
        )


def _saveable(recording: Captured) -> Captured:
    _refuse_python(recording)
    if recording.seeder:
        raise UnsupportedError(
            "this program cannot be saved, because it draws random numbers",
            fix="call `.eval()` on the model, or draw the numbers outside and pass them as an argument",
        )
    if not is_independent_of_earlier_calls(recording):
        raise UnsupportedError(
            "this program cannot be saved, because it keeps state in a Python attribute or variable between calls",
            fix="pass the state in and return it, or keep it in a buffer that is updated in place",
        )
    if recording.layout.groups:
        raise UnsupportedError(
            "this program cannot be saved, because it was traced writing to arguments that overlap or are strided",
            fix="reset() it, and call it with separate, contiguous arguments",
        )
    return without_carried_numbers(recording)


def _require_one_precision(recordings: Sequence[Captured]) -> None:
    modes = (pair for recording in recordings for pair in recording.example.modes.items())
    seen = {(frontend, frontend.precision_of(mode)) for frontend, mode in modes}
    if len(seen) > len(dict(seen)):
        raise UnsupportedError(
            "this function was called under several autocast or default dtype settings, which a file lacks",
            fix="reset() it, and call it under the one that the file is to have",
        )


def _parameters_of(function: Callable[..., Any]) -> Parameters:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return Parameters([], "args", {})
    return Parameters(
        [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)],
        next((one.name for one in parameters if one.kind is one.VAR_POSITIONAL), None),
        {one.name: Constant(one.default) for one in parameters if type(one.default) in CONSTANT_TYPES},
    )


def _stored_trace(recording: Captured, parameters: Parameters, tensors: StoredTensors) -> StoredTrace:
    graph, example, maker = recording.graph, recording.example, StructureMaker(recording, tensors)
    named = parameters.bind(example.args, example.kwargs).items()
    arguments = {name: maker.of_value(name, value) for name, value in named}
    writes = [
        Write(recording.input_order.index(at) if weight is None else len(graph.inputs) + at, region)
        for _, at, weight, region, _ in recording.write_backs
    ]
    return StoredTrace(
        {name: part for name, part in arguments.items() if parameters.defaults.get(name) != part},
        recording.checks,
        tensors.add_all(
            [(value.name, *weight) for value, weight in zip(graph.weights, recording.weights, strict=True)]
        ),
        maker.of_recipe("the result", recording.result),
        writes,
        recording.layout.knows_strides,
    )


def _merged(traces: list[StoredTrace]) -> list[StoredTrace]:
    """Two that differ only in which way a guard went become one without it."""
    for position, one in enumerate(traces):
        for other in traces[:position]:
            if one._replace(checks=()) != other._replace(checks=()) or len(one.checks) != len(other.checks):
                continue
            pairs = [(a, b) for a, b in zip(one.checks, other.checks, strict=True) if a != b]
            is_guard = len(pairs) == 1 and not any(check.error_template for check in pairs[0])
            if not pairs or (is_guard and pairs[0][0].condition == negate(pairs[0][1].condition)):
                shared = one._replace(checks=[a for a, b in zip(one.checks, other.checks, strict=True) if a == b])
                return _merged([shared, *(trace for trace in traces if trace is not one and trace is not other)])
    return traces
