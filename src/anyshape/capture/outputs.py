"""Makes the tree spec of what traced code returned or stored, and collects the graph's outputs on the way."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from anyshape.call.arguments import is_plain_object
from anyshape.call.library import frontend_of, frontends
from anyshape.call.signature import Placement
from anyshape.call.tree import Constant, Leaf, Node, Tree
from anyshape.capture.state.sources import Attribute
from anyshape.errors import UnsupportedError
from anyshape.shapes import Real, Size, Symbolic
from anyshape.shapes.arguments import sizes_in
from anyshape.shapes.numpy_arrays import SymbolicArray
from anyshape.shapes.numpy_scalars import NumpyScalar
from anyshape.support.pytree import is_container, parts_of
from anyshape.tensor import Tensor


class Outputs:
    def __init__(self, inputs: Mapping[int, Any], objects: Mapping[int, int], existing: Container[int]) -> None:
        """`inputs` are the arguments' proxies by position, and `objects` the positions of stateful nodes by their ids.

        `existing` has the ids of all else that was there before the trace.
        """
        self.tensors: list[Tensor] = []
        self.placements: list[Placement] = []
        self.needing_grad: list[int] = []
        self.sizes: list[Size] = []
        self.traced_leaves = 0  # The specs so far take this many tensors and sizes from a call.
        self._known = {id(proxy): Leaf("input", position) for position, proxy in inputs.items()}
        self._known |= {identity: Leaf("object", position) for identity, position in objects.items()}
        self._proxies: list[object] = []  # This keeps their ids taken.
        self._existing = existing
        self._open: set[int] = set()

    def spec_of(self, value: Any) -> Tree:
        value = value.value() if isinstance(value, SymbolicArray) else value
        if leaf := self._known.get(id(value)) or self._traced(value):
            self.traced_leaves += 1
            return leaf
        if id(value) in self._existing or isinstance(value, type | ModuleType):
            return Constant.of(value)
        # These were made while tracing, and a caller may write to them.
        if frontend_of(type(value)):
            return Leaf("copy", value, copy.deepcopy)
        if isinstance(value, set | bytearray):
            if any(id(item) in self._known or self._traced(item) for item in value):
                raise UnsupportedError("a compiled function cannot return a set of tensors", fix="return a list")
            return Leaf("copy", value, copy.copy)
        if id(value) in self._open:
            raise UnsupportedError(f"the result holds a {type(value).__name__} that contains itself")
        return self._composite(value)

    def _composite(self, value: Any) -> Tree:
        before, parts = self.traced_leaves, parts_of(value)
        self._open.add(id(value))
        children = tuple(map(self.spec_of, parts.children))
        if isinstance(value, FunctionType):
            for cell in value.__closure__ or ():
                self.spec_of(Attribute(cell, "cell_contents", is_attribute=False).contents[0])
        self._open.remove(id(value))
        if isinstance(value, Iterator) or (isinstance(value, FunctionType) and self.traced_leaves > before):
            raise UnsupportedError(f"a compiled function cannot return a {type(value).__name__}", fix="return a list")
        if is_container(type(value)) or (children and is_plain_object(value)) or self.traced_leaves > before:
            return Node(type(value), children, *parts[1:])
        return Constant.of(value)

    def _traced(self, value: Any) -> Leaf | None:
        for frontend in frontends():
            if (tensor := frontend.traced_tensor(value)) is not None:
                self.needing_grad += [len(self.tensors)] * frontend.needs_grad(value)
                self._known[id(value)] = Leaf("output", len(self.tensors), frontend.presenter(value))
                self.placements.append(Placement(frontend, frontend.device_of_proxy(value)))
                self.tensors.append(tensor)
                self._proxies.append(value)
                return self._known[id(value)]
        if not isinstance(value, Symbolic):
            return None
        self.sizes += sizes_in(formula := value.expression)
        numpy_type = value.builtin if isinstance(value, NumpyScalar) else None
        if isinstance(formula, Real):
            return Leaf("real", formula.bits, numpy_type)
        return Leaf("bool" if value.builtin is bool else "int", formula, numpy_type)
