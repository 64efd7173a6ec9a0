"""The fast path: a call like an earlier one goes through the native trampoline, and skips nearly all of our Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from anyshape.backends.host import abi
from anyshape.call.arguments import Inputs
from anyshape.call.runner import Runner
from anyshape.call.trampoline import Fetch, Kind, Parameter, TensorAccess, trampoline
from anyshape.call.tree import Constant, Leaf, Node, Tree, Values, is_value_type
from anyshape.runtime.arenas import ArenaPool
from anyshape.runtime.guard_table import GuardTable
from anyshape.shapes import SizeCheck
from anyshape.shapes.floats import LARGEST_NUMBER
from anyshape.shapes.numpy_scalars import FLOAT_TYPES
from anyshape.tensor.dlpack_layout import rank_and_dtype
from anyshape.tensor.options import CPU

NOT_TAKEN = object()

Test = Callable[[Sequence[Any]], str | None]  # It takes the tensors of a call, and says why they do not fit, if so.

_MOST_PARAMETERS = 1 << 13  # The trampoline compares them in pairs, on its stack.


class _TooIntricate(Exception):
    """An argument is in two places, or in a container that only Python can read, or there are too many."""


def _noting_strides(dense: Callable[[Any], Any], seen: set[bool], tensor: Any) -> Any:
    seen.add(True)
    return dense(tensor)


class _Table:
    """The trampoline's table for a signature. Rows are also positions among the values that it gives back."""

    def __init__(self, runner: Runner, examples: Sequence[Any], access: TensorAccess) -> None:
        self.parameters: list[Parameter] = []
        self.access, self._kinds = access, list(map(type, examples))  # Rows name these types by their addresses.
        self._rows: dict[tuple[str, int], int] = {}
        signature, graph = runner.signature, runner.signature.graph
        for position, tree in enumerate(signature.arguments):
            self._add(tree, Fetch.GIVEN, 0, position)
        self.tensors, self.objects = (
            [row for (own, _), row in sorted(self._rows.items()) if own == kind] for kind in ("input", "object")
        )
        word, first_address = abi.HEADER_WORDS, abi.HEADER_WORDS + len(graph.symbols)
        for at, (position, value) in enumerate(zip(signature.input_order, graph.inputs, strict=True)):
            tensor, row = examples[position], self.tensors[position]
            self.parameters[row] = self.parameters[row]._replace(
                expected=id(type(tensor)),
                detail=value.dtype.itemsize if access.has_byte_strides else 1,
                word=word,
                address=0 if position in runner.appended else first_address + at,
                rank_and_dtype=rank_and_dtype(len(value.sizes), value.dtype),
                needs_grad=id(access.needs_grad(tensor)) if access.needs_grad else 0,
            )
            word += len(value.sizes)
        for own, position in enumerate(signature.number_order, word):
            row = self._rows["number", position]
            self.parameters[row] = self.parameters[row]._replace(word=own)

    def _add(self, tree: Tree, fetch: Fetch, parent: int, key: int) -> None:
        """The signature keeps alive all that a row names by its address."""
        row = len(self.parameters)

        def append(kind: Kind, expected: object, detail: int = 0) -> None:
            self.parameters.append(Parameter(kind, fetch, parent, key, id(expected), detail))

        is_met_again = isinstance(tree, Leaf) and (tree.kind == "object" or self._rows.setdefault(tree[:2], row) != row)
        if row > _MOST_PARAMETERS or is_met_again:
            raise _TooIntricate
        if isinstance(tree, Constant):
            is_value = is_value_type(tree.kind)
            append(*((Kind.VALUE, tree.kind, id(tree.value)) if is_value else (Kind.CONSTANT, tree.value, 0)))
        elif isinstance(tree, Leaf):
            number = Kind.FLOAT if tree.detail in FLOAT_TYPES else Kind.INTEGER
            append(number if tree.kind == "number" else Kind.TENSOR, tree.detail)
        elif tree.kind in (tuple, list, dict):
            append(Kind.TUPLE if tree.kind is tuple else Kind.MUTABLE, tree.kind, len(tree.children))
            for at, child in enumerate(tree.children):
                self._add(child, *((Fetch.ENTRY, row, id(tree.keys[at])) if tree.keys else (Fetch.ITEM, row, at)))
        elif tree.position is not None:
            append(Kind.OBJECT, tree.kind)
            self._add(Node(dict, tree.children, tree.names), Fetch.ATTRIBUTES, row, 0)
        else:
            raise _TooIntricate
        if isinstance(tree, Node) and tree.position is not None:
            self._rows["object", tree.position] = row


class FastPath:
    """It never reports anything: whatever is amiss, the call takes the general path, which does."""

    def __init__(
        self, runner: Runner, table: _Table, guards: Sequence[GuardTable], state: frozenset[int], test: Test | None
    ) -> None:
        entry, self._state, self._test = runner.entry, state, test
        graph, main = entry.program.graph, entry.main
        self._runner, self._table, self._binding, self._log = runner, table, entry.binding, runner.log
        self._symbols, self._sizes = (*graph.symbols, *main.inner_symbols), 2 * len(table.parameters)
        access, orders = table.access, runner.signature.orders
        self._gives_one_output = runner.signature.result == Leaf("output", 0) and not (orders and orders.stored)
        self._has_met_strides: set[bool] = set()  # Until it has, no call needs to look at its arguments' order.
        if orders and orders.inputs:
            access = access._replace(dense=partial(_noting_strides, access.dense, self._has_met_strides))
        self._pool, self._arena_parts = ArenaPool.shared(), main.arena_parts
        frame = len(graph.symbols), main.outputs, main.outputs.stop + len(main.inner_symbols)
        address = 0 if table.objects else entry.address
        self._enter = trampoline(table.parameters, LARGEST_NUMBER, frame, address, access, guards)

    @staticmethod
    def of(
        runner: Runner,
        examples: Sequence[Any],
        guards: Sequence[GuardTable],
        state: frozenset[int],
        test: Test | None = None,
    ) -> FastPath | None:
        """Returns one for calls with tensors like these, if they allow it. `state` has the ids of what is guarded."""
        placement = runner.signature.sole_placement
        if not (placement and placement.device == CPU and runner.is_repeatable) or runner.signature.graph.is_on_gpu:
            return None
        try:
            table = (access := placement.frontend.access) and _Table(runner, examples, access)
        except _TooIntricate:
            return None
        return (_StatefulFastPath if table.objects else FastPath)(runner, table, guards, state, test) if table else None

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the result, or `NOT_TAKEN`."""
        start, weights = perf_counter(), self._binding.prepacked
        if weights is None:
            return NOT_TAKEN
        arena = self._pool.take(self._arena_parts)
        try:
            found = self._enter(args, kwargs, arena.address, weights.summary)
        except Exception:
            found = None
        self._pool.give_back(arena)
        # The program has run by now, which is harmless, since it is pure.
        if found is None or (self._test and self._test(list(map(found.__getitem__, self._table.tensors)))):
            return NOT_TAKEN
        sizes = found[self._sizes]
        if self._log:
            stats, append = self._log
            stats.calls += 1
            append((start, perf_counter(), stats, sizes))
        if self._gives_one_output and not self._has_met_strides:
            return found[self._sizes + 1]
        outputs, tensors = found[self._sizes + 1 :], list(map(found.__getitem__, self._table.tensors))
        if arranger := self._runner.arranger:
            arranger.arrange(outputs, tensors if self._has_met_strides else None)
        values = Values(tensors, outputs, lambda: dict(zip(self._symbols, sizes, strict=True)), (), (), {})
        return self._runner.build_result(values)


class _StatefulFastPath(FastPath):
    """The trampoline only reads the arguments and checks the guards. The runner does the rest."""

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start, runner, table = perf_counter(), self._runner, self._table
        try:
            if (found := self._enter(args, kwargs, 0, 0)) is None:
                return NOT_TAKEN
            words, pick = found[self._sizes], found.__getitem__
            inputs = Inputs(list(map(pick, table.tensors)), [], [], list(map(pick, table.objects)))
            if not self._state.isdisjoint(map(id, inputs.objects)) or (self._test and self._test(inputs.tensors)):
                return NOT_TAKEN
            frame, borrows = runner.launch(runner.entry, words, inputs.tensors, is_profiled=False)
        except Exception:
            return NOT_TAKEN
        found.clear()
        if isinstance(frame, SizeCheck):
            return NOT_TAKEN
        result = runner.finish(runner.entry, frame, borrows, inputs, False, bool(self._has_met_strides))
        runner.note_call(start, words)
        return result
