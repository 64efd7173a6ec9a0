"""A stored trace, joined to its program. It gets a runner for each kind of tensors that calls pass."""

from __future__ import annotations

from _thread import _count
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from operator import getitem
from typing import Any

import numpy as np

from anyshape.archive import Parameters, StoredProgram, StoredTrace
from anyshape.call.arguments import Arguments, Inputs
from anyshape.call.fast_path import FastPath
from anyshape.call.library import frontend_of
from anyshape.call.mutations import region_keys
from anyshape.call.runner import Miss, Runner
from anyshape.call.signature import CallSignature, Placement
from anyshape.call.tree import Constant, Leaf, Node, Tree, Values, View, builder, leaves_in, map_tree, walk
from anyshape.errors import ArchiveError, ArgumentError, DeviceError, ShapeError
from anyshape.graph import current_tracer
from anyshape.jit.claims import Claim, Conflict, watch_writes
from anyshape.runtime import BailOut, Entry, Program
from anyshape.runtime.executable import Frame
from anyshape.runtime.guard_table import GuardTable
from anyshape.runtime.weights import Table
from anyshape.saved.classes import with_class
from anyshape.saved.coercion import Matched, Matcher, Mismatch
from anyshape.tensor import Tensor
from anyshape.tensor.options import CPU

_GUARDS = 6  # A mismatch in the guards has got further than any in the arguments.
_MOST_ATTEMPTS = 100


class _LoadedRunner(Runner):
    def __init__(self, signature: CallSignature, entry: Entry, weights: Sequence[Any], results: Placement) -> None:
        super().__init__(signature, entry, weights)
        self._results, self._returned_inputs = results, [x for x in leaves_in(signature.result) if x.kind == "input"]
        if any(tree.kind is View for _, tree in walk(signature.result)):
            self.build_result = partial(_checked, self.build_result)

    def _before_commit(
        self, entry: Entry, frame: Frame, outputs: list[Any], values: Values, inputs: Inputs, is_profiled: bool
    ) -> None:
        """Checks every write before any is made, since nothing that a file says is taken on trust."""
        for write in self.signature.mutations:
            target = (self.weights if write.target.kind == "weight" else inputs.tensors)[write.target.which]
            keys, value = region_keys(write, values), builder(write.source)(values)
            elements: Any = np.broadcast_to(False, tuple(target.shape))
            if any(key[-1].step == 0 for key in keys) or reduce(getitem, keys, elements).shape != value.shape:
                raise ArchiveError("the saved program is malformed: a write does not fit its target")
        given = inputs.given if isinstance(inputs, Matched) else inputs.tensors
        for finish in self._finishers:
            finish(outputs, given)
        for leaf in self._returned_inputs:  # One that was converted is of the same kind as the other results.
            if (tensor := inputs.tensors[leaf.which]) is not given[leaf.which]:
                inputs.tensors[leaf.which] = self._results.frontend.placed(tensor, self._results.device)


def _checked(build: Callable[[Values], Any], values: Values) -> Any:
    try:
        return build(values)
    except (ValueError, TypeError, IndexError, RuntimeError, OverflowError, ZeroDivisionError) as error:
        raise ArchiveError(f"the saved program is malformed: a view does not fit its tensor: {error}") from None


class LoadedVariant:
    def __init__(
        self,
        trace: StoredTrace,
        stored: StoredProgram,
        program: Program,
        parameters: Parameters,
        table: Table,
        tensors: Mapping[str, Tensor],
    ) -> None:
        """`tensors` are those that calls write to or return."""
        self._signature, self._parameters, self._tensors = trace.signature, parameters, tensors
        self.matcher = Matcher(trace.signature, parameters)
        self.entry = Entry(program, [*trace.signature.checks, *stored.safeguards], table)
        self._weights = [tensors.get(weight.name) for weight in trace.weights]
        self._runners: dict[Hashable, Runner] = {}
        self._written = {x.target.which for x in trace.signature.mutations if x.target.kind == "input"}

    def run(self, matched: Matched) -> Any:
        try:
            result = self._launch(matched)
        except BailOut as failure:
            raise Mismatch(_GUARDS, ShapeError, f"it was not saved for this call: {failure}") from None
        if not isinstance(result, Miss):
            return result
        if isinstance(result.reason, str):
            cause = (
                str(result)
                if result.is_final
                else "it writes in place, and the arguments overlap or are not contiguous"
            )
            raise Mismatch(_GUARDS, ArgumentError, cause, "pass a contiguous copy")
        fix = "call the compiled function at these sizes too, and save it again"
        raise Mismatch(_GUARDS, ShapeError, f"it was not saved for these sizes: {result}", fix)

    def _launch(self, matched: Matched) -> Any:
        return self._run_in_turn(matched) if self._written else self._runner_for(matched).run(matched)

    def _run_in_turn(self, matched: Matched) -> Any:
        """Runs a program that writes to its arguments, and again if another thread wrote to them meanwhile."""
        written = [(matched.frontends[at], matched.tensors[at]) for at in self._written]
        with Claim((), memory=lambda: (frontend.memory_extent(tensor) for frontend, tensor in written)):
            for _ in range(_MOST_ATTEMPTS):
                matched.before_commit = watch_writes(written) if _count() else None
                with suppress(Conflict):
                    return self._runner_for(matched).run(matched)
        raise ArgumentError("another thread keeps writing to an argument that this call writes to", fix="use a lock")

    def fast_path(self, arguments: Arguments, matched: Matched) -> FastPath | None:
        """Returns one for calls like this, which needed no conversion, if there can be one."""
        runner, (positional, keywords) = self._runner_for(matched), arguments.spec
        needs_grad = any(getattr(x, "requires_grad", False) for x in matched.given)
        found: set[Leaf] = set()

        def renumbered(path: str, tree: Tree) -> Tree:
            if not isinstance(tree, Leaf):
                return tree
            if path not in matched.leaves:  # It is a number that the file has as a constant.
                return Constant.of(builder(tree)(Values(arguments.tensors, numbers=arguments.python_numbers())))
            found.add(matched.leaves[path])
            return tree._replace(which=matched.leaves[path].which)

        names = [*self._parameters.positional, *(f"{self._parameters.rest}[{at}]" for at in range(len(arguments.args)))]
        specs = tuple(
            node._replace(
                children=tuple(map_tree(x, renumbered, path) for x, path in zip(node.children, paths, strict=False))
            )
            for node, paths in ((positional, names), (keywords, arguments.kwargs))
        )
        if needs_grad or len(found) < len(matched.leaves) or not runner.is_repeatable:
            return None
        (guards := GuardTable()).same(None, current_tracer)
        own = Runner(replace(runner.signature, arguments=specs), self.entry)  # type: ignore[arg-type]
        return FastPath.of(own, matched.tensors, [guards], frozenset())

    def _runner_for(self, matched: Matched) -> Runner:
        inputs = [Placement(own, own.device_of(x)) for own, x in zip(matched.frontends, matched.tensors, strict=True)]
        device, given = self._signature.graph.device, [x for x in matched.given if type(x) is not np.ndarray]
        # Results are of the kind that was passed in, and stay on a GPU if any argument came from there.
        kinds = [Placement(own, own.device_of(x)) for x in given if (own := frontend_of(type(x)))]
        first: Any = kinds[0].frontend if kinds else frontend_of(np.ndarray)
        results = next((kind for kind in kinds if kind.device == device), Placement(first, CPU))
        has_history = any(getattr(x, "requires_grad", False) for x in given) and results.frontend.has_grad_enabled()
        if (key := (results, has_history, *inputs)) not in self._runners:
            if strangers := {placement.device for placement in inputs} - {CPU, device}:
                raise DeviceError(
                    f"it was loaded for {device}, and got a tensor on {min(strangers)}",
                    fix=f'load it with device="{min(strangers)}", or move the tensor',
                )
            self._runners[key] = self._new_runner(inputs, results, has_history)
        return self._runners[key]

    def _new_runner(self, inputs: list[Placement], results: Placement, has_history: bool) -> Runner:
        signature, tensors = self._signature, self._tensors
        native: Any = frontend_of(Tensor)
        count = len(signature.graph.outputs) - len(signature.mutations)
        state = Placement(native, signature.graph.device)
        targets = [inputs[x.target.which] if x.target.kind == "input" else state for x in signature.mutations]
        floats = [at for at, value in enumerate(signature.graph.outputs[:count]) if value.dtype.is_floating_point]

        def copy(name: str) -> Any:
            return results.frontend.placed(tensors[name].to(CPU, copy=True).numpy(), results.device)

        def resolved(path: str, tree: Tree) -> Tree:
            if isinstance(tree, Node):
                return tree if tree.kind is View else with_class(tree)
            return Leaf("copy", tree.which, copy) if isinstance(tree, Leaf) and tree.kind == "tensor" else tree

        result, outputs = map_tree(signature.result, resolved), [results] * count + targets
        signature = replace(signature, result=result, inputs=inputs, outputs=outputs, needing_grad=floats * has_history)
        return _LoadedRunner(signature, self.entry, self._weights, results)
