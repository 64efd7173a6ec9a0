"""A stored trace that has stateful arguments. It is its own fast path, for calls whose tensors are dense arrays."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from anyshape.archive import Parameters, StoredProgram, StoredTrace
from anyshape.call.fast_path import NOT_TAKEN
from anyshape.call.library import Frontend, frontend_of
from anyshape.call.repetition import Repetition
from anyshape.call.runner import Miss
from anyshape.call.state import State
from anyshape.call.stateful_runner import StatefulRunner, with_stored_tensors
from anyshape.call.tree import Constant, Leaf, Node, Stateful, Tree, View, map_tree
from anyshape.errors import ArgumentError, DeviceError, Error
from anyshape.graph import current_tracer
from anyshape.runtime import BailOut, Program
from anyshape.runtime.adapter import dense_array
from anyshape.runtime.weights import Table
from anyshape.saved.classes import with_class
from anyshape.saved.coercion import Matched
from anyshape.saved.variant import LoadedVariant
from anyshape.shapes.floats import LARGEST_NUMBER, bits_of
from anyshape.tensor import Tensor
from anyshape.tensor.options import CPU


class StatefulVariant(LoadedVariant):
    def __init__(
        self,
        trace: StoredTrace,
        stored: StoredProgram,
        program: Program,
        parameters: Parameters,
        table: Table,
        tensors: Mapping[str, Tensor],
    ) -> None:
        super().__init__(trace, stored, program, parameters, table, tensors)
        self._by_frontend: dict[Frontend | None, StatefulRunner] = {}
        self._runner = runner = self._runner_giving(None)
        graph, named = stored.graph, trace.signature.arguments[1]
        specs = dict(zip(named.keys or (), named.children, strict=True))
        names = {tree[:2]: name for name, tree in specs.items() if isinstance(tree, Leaf)}
        self._constants = [(name, tree) for name, tree in specs.items() if isinstance(tree, Constant)]
        self._names = specs.keys()
        self._is_flat = len(names) + len(self._constants) + len(runner.names) == len(specs) and not named.option
        self._is_flat &= all(x.kind is Stateful for x in specs.values() if isinstance(x, Node))
        self._is_flat &= len(names) == len(runner.plain_inputs) + len(runner.plain_numbers)
        inputs = ((names.get(("input", at), ""), graph.inputs[at]) for at in runner.plain_inputs)
        self._arrays = [(name, np.dtype(value.dtype.numpy), len(value.sizes)) for name, value in inputs]
        self._numbers = [(names.get(("number", at), ""), graph.numbers[at].is_float) for at in runner.plain_numbers]

    def _runner_giving(self, frontend: Frontend | None) -> StatefulRunner:
        def copy(name: str) -> Any:
            array = self._tensors[name].numpy().copy()
            return frontend.placed(array, CPU) if frontend else array

        def resolved(path: str, tree: Tree) -> Tree:
            return with_class(tree) if isinstance(tree, Node) and tree.kind is not View else tree

        if frontend not in self._by_frontend:
            result = with_stored_tensors(map_tree(self._signature.result, resolved), copy)
            stored = {name: x.numpy() for name, x in self._tensors.items()}
            self._by_frontend[frontend] = StatefulRunner(self._signature, self.entry, result, stored)
        return self._by_frontend[frontend]

    def _launch(self, matched: Matched) -> Any:
        """Another library's tensors are copied to arrays, which costs little beside a step."""
        given = (frontend_of(type(x)) for x in matched.given if x is not None and type(x) is not np.ndarray)
        runner = self._runner_giving(frontend := next(filter(None, given), None))
        pairs = [(matched.frontends[at], matched.tensors[at]) for at in runner.plain_inputs]
        if strangers := {own.device_of(x) for own, x in pairs} - {CPU}:
            raise DeviceError(f"it was loaded for {CPU}, and got a tensor on {min(strangers)}", fix="move the tensor")
        states = [matched.states[name] for name in runner.names]
        if len(set(states)) < len(states):
            raise ArgumentError("one state was passed as two arguments")
        arrays = [dense_array(x) if isinstance(x, np.ndarray) else own.copy_as_array(x) for own, x in pairs]
        numbers = [matched.numbers[at] for at in runner.plain_numbers]
        return runner.run(arrays, numbers, states, partial(frontend.placed, device=CPU) if frontend else None)

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the result, or `NOT_TAKEN`. A call that fails has changed nothing, so the general path repeats it."""
        if not (flat := self._flattened(args, kwargs)):
            return NOT_TAKEN
        try:
            result = self._runner.run(*flat, None)
        except (Error, BailOut):
            return NOT_TAKEN
        return NOT_TAKEN if type(result) is Miss else result

    def repetition(self, args: tuple[Any, ...]) -> Repetition | None:
        if not (flat := self._flattened(args, {})) or len(flat[2]) > 1:
            return None
        arrays = {name: x for (name, _, _), x in zip(self._arrays, flat[0], strict=True)}
        return self._runner.repetition(arrays, flat[1], flat[2][0])

    def _flattened(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], list[Any], list[Any]] | None:
        """Returns the arrays, the numbers and the states, if they need no conversion."""
        named: dict[str, Any] = dict(zip(self._parameters.positional, args, strict=False), **kwargs)
        if not (self._is_flat and len(named) == len(args) + len(kwargs) == len(self._names)) or current_tracer():
            return None
        if named.keys() != self._names or any(Constant.of(named[name]) != x for name, x in self._constants):
            return None
        arrays, numbers, states = [], [], [named[name] for name in self._runner.names]
        for name, dtype, rank in self._arrays:
            if type(x := named[name]) is not np.ndarray or x.dtype != dtype or x.ndim != rank:
                return None
            arrays.append(dense_array(x))
        for name, is_float in self._numbers:
            if type(x := named[name]) is not (float if is_float else int) or abs(x) > LARGEST_NUMBER:
                return None
            numbers.append(bits_of(x) if is_float else x)
        return (arrays, numbers, states) if all(type(state) is State for state in states) else None
