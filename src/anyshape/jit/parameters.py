"""A call's arguments, down to their leaves, as the table by which a gate reads the arguments of later calls."""

from __future__ import annotations

from typing import Any

from anyshape.backends.host import abi
from anyshape.call.library import Frontend
from anyshape.call.trampoline import Fetch, Kind, Parameter
from anyshape.capture.recorder import Captured
from anyshape.jit.arguments import Arguments, is_symbolic_number, is_value
from anyshape.support.pytree import is_container
from anyshape.tensor.dlpack_layout import rank_and_dtype

_MOST_PARAMETERS = 1 << 13  # The gate compares them in pairs, on its stack.


class TooIntricate(Exception):
    """An argument is in two places, or in a container that only Python can read, or there are too many."""


class Parameters:
    """Places are positions in `table`, and so among the values that the gate gives back."""

    def __init__(self, recording: Captured, arguments: Arguments, frontend: Frontend, grown: set[int]) -> None:
        """`grown` are the call's tensors that are read where they lie."""
        self.table: list[Parameter] = []
        self.kept: list[object] = []  # All that the table names by its address.
        self._records, self._tensors = arguments.records.positions, set(map(id, arguments.tensors))
        self._places: dict[int, int] = {}
        self._nodes: set[int] = set()
        self._numbers: tuple[list[int], list[int]] = [], []  # Outside records, and in them: the order of `Arguments`.
        for position, given in enumerate([arguments.args, arguments.kwargs]):
            self._add(given, Fetch.GIVEN, 0, position, is_in_record=False)

        self.tensors = [self._places[id(tensor)] for tensor in arguments.tensors]
        self.nodes = [self._places[id(node)] for node in arguments.records.nodes]
        self.holders = [self._places[id(holder)] for holder in arguments.records.holders]
        assert frontend.access is not None
        word, first_address = abi.HEADER_WORDS, abi.HEADER_WORDS + len(recording.graph.symbols)
        for address, position in enumerate(recording.input_order, first_address):
            tensor, place = arguments.tensors[position], self.tensors[position]
            self.table[place] = self.table[place]._replace(
                word=word,
                address=0 if position in grown else address,
                rank_and_dtype=rank_and_dtype(tensor.ndim, frontend.dtype_of(tensor)),
                needs_grad=id(frontend.access.needs_grad(tensor)),
            )
            word += tensor.ndim
        numbers = [*self._numbers[0], *self._numbers[1]]
        for own, position in enumerate(recording.number_order, word):
            self.table[numbers[position]] = self.table[numbers[position]]._replace(word=own)

    def _add(self, value: Any, fetch: Fetch, parent: int, key: int, is_in_record: bool) -> None:
        place, kind = len(self.table), self._kind_of(value)
        expected = value if kind is Kind.CONSTANT else type(value)
        self.kept += expected, value if kind is Kind.VALUE else None
        length = len(value) if kind in (Kind.TUPLE, Kind.MUTABLE) else 0
        self.table.append(
            Parameter(kind, fetch, parent, key, id(expected), id(value) if kind is Kind.VALUE else length)
        )
        if place > _MOST_PARAMETERS or (kind >= Kind.MUTABLE and self._places.setdefault(id(value), place) != place):
            raise TooIntricate
        if id(value) in self._records:
            above = self.table[parent]
            is_beneath_node = above.fetch is Fetch.ATTRIBUTES or parent in self._nodes
            if is_in_record and not is_beneath_node:  # Its numbers would come in another order.
                raise TooIntricate
            is_in_record = True
            self._nodes.add(place)
        if kind in (Kind.INTEGER, Kind.FLOAT):
            self._numbers[is_in_record].append(place)
        elif kind is Kind.OBJECT:
            self._add(vars(value), Fetch.ATTRIBUTES, place, 0, is_in_record)
        elif type(value) is dict:
            self.kept += value
            for own, item in value.items():
                self._add(item, Fetch.ENTRY, place, id(own), is_in_record)
        elif length:
            for position, item in enumerate(value):
                self._add(item, Fetch.ITEM, place, position, is_in_record)

    def _kind_of(self, value: object) -> Kind:
        if id(value) in self._tensors:
            return Kind.TENSOR
        if is_symbolic_number(value):
            return Kind.FLOAT if type(value) is float else Kind.INTEGER
        if type(value) in (tuple, list, dict):
            return Kind.TUPLE if type(value) is tuple else Kind.MUTABLE
        if id(value) in self._records:
            return Kind.OBJECT
        if is_container(type(value)):
            raise TooIntricate
        return Kind.VALUE if is_value(value) else Kind.CONSTANT
