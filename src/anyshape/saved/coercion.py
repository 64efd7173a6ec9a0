"""Coerces the arguments of a call to those of a stored signature."""

from __future__ import annotations

import reprlib
from collections import UserList, defaultdict, deque
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from anyshape.archive import Parameters
from anyshape.archive.structures import ORDERED
from anyshape.call import tree
from anyshape.call.arguments import Inputs
from anyshape.call.library import Frontend, frontend_of
from anyshape.call.signature import CallSignature
from anyshape.call.state import State
from anyshape.call.stateful_runner import form_of, states_of
from anyshape.call.tree import Constant, Leaf, Tree
from anyshape.errors import ArgumentError, DTypeError, Error, ShapeError, UnsupportedError
from anyshape.graph import Graph, Node, Value
from anyshape.ops import Pattern
from anyshape.shapes.floats import LARGEST_NUMBER, bits_of
from anyshape.tensor import Array, DType
from anyshape.tensor.dtype import BOOLEAN, FLOATING, INTEGER, convert_array

# These give the same for True and False as for 1 and 0.
_READ_MASKS_ALIKE = frozenset({"convert", "sum", "eq", "ne", "lt", "le", "gt", "ge"})
_KEEP_MASKS = frozenset({"clone", "contiguous", "detach", "mul"})  # Their results must be read alike too.
_CATEGORIES = {"b": BOOLEAN, "i": INTEGER, "u": INTEGER, "f": FLOATING}
_SEQUENCES = (tuple, list, deque, UserList)
_MISSING = object()


class Mismatch(Exception):
    """This is not yet an error, since another trace may fit. The one that got furthest is reported."""

    def __init__(self, progress: int, error: type[Error], cause: str, fix: str | None = None) -> None:
        self.progress, self.error, self.cause, self.fix = progress, error, cause, fix


class Matched(Inputs):
    """Its tensors are those that were `given`, or converted copies of them."""

    def __init__(self, inputs: int, numbers: int) -> None:
        super().__init__([None] * inputs, [0] * numbers, [None] * inputs, [])
        self.given: list[Any] = [None] * inputs
        self.leaves: dict[str, Leaf] = {}  # The keys are key paths.
        self.states: dict[str, State] = {}


class Matcher:
    def __init__(self, signature: CallSignature, parameters: Parameters) -> None:
        graph, named = signature.graph, signature.arguments[1]
        self._arguments = dict(zip(named.keys or (), named.children, strict=True))
        self._graph, self._numbers, self._defaults = graph, graph.numbers, parameters.defaults
        self._ordered = list(named.option or ())
        self._known_names = [*self._arguments, *parameters.defaults]
        self._written = {write.target.which for write in signature.mutations if write.target.kind == "input"}
        self._forms = {name: form_of(spec, signature).key for name, spec in states_of(signature).items()}
        self._is_only_a_mask = cache(partial(_is_only_a_mask, graph))

    def match(self, named: Mapping[str, Any], may_convert: bool) -> Matched:
        for name, value in named.items():
            if name not in self._arguments and self._defaults.get(name) != Constant.of(value):
                raise self._unexpected(name)
        matched = Matched(len(self._graph.inputs), len(self._numbers))
        for name in self._arguments:
            if name not in named and (name not in self._defaults or self._defaults[name].value is None):
                raise Mismatch(1, ArgumentError, f"the argument {name!r} is missing")
        if self._ordered:
            _require_order("the keywords", [name for name in named if name in self._ordered], self._ordered)
        for name, spec in self._arguments.items():
            self._match(name, spec, named[name] if name in named else self._defaults[name].value, matched, may_convert)
        return matched

    def _unexpected(self, name: str) -> Mismatch:
        if name in self._known_names:
            return Mismatch(0, ArgumentError, f"it was saved without the argument {name!r}", "leave it out")
        import difflib  # Only an error needs it, so start-up does without.

        close = difflib.get_close_matches(name, self._known_names, 1)
        return Mismatch(
            0, ArgumentError, f"it has no argument {name!r}", f"did you mean {close[0]!r}?" if close else None
        )

    def _match(self, path: str, spec: Tree, value: Any, matched: Matched, may_convert: bool) -> None:
        if isinstance(spec, Constant):
            is_boxed = isinstance(value, np.generic | np.ndarray) and not value.ndim
            if spec != Constant.of(value.item() if is_boxed else value):
                raise Mismatch(2, ArgumentError, f"{path} must be {spec.value!r}, not {_brief(value)}")
        elif spec.kind is tree.Stateful:
            matched.states[path] = _state(path, value, self._forms[path])
        elif isinstance(spec, tree.Node):
            for part, item, inner in _parts(path, spec, value):
                self._match(part, inner, item, matched, may_convert)
        elif spec.kind == "number":
            is_float = self._numbers[spec.which].is_float
            matched.numbers[spec.which], matched.leaves[path] = _number(path, value, is_float, may_convert), spec
        else:
            self._match_tensor(path, spec, value, matched, may_convert)

    def _match_tensor(self, path: str, leaf: Leaf, value: Any, matched: Matched, may_convert: bool) -> None:
        at, wanted, tensor = leaf.which, self._graph.inputs[leaf.which], value
        frontend = _frontend_for(type(value))
        if frontend is None or _dtype_of(frontend, value) is not wanted.dtype:
            if at in self._written or not may_convert:
                raise Mismatch(3, DTypeError, f"{path} is written in place, so it must be a {wanted.dtype} tensor")
            tensor, frontend = self._converted(path, value, frontend, wanted), _frontend_for(np.ndarray)
        assert frontend is not None
        if tensor.ndim != len(wanted.sizes):
            fix = f"add an axis for the batch, as in {path}[None]" if tensor.ndim + 1 == len(wanted.sizes) else None
            cause = f"{path} must have {len(wanted.sizes)} axes, but has the shape {list(tensor.shape)}"
            raise Mismatch(4, ShapeError, cause, fix)
        if (earlier := matched.given[at]) is not None and earlier is not value:
            arrays = matched.frontends[at].copy_as_array(matched.tensors[at]), frontend.copy_as_array(tensor)
            if at in self._written or arrays[0].shape != arrays[1].shape or arrays[0].tobytes() != arrays[1].tobytes():
                cause = (
                    f"{path} must be the same as {wanted.name}, since one tensor was passed as both when it was traced"
                )
                raise Mismatch(5, ArgumentError, cause, "save it again after a call with separate tensors")
        matched.given[at], matched.tensors[at], matched.frontends[at] = value, tensor, frontend
        matched.leaves[path] = leaf

    def _converted(self, path: str, value: Any, frontend: Frontend | None, wanted: Value) -> Array:
        """Converts only in ways that keep what the values mean."""
        dtype, has_dtype = wanted.dtype, frontend is not None
        array = _as_array(path, value, frontend)
        category = _CATEGORIES.get(array.dtype.kind, FLOATING)
        if not has_dtype and not array.size:
            category = dtype.category
        if dtype.is_floating_point:
            is_exact = category == FLOATING and array.itemsize < dtype.itemsize
            fits = is_exact or (not has_dtype and category != BOOLEAN)
        else:
            fits = category == dtype.category or (category != FLOATING and self._is_only_a_mask(wanted))
        if not fits:
            fix = "convert it, or save the function after a call with this dtype"
            raise Mismatch(3, DTypeError, f"{path} must hold {dtype}, not {array.dtype.name}", fix)
        least, most = dtype.limits
        if array.size and not dtype.is_floating_point and not least <= int(array.min()) <= int(array.max()) <= most:
            raise Mismatch(3, DTypeError, f"{path} holds values from {array.min()} to {array.max()}, beyond {dtype}")
        return convert_array(array, dtype)


_frontends: dict[type, Frontend] = {}


def _frontend_for(kind: type) -> Frontend | None:
    if kind not in _frontends and (frontend := frontend_of(kind)):
        _frontends[kind] = frontend
    return _frontends.get(kind)


def _dtype_of(frontend: Frontend, tensor: Any) -> DType | None:
    """Returns None for an array whose dtype we lack, but may be able to convert."""
    try:
        return frontend.dtype_of(tensor)
    except UnsupportedError:
        if type(tensor) not in (np.ndarray, np.memmap):
            raise
        return None


def _as_array(path: str, value: Any, frontend: Frontend | None) -> Array:
    if frontend is not None and not isinstance(value, np.ndarray):
        return frontend.copy_as_array(value)
    try:
        array = np.asarray(value)
    except ValueError:
        raise Mismatch(3, ShapeError, f"the rows of {path} differ in length", "pad them to one length") from None
    if array.dtype.kind not in _CATEGORIES and array.dtype.name != "bfloat16":
        raise Mismatch(2, DTypeError, f"{path} must be a tensor, an array or lists of numbers, not {_brief(value)}")
    return array


def _is_only_a_mask(graph: Graph, value: Value) -> bool:
    """Tells whether bools and integers are interchangeable in an input. As indices, for one, they are not."""
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for operand in node.operands:
            readers[operand].append(node)
    pending = [value]
    while pending:
        for node in readers.pop(pending.pop(), ()):
            name = str(node.primitive)
            if node.primitive.pattern is Pattern.VIEW or name in _KEEP_MASKS:
                pending += [] if node.result.dtype.is_floating_point else [node.result]
            elif name not in _READ_MASKS_ALIKE and not (name == "running" and node.arg("function") == "add"):
                return False
    return True


def _number(path: str, value: Any, is_float: bool, may_convert: bool) -> int:
    if may_convert and getattr(value, "ndim", None) == 0:
        value = value.item()
    is_int = type(value) is int and abs(value) <= LARGEST_NUMBER
    if is_float and (type(value) is float or (is_int and may_convert)):
        return bits_of(float(value))
    if is_int and not is_float:
        return int(value)
    raise Mismatch(2, ArgumentError, f"{path} must be {'a float' if is_float else 'an int'}, not {_brief(value)}")


def _state(path: str, value: Any, form: str) -> State:
    if not isinstance(value, State):
        raise Mismatch(2, ArgumentError, f"{path} must be a state, not {_brief(value)}", "pass what new_state() gives")
    if value.peek().key != form:
        fix = "call the compiled function with an object that has been through the same calls, and save it again"
        raise Mismatch(1, ArgumentError, f"it was not saved for what {path} holds now", fix)
    return value


def _require_order(what: str, given: list[Any], wanted: list[Any]) -> None:
    if given != wanted:
        cause = f"{what} must come in the order {wanted}, since the code that was saved depends on that"
        raise Mismatch(2, ArgumentError, cause, "pass them so, or save the function after a call in this order too")


def _parts(path: str, node: tree.Node, value: Any) -> list[tuple[str, Any, Tree]]:
    count = len(node.children) - len(node.names)
    keys: Any = range(count) if node.keys is None else list(node.keys)
    if node.kind.base is dict and (not isinstance(value, Mapping) or value.keys() != set(keys)):
        raise Mismatch(2, ArgumentError, f"{path} must be a dict with the keys {keys}, not {_brief(value)}")
    if node.option is ORDERED:
        _require_order(f"the keys of {path}", list(value), keys)
    if node.kind.base in (tuple, list) and not (isinstance(value, _SEQUENCES) and len(value) == count):
        raise Mismatch(2, ArgumentError, f"{path} must be a sequence of {count} items, not {_brief(value)}")
    parts = [(f"{path}[{key!r}]", value[key], item) for key, item in zip(keys, node.children, strict=False)]
    for name, item in zip(node.names, node.children[count:], strict=True):
        if isinstance(value, Mapping) and (name in value or item == Constant.of(None)):
            found = value.get(name)
        else:
            found = _MISSING if name.startswith("__") else getattr(value, name, _MISSING)
        if found is _MISSING:
            raise Mismatch(2, ArgumentError, f"{path} must have the field {name!r}")
        parts.append((f"{path}.{name}", found, item))
    return parts


def _brief(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"a {value.dtype} {type(value).__name__} of shape {list(value.shape)}"
    return f"one with the keys {list(value)}" if isinstance(value, Mapping) else reprlib.repr(value)
