"""A call without its data, so that the function can be traced again at other sizes."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from anyshape.call.arguments import Arguments
from anyshape.call.library import Frontend, frontends
from anyshape.call.tree import Node, Tree, Values, builder, leaves_in, map_tree
from anyshape.tensor import Array, DType

_LARGEST_KEPT = 1 << 12  # In elements.


def _as_copy(path: str, tree: Tree) -> Tree:
    return tree._replace(position=None) if isinstance(tree, Node) else tree


class Example(NamedTuple):
    spec: Node  # Its children are the positional and the keyword arguments.
    kinds: Sequence[tuple[Frontend, DType, str]]
    shapes: Sequence[tuple[int, ...]]
    numbers: Sequence[int | float]
    modes: dict[Frontend, Any]
    data: Sequence[Array] = ()

    @staticmethod
    def of(arguments: Arguments) -> Example:
        pairs = [(own.reader_of(x), x) for own, x in zip(arguments.frontends, arguments.tensors, strict=True)]
        kinds = [(frontend, frontend.dtype_of(x), frontend.device_of(x)) for frontend, x in pairs]
        shapes, modes = [frontend.shape_of(x) for frontend, x in pairs], {own: own.mode() for own in frontends()}
        spec: Any = Node(tuple, arguments.spec)
        spec = map_tree(spec, _as_copy) if arguments.objects else spec
        return Example(spec, kinds, shapes, arguments.python_numbers(), modes)

    def with_data(self, arguments: Arguments) -> Example:
        pairs = zip(arguments.frontends, arguments.tensors, strict=True)
        return self._replace(data=[frontend.reader_of(x).copy_as_array(x) for frontend, x in pairs])

    def with_states(self, arguments: Arguments) -> Example:
        """Keeps the data of its stateful arguments. A large tensor that is not all zeros becomes None."""
        roots = (tree for root in arguments.spec for tree in root.children if isinstance(tree, Node))
        held = {x.which for tree in roots if tree.position is not None for x in leaves_in(tree) if x.kind == "input"}
        data: list[Any] = [None] * len(self.shapes)
        for at in held:
            x = self.kinds[at][0].copy_as_array(arguments.tensors[at])
            is_zero = x.size > _LARGEST_KEPT and not x.reshape(-1).view(np.uint8).any()
            data[at] = x if x.size <= _LARGEST_KEPT else np.zeros(x.shape, x.dtype) if is_zero else None
        return self._replace(data=data)

    @contextmanager
    def repeated(self, stateful_kinds: Container[type] = ()) -> Iterator[Arguments]:
        """Gives the arguments with its data or else with zeros, in the modes of the original call."""
        pairs = zip(self.kinds, self.shapes, strict=True)
        arrays = [x.copy() for x in self.data] or [np.zeros(shape, dtype.numpy) for (_, dtype, _), shape in pairs]
        tensors = [frontend.placed(x, device) for (frontend, _, device), x in zip(self.kinds, arrays, strict=True)]
        with ExitStack() as stack:
            for frontend, mode in self.modes.items():
                stack.enter_context(frontend.in_mode(mode))
            args, kwargs = builder(self.spec)(Values(tensors, numbers=self.numbers))
            yield Arguments(args, kwargs, stateful_kinds)
