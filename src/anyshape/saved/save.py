"""`save`: the traces of a compiled function, as the contents of a file."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from anyshape.archive import (
    Container,
    Contents,
    Parameters,
    StoredProgram,
    StoredTrace,
    read_document,
    write_container,
    write_document,
)
from anyshape.archive.container import FUNCTION
from anyshape.archive.kinds import SAVED, refuse_to_destroy_data
from anyshape.archive.structures import CONSTANT_TYPES
from anyshape.call.arguments import Arguments
from anyshape.call.tree import Constant
from anyshape.capture.examples import Example
from anyshape.capture.outcomes import Abandoned, Captured
from anyshape.capture.recorder import Recorder
from anyshape.errors import ArchiveError, ArgumentError, DataDependentError, UnsupportedError
from anyshape.jit.function import CompiledFunction, compiled_function_of
from anyshape.jit.outer_calls import WHOLE_CALL, OuterCalls
from anyshape.jit.uncompiled import as_error
from anyshape.jit.variant import Variant
from anyshape.ops import Pattern
from anyshape.saved.coverage import serves_example, with_guard_coverage
from anyshape.saved.key_order import with_order_marked
from anyshape.saved.load import LoadedFunction, require_path
from anyshape.saved.narrowing import Narrower
from anyshape.saved.refusals import cannot_save
from anyshape.saved.states import Forms, stateful_parameters
from anyshape.saved.storable import stored_signature, without_python_state
from anyshape.saved.weights import StoredTensors
from anyshape.shapes import negate


def save(compiled: Any, path: str | os.PathLike[str], /) -> None:
    """Write a compiled function's traces and weights to one file, which `load` runs without PyTorch.

    Call it first, once for each set of arguments that the file is to accept. The file that was at the path stays
    whole until the new one is complete, and a checkpoint that is there raises `FileExistsError`.
    """
    require_path(path, "save(compiled, path)")
    refuse_to_destroy_data(path := os.path.expanduser(path), SAVED)
    write_container(path, compiled.container() if isinstance(compiled, LoadedFunction) else _whole_container(compiled))


def _whole_container(compiled: Any) -> Container:
    saver = Saver()
    return saver.container(saver.add(compiled))


class Saver:
    """Gathers the functions of one file. They share its tensors, and each takes the states that the others leave."""

    def __init__(self) -> None:
        self._tensors, self._forms = StoredTensors(), Forms()
        self._written: set[str] = set()
        self._narrower = Narrower()

    def add(self, compiled: Any) -> str:
        """Returns the document for the calls that were made.

        A module's hooks and its own `__call__` run in Python around its programs, so a file needs new traces of those.
        """
        function = compiled_function_of(compiled, "save")
        whole = getattr(compiled, WHOLE_CALL)() if hasattr(type(compiled), WHOLE_CALL) else None
        if not (whole and whole.extras):
            return self._add_calls(function, None)
        try:
            return self._add_calls(function, whole)
        except (UnsupportedError, DataDependentError) as error:
            because = [*error.because, f"a file holds the module's whole call, with {', '.join(whole.extras)}"]
            fix = f"{error.fix}, or " * bool(error.fix) + "remove any hook that the file does not need"
            given = (own for x in function.outer_calls.examples() for own, _, _ in x.kinds)
            if any(own is not function._owner and not own.reads_pairs for own in given):
                fix = "reset() it, and call it with the module's own kind of tensors in place of arrays"
            raise UnsupportedError(error.cause, at=error.at, because=because, fix=fix) from None

    def _add_calls(self, function: CompiledFunction, whole: Any) -> str:
        with function.paused() as (variants, recorder, obstacles):
            if obstacles and not variants:
                raise cannot_save(
                    "its calls cannot be compiled whole", "move that step out of the compiled code", *obstacles
                )
            if not variants:
                fix = "call it once with typical arguments" + ", after its profiling runs" * bool(function.eager_calls)
                raise ArgumentError("there is nothing to save: no call of this function has been compiled", fix=fix)
            _require_one_precision([variant.captured for variant in variants])
            for variant in variants:
                _refuse_python(variant.captured)
            has_states = bool(stateful_parameters([x.captured for x in variants], _parameters_of(recorder.function)))
            kinds = recorder.stateful_kinds if has_states else set()

            if whole:  # The mask that `padding=` names is the one that `forward` is given.
                padding = None if whole.changes_arguments else recorder.padding
                recorder = Recorder(whole, recorder.owner, recorder.shapes, padding, recorder.speculates)
                recorder.stateful_kinds = kinds

            def record(example: Example, recorder: Recorder = recorder) -> Captured:
                with example.repeated(kinds) as arguments:
                    return trace_for_file(arguments, recorder)

            traces = _whole_traces(function.outer_calls, record) if whole else _current_traces(variants, record)
            traces = [with_order_marked(x, recorder, record) for x in with_guard_coverage(traces, record)]
            return self.add_traces(function, recorder, traces)

    def add_traces(self, function: CompiledFunction, recorder: Recorder, traces: Sequence[Captured]) -> str:
        """Returns the document for these traces of the function, which `trace_for_file` has made."""
        parameters, tensors = _parameters_of(recorder.function), self._tensors
        names = stateful_parameters(traces, parameters)
        programs: dict[Hashable, list[StoredTrace]] = {}
        for captured in traces:
            if precision := function._options.precision:
                captured = self._narrower.narrowed(captured, precision)
            graph, states = captured.signature.graph, self._forms.changes(captured, parameters, names)
            signature = stored_signature(captured.signature, parameters, tensors, states)
            weights = [(value.name, *weight) for value, weight in zip(graph.weights, captured.weights, strict=True)]
            programs.setdefault(graph.fingerprint(), []).append(StoredTrace(signature, tensors.add_all(weights)))
        stored = [StoredProgram(own[0].signature.graph, _merged(own)) for own in programs.values()]
        first = self._forms.first_states(recorder.first_stateful, parameters, names, tensors)
        contents = Contents(function._name, parameters, stored, _release(), first)
        self._written |= contents.state
        return write_document(contents)

    def container(self, document: str, functions: Mapping[str, str] = {}) -> Container:
        """`functions` has the documents of all but the one that a direct call runs."""
        if shared := sorted(filter(self._tensors.shares_memory, self._written)):
            cause = f"it writes to {shared[0]}, which shares memory with another tensor"
            raise cannot_save(cause, "give it memory of its own with clone()")
        container = Container(document, self._tensors.arrays, {FUNCTION + name: x for name, x in functions.items()})
        try:
            for text in (document, *functions.values()):
                read_document(text, container.types)
        except ArchiveError as error:
            cause = f"this program cannot be saved, since the file would not load: {error.cause}"
            raise UnsupportedError(cause) from error
        return container


def _current_traces(variants: Sequence[Variant], record: Callable[[Example], Captured]) -> list[Captured]:
    # A variant for state that has since changed is kept in case that comes back, which it cannot in a file.
    current = {variant.captured.example.spec for variant in variants if variant.is_current()}
    variants = [x for x in variants if x.is_current() or x.captured.example.spec not in current]
    return [_saveable(x.captured) if _is_fresh(x) else record(x.captured.example) for x in variants]


def _whole_traces(calls: OuterCalls, record: Callable[[Example], Captured]) -> list[Captured]:
    traces: list[Captured] = []
    for example in calls.examples():
        if not any(serves_example(trace, example) for trace in traces):
            traces.append(record(example))
    if not traces:
        raise cannot_save("it was called with arguments that a file cannot take")
    return traces


def _release() -> str | None:
    from importlib import metadata  # It is slow to import, and loading does without it.

    try:
        return metadata.version("anyshape")
    except metadata.PackageNotFoundError:
        return None


def _is_fresh(variant: Variant) -> bool:
    captured = variant.captured
    kinds = [(adapter.shape_of(tensor), adapter.dtype_of(tensor)) for adapter, tensor in captured.weights]
    has_state = captured.written or captured.lifted or captured.example.spec.children != captured.signature.arguments
    return variant.is_current() and not has_state and kinds == [x.type for x in captured.signature.graph.weights]


def trace_for_file(arguments: Arguments, recorder: Recorder) -> Captured:
    """Traces the function as it is now, since the file must hold what its next call would run."""
    try:
        return _saveable(recorder.record(arguments, is_for_file=True))
    except Abandoned as abandoned:
        raise as_error(abandoned.cause) from None


def _refuse_python(captured: Captured) -> None:
    nodes = captured.signature.graph.nodes
    if opaque := {str(node.primitive): node.at for node in nodes if node.primitive.pattern is Pattern.OPAQUE}:
        raise cannot_save(
            f"Python or PyTorch runs {', '.join(opaque)} for it",
            "write them with operators that anyshape compiles, or move them out of the compiled function",
            *(f"{name} is called at {at}" for name, at in opaque.items() if at),
        )


def _saveable(captured: Captured) -> Captured:
    _refuse_python(captured)
    for guard in captured.argument_guards.guards:
        if not guard.is_usual:
            raise cannot_save(f"it depends on {guard.question} of an argument", "pass that as an argument of its own")
    if any(placement.frontend.reads_pairs for placement in captured.signature.inputs):
        fix = "pass torch.view_as_real() of it, and begin with torch.view_as_complex()"
        raise cannot_save("an argument is complex, and a file has no such dtype", fix)
    if captured.signature.seeder:
        fix = "call `.eval()` on the model, or draw the numbers outside and pass them as an argument"
        raise cannot_save("it draws random numbers", fix)
    captured = without_python_state(captured)
    if captured.signature.layout.groups:
        fix = "reset() it, and call it with separate, contiguous arguments"
        raise cannot_save("it was traced writing to arguments that overlap or are strided", fix)
    return captured


def _require_one_precision(traces: Sequence[Captured]) -> None:
    modes = (pair for captured in traces for pair in captured.example.modes.items())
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
        {one.name: Constant.of(one.default) for one in parameters if type(one.default) in CONSTANT_TYPES},
    )


def _merged(traces: list[StoredTrace]) -> list[StoredTrace]:
    """Joins any two traces that differ only in which way a guard went into one without that guard."""
    for position, one in enumerate(traces):
        for other in traces[:position]:
            mine, theirs = one.signature.checks, other.signature.checks
            if one != other._replace(signature=replace(other.signature, checks=mine)) or len(mine) != len(theirs):
                continue
            pairs = [(a, b) for a, b in zip(mine, theirs, strict=True) if a != b]
            is_guard = len(pairs) == 1 and not any(check.error_template for check in pairs[0])
            if not pairs or (is_guard and pairs[0][0].condition == negate(pairs[0][1].condition)):
                shared = replace(one.signature, checks=[a for a, b in zip(mine, theirs, strict=True) if a == b])
                rest = (trace for trace in traces if trace is not one and trace is not other)
                return _merged([one._replace(signature=shared), *rest])
    return traces
