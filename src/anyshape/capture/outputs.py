"""Makes the tree spec of what traced code returned or stored, and collects the graph's outputs on the way."""

from __future__ import annotations

import copy
from collections.abc import Container, Mapping, Sequence
from enum import Enum
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any, cast
from weakref import ref

import numpy as np

from anyshape.call.library import frontend_of, frontends
from anyshape.call.signature import Placement
from anyshape.call.tree import Constant, Leaf, Made, Node, Shared, Tagged, Tree, View, is_value_type, map_tree
from anyshape.capture.allowlist import is_immutable, native_base
from anyshape.capture.origins import Origin, origin_of
from anyshape.capture.recipes import recipe_of, with_factory
from anyshape.capture.state.definitions import has_finalizer, may_be_new
from anyshape.capture.views import Result
from anyshape.errors import UnsupportedError
from anyshape.introspect.observation import RunEagerly
from anyshape.shapes import Real, Size, Symbolic
from anyshape.shapes.arguments import sizes_in
from anyshape.shapes.numpy_arrays import SymbolicArray
from anyshape.shapes.numpy_scalars import NumpyScalar
from anyshape.support.pytree import is_container, parts_of
from anyshape.system import cpython

_UNOBSERVED = Origin.OURS, Origin.MACHINERY, Origin.LOGGING


class Outputs:
    def __init__(self, inputs: Mapping[int, Any], objects: Mapping[int, int], existing: Container[int]) -> None:
        """`inputs` are the arguments' proxies by position, and `objects` the positions of stateful nodes by their ids.

        `existing` has the ids of all else that was there before the trace.
        """
        self.results: list[Result] = []  # Until `finished`, the specs' outputs are positions among these.
        self.sizes: list[Size] = []
        self.met: dict[int, object] = {}  # It has every value that was met, which also keeps their ids taken.
        self._traced_leaves = 0  # The specs so far take this many tensors and sizes from a call.
        self._known: dict[int, Tree] = {id(proxy): Leaf("input", position) for position, proxy in inputs.items()}
        self._known |= {identity: Leaf("object", position) for identity, position in objects.items()}
        self._existing = existing
        self._open: set[int] = set()
        self._new: dict[int, Tree] = {}  # These are the specs of the mutable objects that the code made.
        self._shared: dict[int, int] = {}  # It numbers those specs, by their ids, whose objects were met again.
        for proxy in inputs.values():
            _refuse_attributes(proxy)

    def spec_of(self, value: Any) -> Tree:
        value = value.value() if isinstance(value, SymbolicArray) else value
        self.met[id(value)] = value
        if leaf := self._known.get(id(value)) or self._traced(value):
            self._traced_leaves += 1
            return leaf
        if id(value) in self._existing:
            return Constant.of(value)
        if has_finalizer(type(value)):  # Each call makes its own, and eager code would not have made this one.
            cpython.skip_finalizer(value)
        definition = value if isinstance(value, type | ModuleType) else type(value)
        if id(definition) not in self._existing and may_be_new(definition):
            raise RunEagerly(f"the code makes `{definition.__name__}`, which outlives the call", is_once=True)
        if definition is value:
            return Constant.of(value)
        if tree := self._new.get(id(value)):
            self._shared.setdefault(id(tree), len(self._shared))
            return tree
        tree = self._spec_of_new(value)
        if not (isinstance(tree, Constant) or isinstance(value, tuple)):
            self._new[id(value)] = tree
        return tree

    def finished(self, tree: Tree, results: Sequence[Tree]) -> Tree:
        """Call it once all specs are made, with the spec of each of the `results`."""
        return map_tree(
            self._with_sharing(tree), lambda _, x: results[x.which] if isinstance(x, Leaf) and x.kind == "output" else x
        )

    def _with_sharing(self, tree: Tree) -> Tree:
        """A new object that is left in several places is built only once."""
        number = self._shared.get(id(tree))
        if self._shared and isinstance(tree, Node):
            tree = tree._replace(children=tuple(map(self._with_sharing, tree.children)))
        return tree if number is None else Node(Shared, (tree,), option=number)

    def _spec_of_new(self, value: Any) -> Tree:
        """The code made this value, and whoever gets it may change it, so each call needs its own."""
        kind, before = type(value), self._traced_leaves
        if frontend := frontend_of(kind):
            if frontend.is_wrapper(value):
                raise RunEagerly(f"the code makes a tensor of the subclass {kind.__name__}, which outlives the call")
            is_read_only = isinstance(value, np.ndarray) and not value.flags.writeable
            return Leaf("copy", value, _read_only_copy if is_read_only else copy.deepcopy)
        if id(value) in self._open:
            raise UnsupportedError(f"the result holds a {kind.__name__} that contains itself")
        is_record = native_base(kind) in (object, SimpleNamespace) and not is_value_type(kind) and kind is not object
        is_record &= origin_of(kind.__module__) not in _UNOBSERVED
        self._open.add(id(value))
        if recipe := recipe_of(value):
            tree = Node(Made, tuple(map(self.spec_of, recipe.parts)), option=recipe.make)
            self._open.remove(id(value))
            return tree
        if is_container(kind) or (is_record and not is_immutable(kind)):
            children, keys, names, option = parts_of(value)
            tree = Node(kind, tuple(map(self.spec_of, children)), keys and tuple(map(self.key_of, keys)), names, option)
            # A plain lambda may stay the factory of every call's defaultdict, which can then be saved.
            is_plain = type(option) is FunctionType and not (option.__closure__ or option.__defaults__)
            if callable(option) and not is_plain and not _is_fixed(factory := self.spec_of(option)):
                tree = Node(Made, (tree._replace(option=None), factory), option=with_factory)
            self._open.remove(id(value))
            return tree
        attributes = () if isinstance(value, Enum) or _is_inert(value) else getattr(value, "__dict__", {}).values()
        held = list(map(self.spec_of, [*_held_by(value), *attributes]))
        self._open.remove(id(value))
        if self._traced_leaves > before or not all(map(_is_fixed, held)):
            what = "a set of tensors" if isinstance(value, set | frozenset) else f"a {kind.__name__}"
            raise UnsupportedError(f"a compiled function cannot return {what}", fix="return a list")
        return Leaf("copy", value, copy.copy) if isinstance(value, set | bytearray) else Constant.of(value)

    def key_of(self, key: Any) -> Any:
        """Hashing a symbolic number has fixed its value already."""
        if isinstance(key, Symbolic):
            return key.value()
        if any(frontend.traced_tensor(key) is not None for frontend in frontends()):
            raise RunEagerly("the code keeps a traced tensor as a key of a dict")
        is_by_identity = cast(object, type(key).__hash__) is object.__hash__ or type(key) is ref
        if is_by_identity and not _is_fixed(self.spec_of(key)):
            raise RunEagerly(f"the code keeps a {type(key).__name__} that it makes or is passed as a key of a dict")
        return type(key)(map(self.key_of, key)) if isinstance(key, tuple) and not hasattr(key, "_fields") else key

    def _with_attributes(self, proxy: Any, names: tuple[str, ...]) -> Tree:
        attributes = [vars(proxy)[name] for name in names]
        if not all(type(x) in (bool, int, float, str, NoneType) for x in attributes):
            _refuse_attributes(proxy)
        return Node(Tagged, (self._known[id(proxy)], *map(Constant.of, attributes)), names=names)

    def _traced(self, value: Any) -> Tree | None:
        for frontend in frontends():
            if (tensor := frontend.traced_tensor(value)) is not None:
                leaf, placement = (
                    Leaf("output", len(self.results)),
                    Placement(frontend, frontend.device_of_proxy(value)),
                )
                self._known[id(value)] = Node(View, (leaf,), option="complex") if frontend.is_complex(value) else leaf
                self.results.append(Result(tensor, placement, frontend.needs_grad(value)))
                if names := tuple(sorted(frontend.attributes_of_proxy(value))):
                    self._known[id(value)] = self._with_attributes(value, names)
                return self._known[id(value)]
        if not isinstance(value, Symbolic):
            return None
        self.sizes += sizes_in(formula := value.expression)
        numpy_type = value.builtin if isinstance(value, NumpyScalar) else None
        if isinstance(formula, Real):
            return Leaf("real", formula.bits, numpy_type)
        return Leaf("bool" if value.builtin is bool else "int", formula, numpy_type)


def _refuse_attributes(proxy: object) -> None:
    for name in (name for frontend in frontends() for name in frontend.attributes_of_proxy(proxy)):
        raise RunEagerly(f"the code sets `{name}` on a tensor that outlives the call", is_once=name.startswith("_"))


def _held_by(value: Any) -> list[Any]:
    """Returns what must be constant for a new object to serve every call. It raises for an object with hidden state."""
    kind = type(value)
    if isinstance(value, set | frozenset):
        return list(value)
    if kind is BuiltinFunctionType:
        return [value.__self__]
    if kind is ref:
        return [value()]
    if kind is slice:
        return [value.start, value.stop, value.step]
    if is_immutable(kind) or is_value_type(kind) or kind in (bytearray, FunctionType) or _is_inert(value):
        return []
    raise UnsupportedError(f"a compiled function cannot return a {kind.__name__}", fix="return a list")


def _read_only_copy(array: Any) -> Any:
    (made := copy.deepcopy(array)).flags.writeable = False
    return made


def _is_inert(value: object) -> bool:
    if hasattr(type(value), "set_state"):  # Whoever gets a random generator will advance it.
        return False
    return origin_of(type(value).__module__) in _UNOBSERVED or any(own.readings_of(value) == () for own in frontends())


def _is_fixed(tree: Tree) -> bool:
    is_tuple = isinstance(tree, Node) and issubclass(tree.kind, tuple)
    return isinstance(tree, Constant) or (is_tuple and all(map(_is_fixed, tree.children)))  # type: ignore[union-attr]
