"""Old files load on new releases, and unchanged models from new releases load on old ones."""

from contextlib import contextmanager
from itertools import count, product, takewhile

import numpy as np
import pytest
import safetensors.numpy
import torch
from archive.documents import edited, join, node, split
from archive.freeze import CASES, FROZEN, SCHEMAS, our_schemas
from support import assert_close, raises_saying

import anyshape
from anyshape import Schema
from anyshape.archive import limits, preconditions, replay
from anyshape.dispatch.compatibility import backward_faults
from anyshape.kernel import apply
from anyshape.ops import PRIMITIVES, Pattern, Primitive
from anyshape.ops.definition import register_primitive
from anyshape.shapes.floats import FUNCTIONS
from anyshape.tensor import TensorType

STORED = {primitive.operator.schema.full_name: primitive for primitive in preconditions.STORED}
ADD_IT = "run `python tests/archive/freeze.py`"
# These need no precondition: like the elementwise operators, their shape rules check all that their code relies on.
SELF_CHECKING = frozenset({
    "anyshape::clone", "anyshape::contiguous", "anyshape::detach", "prim::check_all", "prim::check_divisor",
    "prim::check_index", "prim::declare_padding", "prim::diagonal", "prim::expand", "prim::permute",
    "prim::reshape", "prim::view",
})  # fmt: skip


def faults_of(new, old, is_stored):
    yield from backward_faults(new, old)
    for now, before in zip(new.arguments, old.arguments, strict=False) if is_stored else ():
        # The writer would begin to leave out a value that old readers need. None was not among their values.
        is_newly_optional = now.default is None and before.type.name != "?"
        if now.has_default and not before.has_default and not is_newly_optional:
            yield f"the argument `{now.name}` gained a default"


def test_every_schema_is_compatible_with_every_one_that_it_has_been():
    current, faults = {schema.full_name: schema for schema in our_schemas()}, []
    for old in map(Schema.parse, SCHEMAS.read_text().splitlines()):
        new = current.get(old.full_name)
        found = faults_of(new, old, old.full_name in STORED) if new else ["it was removed"]
        faults += [f"{old.full_name}: {fault}" for fault in found]
    assert not faults, "leave the operator as it was, and define another"


def test_every_schema_is_in_the_snapshot():
    assert not {str(schema) for schema in our_schemas()} - set(SCHEMAS.read_text().splitlines()), ADD_IT


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        ("int axis, float eps=0.1, bool fast=False", None),
        ("int? axis=None, float? eps=0.1", None),
        ("int axis, float eps=0.2", "the default changed"),
        ("int axis=0, float eps=0.1", "gained a default"),
        ("int axis", "was removed"),
        ("int dim, float eps=0.1", "stands where"),
        ("int axis, float eps=0.1, *, bool fast", "has no default"),
    ],
)
def test_the_comparison_catches_each_kind_of_change(arguments, fault):
    new, old = (Schema.parse(f"t::f({text}) -> Tensor") for text in (arguments, "int axis, float eps=0.1"))
    assert [fault in found for found in faults_of(new, old, True)] == [True] * bool(fault)


@pytest.mark.parametrize("name", sorted({*CASES, *(path.stem for path in FROZEN.glob("*.calls"))}))
def test_a_frozen_file_gives_what_pytorch_gave(name, cold_and_warm):
    tensors = safetensors.numpy.load_file(FROZEN / f"{name}.calls")
    for loaded, call in product(cold_and_warm(FROZEN / f"{name}.anyshape"), "01"):
        own = {key[2:]: x for key, x in tensors.items() if key[0] == call}
        expected = list(map(own.pop, takewhile(own.__contains__, map(str, count()))))
        assert expected
        assert_close(loaded(**own), expected)


@pytest.mark.parametrize("is_warm", [False, True])
def test_the_frozen_file_of_structures_state_and_writes(cold_and_warm, is_warm):
    loaded, x = cold_and_warm(FROZEN / "structures.anyshape")[is_warm], np.ones((4, 2), np.float32)
    for calls in 1, 2:
        result = loaded({"x": x}, target := np.zeros((2, 2), np.float32), step=3, mode="sum")
        fields, *constants = result[1]
        assert result["result"].product.tolist() == [[16, 36]] * 4 and result["result"].rows == 4
        assert constants == [None, "sum", -np.inf] and (fields.half, fields.is_long) == (1.5, True)
        assert fields.same is target and target.tolist() == [[0.5, 0], [0, 0.5]]
        assert fields.total.tolist() == [4 * calls] * 2
    dtypes = "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"
    assert [(x.dtype.name, x.tolist()) for x in fields.typed] == [(name, [0, 1]) for name in dtypes]
    with raises_saying(AssertionError, "too many rows"):
        loaded({"x": np.ones((10, 2), np.float32)}, target, step=3)
    with pytest.raises(anyshape.Error, match="not contiguous"):
        loaded({"x": x}, target.T, step=3)


def test_the_frozen_files_use_all_that_a_file_can():
    programs = [program for path in FROZEN.glob("*.anyshape") for program in split(path)[1]["programs"]]
    operators = {node["op"] for program in programs for node in program["nodes"]}
    functions = {size["call"][0] for program in programs for size in program["sizes"] if "call" in size}
    assert (operators, functions) == (set(STORED), set(FUNCTIONS)), f"add a case to freeze.py, and {ADD_IT}"


def test_each_stored_operator_has_been_reviewed_for_what_it_takes_on_trust():
    reviewed = SELF_CHECKING | preconditions.RULES.keys()
    assert not {name for name, one in STORED.items() if one.pattern is not Pattern.POINTWISE} - reviewed


class Flip(Primitive):
    pattern = Pattern.POINTWISE

    def shape(self, x, *_):
        return TensorType(x.sizes, x.dtype)

    def lower(self, result, index, x, times, absolute=False):
        value = apply("abs", x.at(index)) if absolute else x.at(index)
        return value if times is None or times % 2 == 0 else apply("neg", value)


@contextmanager
def release(arguments):
    """A release in which an operator has these arguments."""
    operator = register_primitive(f"release::flip(Tensor x, {arguments}) -> Tensor", primitive := Flip())
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(replay, "STORED", replay.STORED | {primitive})
            yield operator
    finally:
        del PRIMITIVES[operator]
        operator.undefine()


def test_an_operator_gains_an_argument_and_makes_one_optional(saved):
    x, paths = anyshape.tensor([1.0, -2.0]), {}
    with release(old := "int times") as flip:
        paths["old"] = saved(lambda x: flip(x, 1), [x])
    with release("int? times=None, bool absolute=False") as flip:
        assert anyshape.load(paths["old"])(x).tolist() == [-1, 2]
        for name, arguments in ("unchanged", [1, False]), ("absolute", [1, True]), ("times", [None]):
            paths[name] = saved(lambda x, arguments=tuple(arguments): flip(x, *arguments), [x])
        assert anyshape.load(paths["absolute"])(x).tolist() == [-1, -2]
    with release(old):
        assert anyshape.load(paths["unchanged"])(x).tolist() == [-1, 2]
        for name in "absolute", "times":
            with pytest.raises(anyshape.ArchiveError, match=f"newer anyshape.*flip.*{name}"):
                anyshape.load(paths[name])


def test_defaults_are_not_written_and_notes_are_ignored(saved):
    path = saved(lambda x: x * x[0].item(), [torch.ones(2)])
    assert list(node(split(path)[1]["programs"][0], "prim::read_numbers")["args"]) == ["x", "name"]

    def annotate(document, program):
        for owner in document, program, *program["nodes"], *program["traces"]:
            owner["notes"] = {"from": ["the future"]}

    assert anyshape.load(edited(path, annotate))([2, 3]).tolist() == [4, 6]


SPECIFICATION = (FROZEN.parents[2] / "docs" / "format.md").read_text(encoding="utf-8")


def test_the_specification_has_every_operator_function_and_limit():
    names = [*(name.partition("::")[2] for name in STORED), *FUNCTIONS, *anyshape.DType.__members__]
    rows = [f"| {one.most:,} | {one.what} |" for one in vars(limits).values() if isinstance(one, limits.Limit)]
    assert not [text for text in (*(f"`{name}`" for name in names), *rows) if text not in SPECIFICATION]


def test_the_example_of_the_specification_loads(tmp_path):
    document = SPECIFICATION.partition("```json")[2].partition("```")[0]
    header, w = {"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}, np.array([1, 2, 3], "<f4")
    loaded = anyshape.load(join(tmp_path / "file", {"__metadata__": None, **header}, document, w.tobytes()))
    assert loaded([[1, 1, 1], [0, 0, 2]]).tolist() == [6, 6]
