"""Executes a stored signature that has stateful arguments, on arrays. Appends go into the states' own blocks.

A decoder's step has hundreds of words, so they are gathered from a short list by one precomputed `itemgetter`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce
from operator import getitem, itemgetter
from typing import Any, NamedTuple

import numpy as np

from anyshape.call.mutations import region_keys
from anyshape.call.repetition import Counter, Growth, Repetition
from anyshape.call.runner import Miss
from anyshape.call.signature import CallSignature
from anyshape.call.state import Block, Dense, Form, Held, Kind, Row, State, kind_of
from anyshape.call.tree import Constant, Leaf, Node, Stateful, Tree, Values, builder, leaves_in
from anyshape.errors import ArchiveError
from anyshape.passes.kv_cache import KVBuffer
from anyshape.runtime import Entry
from anyshape.runtime.adapter import output_as_array
from anyshape.shapes import SizeCheck, evaluate, symbols_of
from anyshape.shapes.floats import as_int64, bits_of
from anyshape.system.forking import cached_property
from anyshape.tensor import Array, DType


def states_of(signature: CallSignature) -> dict[str, Node]:
    """Returns the spec of each stateful argument of a stored signature."""
    named = signature.arguments[1]
    pairs = zip(named.keys or (), named.children, strict=True)
    return {name: tree for name, tree in pairs if isinstance(tree, Node) and tree.kind is Stateful}


def form_of(spec: Node, signature: CallSignature) -> Form:
    def kind(leaf: Leaf) -> Kind:
        if leaf.kind == "number":
            return "float" if numbers[leaf.which].is_float else "int"
        return inputs[leaf.which].dtype.name, len(inputs[leaf.which].sizes)

    inputs, numbers = signature.graph.inputs, signature.graph.numbers
    return Form(spec.option, spec.keys or (), tuple(map(kind, leaves_in(spec))))


def growing_inputs(signature: CallSignature) -> set[int]:
    """Returns the inputs that may be appended to in place: those of a state that are gone after the call."""
    held = {x.which for spec in states_of(signature).values() for x in leaves_in(spec) if x.kind == "input"}
    trees = [signature.result, *(tree for x in signature.mutations for tree in (x.target, x.source))]
    return held - {leaf.which for tree in trees for leaf in leaves_in(tree) if leaf.kind == "input"}


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda items: tuple(items[at] for at in positions)


def _indices(kind: str, trees: Collection[Tree]) -> set[int]:
    return {leaf.which for tree in trees for leaf in leaves_in(tree) if leaf.kind == kind}


class _Group(NamedTuple):
    buffer: KVBuffer
    inputs: list[int]
    slots: list[int]  # These are the inputs' positions among the items of the states.
    pick: Callable[[Sequence[Any]], tuple[Any, ...]]


class StatefulRunner:
    def __init__(self, signature: CallSignature, entry: Entry, result: Tree, stored: Mapping[str, Array]) -> None:
        """`result` has its classes. `stored` has the file's tensors that the call returns or puts in a state."""
        self._signature, self._entry, self._stored = signature, entry, stored
        graph, specs = signature.graph, states_of(signature)
        self.names, self.keys = list(specs), [form_of(spec, signature).key for spec in specs.values()]
        leaves = [leaf for spec in specs.values() for leaf in leaves_in(spec)]
        self._slots = slots = {leaf[:2]: at for at, leaf in enumerate(leaves)}
        self.plain_inputs = [at for at in range(len(graph.inputs)) if ("input", at) not in slots]
        self.plain_numbers = [at for at in range(len(graph.numbers)) if ("number", at) not in slots]
        grown: dict[KVBuffer, list[int]] = {}
        for append in entry.program.appends:
            grown.setdefault(append.buffer, []).append(append.input)
        own = ((buffer, inputs, [slots["input", at] for at in inputs]) for buffer, inputs in grown.items())
        self._groups = [_Group(buffer, inputs, at, _picker(at)) for buffer, inputs, at in own]
        self._appended = {append.output: slots["input", append.input] for append in entry.program.appends}
        self._allocated = [(at, x.dtype) for at, x in enumerate(graph.outputs) if at not in self._appended]
        self._lay_out_words(len(leaves))
        self._plan_updates(len(leaves))
        self._result, self._writes = builder(result), signature.of_kind("copy")
        updates = [x.source for x in signature.of_kind("rebind")]
        kept = _indices("output", updates) | self._appended.keys()
        self._shown_outputs = [(at, at in kept) for at in _indices("output", [result])]
        self._shown_inputs = _indices("input", [result])

    def _lay_out_words(self, items: int) -> None:
        """The list has the items, the plain numbers, each dense tensor's words, and each group's."""
        graph, slots = self._signature.graph, self._slots
        grown = {at for group in self._groups for at in group.inputs}
        self._dense = [at for kind, at in slots if kind == "input" and at not in grown]
        self._pick_dense = _picker([slots["input", at] for at in self._dense])
        numbers = {at: slot for (kind, at), slot in slots.items() if kind == "number"}
        numbers |= {at: items + n for n, at in enumerate(self.plain_numbers)}
        end, shapes, addresses, capacities = items + len(self.plain_numbers), {}, {}, {}
        for at in (*self.plain_inputs, *self._dense):
            shapes[at] = range(end, end := end + len(graph.inputs[at].sizes))
            addresses[at], end = end, end + 1
        for group in self._groups:
            shapes |= dict.fromkeys(group.inputs, range(end, end := end + len(group.buffer.sizes)))
            capacities[group.buffer.sizes[group.buffer.axis]] = end
            addresses |= {at: end + n for n, at in enumerate(group.inputs, 1)}
            end += 1 + len(group.inputs)
        inputs, extra = range(len(graph.inputs)), self._entry.main.graph.symbols[len(graph.symbols) :]
        order = [*(word for at in inputs for word in shapes[at]), *(numbers[at] for at in range(len(numbers)))]
        self._words = _picker([*order, *(capacities[x] for x in extra), *(addresses[at] for at in inputs)])
        used = symbols_of(*(n for x in self._groups for n in (x.buffer.filled, x.buffer.start, x.buffer.length)))
        self._used = [(symbol, at) for at, symbol in enumerate(graph.symbols) if symbol in used]

    def _plan_updates(self, items: int) -> None:
        """A state's new items are picked from the old ones, followed by the values that `_makers` give."""
        made: dict[Tree, int] = {}
        updates = {x.target.which: x.source for x in self._signature.of_kind("rebind")}

        def position(tree: Tree) -> int:
            if isinstance(tree, Leaf) and tree[:2] in self._slots:
                return self._slots[tree[:2]]
            if isinstance(tree, Leaf) and tree.kind == "output" and tree.which in self._appended:
                return self._appended[tree.which]
            return items + made.setdefault(tree, len(made))

        self._updates: list[Any] = [updates[name] for name in self.names]
        self._pick_items = [_picker(list(map(position, update.children))) for update in self._updates]
        self._makers = list(map(self._maker, made))
        self._forms: list[tuple[Form, str]] = []
        trees = [*made, self._signature.result, *(x.target for x in self._signature.of_kind("copy"))]
        self._read_items = [
            (at, self._slots["input", at]) for at in _indices("input", trees) if ("input", at) in self._slots
        ]
        self._read_rows = [(at, self._appended[at]) for at in _indices("output", trees) if at in self._appended]

    def _maker(self, tree: Tree) -> Callable[[Values], Any]:
        if isinstance(tree, Constant):
            number = bits_of(tree.value) if tree.kind is float else tree.value
            return lambda values: number
        if isinstance(tree, Leaf) and tree.kind in ("int", "real"):
            return lambda values: as_int64(evaluate(tree.which, values.sizes()))
        if isinstance(tree, Leaf) and tree.kind == "number":
            size = self._signature.graph.numbers[tree.which]
            return lambda values: values.sizes()[size]
        if isinstance(tree, Leaf) and tree.kind == "output":
            return lambda values: Dense(values.outputs[tree.which])
        build = builder(with_stored_tensors(tree, self._stored.__getitem__))
        return lambda values: Dense(np.array(build(values), order="C"))

    def run(
        self, tensors: list[Array], numbers: list[int], states: Sequence[State], place: Callable[[Array], Any] | None
    ) -> Any:
        """Takes the plain inputs, dense, and the plain numbers. Returns the result, or the `Miss` that turned it away.

        `place` turns an array into the kind of tensor that the caller is to get.
        """
        taken: list[Held] = []
        try:
            for state in states:
                taken.append(state.take())  # What was taken before an error must be put back.
            if [held.key for held in taken] != self.keys:
                return Miss("its state has changed meanwhile")
            if isinstance(launched := self._launch(tensors, numbers, taken), Miss):
                return launched
            taken = []  # If the commit is interrupted, the states are of no more use.
            return self._commit(tensors, states, place, *launched)
        finally:
            for state, held in zip(states, taken, strict=False):
                state.put(held)

    def repetition(self, arrays: Mapping[str, Array], numbers: list[int], state: State) -> Repetition | None:
        """Returns one for a state that this trace has just left, if each call only appends to it and counts."""
        held, inputs = (
            state.peek(),
            dict(zip(arrays, zip(self.plain_inputs, arrays.values(), strict=True), strict=True)),
        )
        if [key for _, key in self._forms] != [held.key] or self.keys != [held.key]:
            return None
        blocks: list[Any] = [held.blocks.get(group.pick(held.items)) for group in self._groups]
        counters, dense = self._counters, self._pick_dense(held.items)
        if counters is None or None in blocks or any(type(item) is not Dense for item in dense):
            return None
        pool = [*held.items, *numbers, *(n for x in arrays.values() for n in (*x.shape, x.ctypes.data))]
        words, _ = self._words_with([*pool, *(n for item in dense for n in item.words)], blocks)
        if not words or self._entry.refusal(words):
            return None
        growths = [Growth(group.buffer, x, group.inputs) for group, x in zip(self._groups, blocks, strict=True)]
        return Repetition(self._entry, words, inputs, state, growths, counters)

    @cached_property
    def _counters(self) -> list[Counter] | None:
        """Returns None unless the result is one vector of int64, and all else in the state stays where it is."""
        signature, counters = self._signature, dict[Any, Counter]()
        kinds = [(Leaf("output", at), dtype, len(signature.graph.outputs[at].sizes)) for at, dtype in self._allocated]
        if self._writes or kinds != [(signature.result, DType.int64, 1)]:
            return None
        before: Any = states_of(signature)[self.names[0]].children
        for slot, (old, new) in enumerate(zip(before, self._updates[0].children, strict=True)):
            if old.kind == "number" and new.kind in (int, "int") and self._slots[old[:2]] == slot:
                counter = counters.setdefault(new[1], Counter(new[1], [], []))
                counter.numbers.append(old.which)
                counter.slots.append(slot)
            elif old != new and not (new.kind == "output" and self._appended.get(new.which) == slot):
                return None
        return list(counters.values())

    def _launch(self, tensors: list[Array], numbers: list[int], taken: list[Held]) -> Any:
        items: list[Any] = [item for held in taken for item in held.items] if taken[1:] else list(taken[0].items)
        known = {rows: x for held in taken for rows, x in held.blocks.items()} if taken[1:] else taken[0].blocks
        pool = items + numbers
        for x in tensors:
            pool += x.shape
            pool.append(x.ctypes.data)
        for at, item in zip(self._dense, self._pick_dense(items), strict=True):
            if type(item) is Row:  # This program does not append to it.
                items[self._slots["input", at]] = item = Dense(item.array.copy())
            pool += item.words
        blocks: list[Any] = [known.get(group.pick(items)) for group in self._groups]
        words, sizes = self._words_with(pool, blocks) if None not in blocks else ((), {})
        if not (words and all(map(_has_room, self._groups, blocks, [sizes] * len(blocks)))) and blocks:
            if miss := self._make_room(pool, items, blocks):
                return miss
            words, sizes = self._words_with(pool, blocks)
        if isinstance(frame := self._entry.call(words), SizeCheck):
            return Miss(frame, zip(self._signature.graph.symbols, words, strict=False))
        return frame, items, blocks, sizes

    def _words_with(self, pool: list[Any], blocks: list[Block]) -> tuple[Sequence[int], dict[Any, int]]:
        pool = pool.copy()
        for group, block in zip(self._groups, blocks, strict=True):
            if block.window.axis != group.buffer.axis:
                return (), {}
            pool += block.window.shape
            pool.append(block.capacity)
            pool += block.addresses
        words = self._words(pool)
        return words, {symbol: words[at] for symbol, at in self._used}

    def _make_room(self, pool: list[Any], items: list[Any], blocks: list[Any]) -> Miss | None:
        """Copies each group that is not yet a block, or has filled it, to a new one. The guards are tested first."""
        graph, arrays = self._signature.graph, [[x.array for x in group.pick(items)] for group in self._groups]
        blank = [n for own in arrays for n in (*own[0].shape, 0, *[0] * len(own))]
        words = list(self._words(pool + blank))
        starts = np.cumsum([0, *(len(x.sizes) for x in graph.inputs)]).tolist()
        for group, own in zip(self._groups, arrays, strict=True):
            for at, x in zip(group.inputs, own, strict=True):
                words[starts[at] : starts[at + 1]] = x.shape
        sizes = dict(zip(graph.symbols, words, strict=False))
        if failed := self._entry.refusal(words):
            return Miss(failed, sizes.items())
        for at, (group, own) in enumerate(zip(self._groups, arrays, strict=True)):
            if not (blocks[at] and blocks[at].window.axis == group.buffer.axis and _has_room(group, blocks[at], sizes)):
                blocks[at] = Block(own, group.buffer.axis, evaluate(group.buffer.filled, sizes))
                for slot, row in zip(group.slots, blocks[at].rows, strict=True):
                    items[slot] = row
        return None

    def _commit(
        self, tensors: list[Array], states: Sequence[State], place: Callable[[Array], Any] | None,
        frame: Any, items: list[Any], blocks: list[Block], sizes: dict[Any, int],
    ) -> Any:  # fmt: skip
        made = zip(self._allocated, frame[self._entry.outputs], strict=True)
        outputs: Any = {at: output_as_array(block, dtype) for (at, dtype), block in made}
        for group, block in zip(self._groups, blocks, strict=True):
            block.move(evaluate(group.buffer.start, sizes), evaluate(group.buffer.length, sizes))
        inputs = dict(zip(self.plain_inputs, tensors, strict=True))
        for at, slot in self._read_items:
            inputs[at] = items[slot].array
        for at, slot in self._read_rows:
            outputs[at] = items[slot].array
        all_sizes: dict[Any, int] = {}
        values = Values(inputs, outputs, lambda: all_sizes or all_sizes.update(self._entry.sizes(frame)) or all_sizes)
        try:
            for write in self._writes:
                target = reduce(getitem, region_keys(write, values), inputs[write.target.which])
                target[...] = builder(write.source)(values)
            items += [make(values) for make in self._makers]
            shown: Any = {at: outputs[at].copy() if is_kept else outputs[at] for at, is_kept in self._shown_outputs}
            given = {at: inputs[at].copy() for at in self._shown_inputs}
            if place:
                shown, given = ({at: place(x) for at, x in own.items()} for own in (shown, given))
            objects: Any = dict(zip(self.names, states, strict=True))
            result = self._result(Values(given, shown, values.sizes, objects))
        except (ValueError, TypeError, IndexError, OverflowError, ZeroDivisionError) as error:
            raise ArchiveError(f"the saved program is malformed: a write or a view does not fit: {error}") from None
        by_rows: Any = {block.rows: block for block in blocks}
        self._forms = self._forms or self._forms_after(items)
        for state, pick, (form, key) in zip(states, self._pick_items, self._forms, strict=True):
            state.put(Held(form, key, pick(items), by_rows))
        return result

    def _forms_after(self, items: list[Any]) -> list[tuple[Form, str]]:
        """Dtypes and ranks are the same at every call, so they are read from the items of the first."""

        def kind(tree: Any, item: Any) -> Kind:
            if not isinstance(item, int):
                return kind_of(item.array)
            is_float = tree.kind in (float, "real") or (tree.kind == "number" and numbers[tree.which].is_float)
            return "float" if is_float else "int"

        numbers, pairs = self._signature.graph.numbers, zip(self._updates, self._pick_items, strict=True)
        forms = [Form(x.option, x.keys, tuple(map(kind, x.children, pick(items)))) for x, pick in pairs]
        return [(form, form.key) for form in forms]


def _has_room(group: _Group, block: Block, sizes: Mapping[Any, int]) -> bool:
    return block.window.offset + evaluate(group.buffer.filled, sizes) <= block.capacity


def with_stored_tensors(tree: Tree, read: Callable[[str], Any]) -> Tree:
    if isinstance(tree, Node):
        return tree._replace(children=tuple(with_stored_tensors(child, read) for child in tree.children))
    return Leaf("copy", tree.which, read) if isinstance(tree, Leaf) and tree.kind == "tensor" else tree
