import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from anyshape import DType
from anyshape.dispatch import Schema, all_operators
from anyshape.errors import SchemaError
from anyshape.ops import PRIMITIVES

LACKING = {"AnyEnumType", "Future", "QScheme", "RRef", "Storage", "Stream", "SymBool", "__torch__"}


def test_pytorchs_schemas_print_back_or_are_refused_for_a_named_type():
    theirs = [schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("aten::")]
    parsed = 0
    for schema in theirs:
        try:
            ours = Schema.parse(str(schema))
        except SchemaError as error:
            lacking = re.search(r"there is no type `(\w+)", error.cause)
            assert lacking and lacking[1] in LACKING, error.cause
            continue
        parsed += 1
        assert Schema.parse(str(ours)) == ours
        assert torch._C.parse_schema(str(ours)) == torch._C.parse_schema(str(schema)), str(ours)
        expected = [(a.name, a.kwarg_only, a.has_default_value(), a.default_value) for a in schema.arguments]
        defaults = [list(a.default) if isinstance(a.default, tuple) else a.default for a in ours.arguments]
        found = [(a.name, a.keyword_only, a.has_default, d) for a, d in zip(ours.arguments, defaults, strict=True)]
        assert found == expected
        assert [a.is_out for a in ours.arguments] == [a.is_out for a in schema.arguments]
    assert parsed >= 0.95 * len(theirs) > 1000


def test_our_own_schemas_print_back():
    for operator in all_operators():
        assert Schema.parse(str(operator.schema)) == operator.schema


def test_what_is_read_from_an_unparsed_schema_agrees_with_the_parser():
    for operator in all_operators():
        types = [argument.type for argument in operator.schema.arguments]
        assert operator.full_name == operator.schema.full_name
        assert operator.takes_tensor_first == ([kind.name for kind in types[:1]] == ["Tensor"]), operator
        assert callable(operator.call)
        if operator in PRIMITIVES and not any(kind.base == "Tensor" for kind in types):
            assert operator.table()["Undefined"] != "missing" or not operator.has_kernel("CPU"), operator


@pytest.mark.parametrize(
    ("written", "printed"),
    [
        (" t::f . o ( Tensor x , * , int [ 2 ] ? k = None ) -> ( Tensor ) ",
         "t::f.o(Tensor x, *, int[2]? k=None) -> Tensor"),
        ("t::f(Tensor( b|a ! ) x,\n Tensor(a->*) y) -> Tensor(a)[]",
         "t::f(Tensor(a|b!) x, Tensor(a -> *) y) -> Tensor(a)[]"),
        ("t::f(int[2] k=3, float e=1, Scalar s=1.) -> ()", "t::f(int[2] k=[3, 3], float e=1.0, Scalar s=1.0) -> ()"),
        ("t::f(int r=Mean, ScalarType? d=4) -> ()", "t::f(int r=1, ScalarType? d=long) -> ()"),
        ("t::f(MemoryFormat m=0, Layout l=0) -> ()", "t::f(MemoryFormat m=contiguous_format, Layout l=strided) -> ()"),
        (r"""t::f(str s='a\'",)\n') -> ()""", r"""t::f(str s="a'\",)\n") -> ()"""),
        ("t::f((int, (str, t))[] x, ...) -> ((int, t))", "t::f((int, (str, t))[] x, ...) -> ((int, t))"),
    ],
)  # fmt: skip
def test_a_schema_prints_in_one_form_that_means_the_same(written, printed):
    assert str(Schema.parse(written)) == printed
    assert Schema.parse(written) == Schema.parse(printed)
    assert hash(Schema.parse(written)) == hash(Schema.parse(printed))
    assert torch._C.parse_schema(written) == torch._C.parse_schema(printed)


def test_defaults_that_python_calls_equal_make_different_schemas():
    assert len({Schema.parse(f"t::f(Scalar s={value}) -> ()") for value in ("1", "1.0", "True")}) == 3


@given(st.text([*map(chr, range(128)), "é", "雪"]), st.floats(allow_nan=False))
def test_any_string_or_float_default_survives_printing(text, number):
    quoted = text.replace("\\", "\\\\").replace('"', '\\"')
    schema = Schema.parse(f't::f(str s="{quoted}", float e={number!r}) -> ()')
    assert [argument.default for argument in Schema.parse(str(schema)).arguments] == [text, number]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("f(Tensor x) -> Tensor", "namespace::name"),
        ("t::f(Tensor x)", "expected `->`"),
        ("t::f(Tensor x) ->", "expected a type"),
        ("t::f(Tensor x -> Tensor", "expected `,` or `)` at column 15"),
        ("t::f(Tensor x,) -> Tensor", "expected a type"),
        ("t::f(Tensor) -> Tensor", "an argument name"),
        ("t::f(tensor x) -> Tensor", "no type `tensor`"),
        ("t::f(Tensor x, int x) -> Tensor", "`x` appears twice"),
        ("t::f() -> (Tensor a, Tensor a)", "`a` appears twice"),
        ("t::f(Tensor x, *) -> Tensor", "after `*`"),
        ("t::f(*, int a, *, int b) -> Tensor", "expected a type"),
        ("t::f(..., int a) -> Tensor", "after `...`"),
        ("t::f(Tensor(!) x) -> Tensor", "an argument name"),
        ("t::f(Tensor?? x) -> Tensor", "an argument name"),
        ("t::f(Dict(str) x) -> Tensor", "a key type and a value type"),
        ("t::f(int[99999999999] x=0) -> Tensor", "expected `]`"),
        ("t::f() -> Tensor x y", "the end of the schema"),
        ("t::f(int n=1.5) -> ()", "1.5 cannot be the default of `int n`"),
        ("t::f(int n=True) -> ()", "True cannot be the default of `int n`"),
        ("t::f(int n=[1]) -> ()", "a list cannot be the default of `int n`"),
        ("t::f(int n=9223372036854775808) -> ()", "64 bits"),
        ("t::f(bool b=1) -> ()", "1 cannot be the default of `bool b`"),
        ("t::f(Tensor x=None) -> ()", "None cannot be the default of `Tensor x`"),
        ("t::f(int[] d=0) -> ()", "`int[] d` must be a list"),
        ("t::f(int[] d=[0, None]) -> ()", "None cannot be the default of `int[] d`"),
        ("t::f(str s=sum) -> ()", "sum cannot be the default of `str s`"),
        ("t::f(ScalarType d=strided) -> ()", "its named values are uint8"),
        (r't::f(str s="\x") -> ()', "no escape"),
        pytest.param("t::f(" + "(" * 5000, "nested too deeply", id="deep"),
    ],
)
def test_a_malformed_schema_is_refused_with_its_text_and_the_cause(text, cause):
    with pytest.raises(SchemaError) as error:
        Schema.parse(text)
    assert cause in error.value.cause
    assert repr(text) in error.value.cause


def assert_prints_back_or_is_refused(text):
    try:
        schema = Schema.parse(text)
    except SchemaError:
        return
    assert Schema.parse(str(schema)) == schema


@given(st.data())
def test_a_damaged_schema_prints_back_or_raises_a_schema_error(data):
    text = 't::f.o(Tensor(a!)[] x, int[2]? k=[1, 2], *, str s="a\\n", float e=1e-5) -> (Tensor(a) y, Dict(str, t))'
    start = data.draw(st.integers(0, len(text)))
    damaged = (
        text[:start]
        + data.draw(st.text('()[],*?!="\\.- a1', max_size=2))
        + text[start + data.draw(st.integers(0, 4)) :]
    )
    assert_prints_back_or_is_refused(damaged)


SCHEMAS = (Path(__file__).parents[1] / "archive/schemas.txt").read_text().splitlines()
TOKENS = [*"()[],*?!=|\"'\\.-0é\0\n", "::", "->", "...", "Tensor", "int", "Dict(", "(a!)", "None", "1e999", "9" * 5000]


@settings(max_examples=400)
@given(
    st.sampled_from(SCHEMAS),
    st.lists(st.tuples(st.integers(0, 120), st.integers(0, 6), st.sampled_from(TOKENS), st.sampled_from([1, 2, 3000]))),
)
def test_a_changed_schema_prints_back_or_raises_a_schema_error(text, edits):
    for start, length, token, times in edits[:3]:
        text = text[:start] + (token * times)[:20_000] + text[start + length :]
    assert_prints_back_or_is_refused(text)


@pytest.mark.parametrize(
    "arguments",
    ["(" * 5000 + "int x", "int" + "[]" * 5000 + " x", "int[] x=" + "[" * 5000, "int x=" + "9" * 5000],
    ids=len,
)
def test_a_schema_without_bounds_is_refused(arguments):
    with pytest.raises(SchemaError):
        Schema.parse(f"t::f({arguments}) -> ()")


def test_named_defaults_reach_the_kernel_as_values(define):
    op = define(
        "t::f(ScalarType a=long, ScalarType b=float, ScalarType c=bfloat16, MemoryFormat m=0, int r=Mean) -> ()"
    )
    assert op.bind() == [DType.int64, DType.float32, DType.bfloat16, "contiguous_format", 1]


@pytest.mark.parametrize(
    ("signature", "cause"),
    [
        ("(Generator? g=None) -> ()", "the type Generator?"),
        ("(t[] x) -> ()", "the type t[]"),
        ("((int, int) x) -> ()", "the type (int, int)"),
        ("() -> Dict(str, Tensor)", "the type Dict(str, Tensor)"),
        ("(complex z) -> ()", "the type complex"),
        ("(int n, ...) -> ()", "`...`"),
        ("(ScalarType d=9) -> ()", "ScalarType d=9"),
        ("(*, ScalarType dtype, Layout layout, Device device, bool pin_memory=False) -> ()", "tensor options"),
        ("(ScalarType? dtype, Layout? layout, Device? device, bool? pin_memory) -> ()", "tensor options"),
        ("(*, ScalarType? dtype, int n, Layout? layout, Device? device, bool? pin_memory) -> ()", "tensor options"),
        ("(*, Layout? layout, ScalarType? dtype, Device? device, bool? pin_memory) -> ()", "tensor options"),
        ("(*, ScalarType? dtype=None, Device? device=None) -> ()", "tensor options"),
        ("(*, bool pin_memory=False) -> ()", "tensor options"),
    ],
)
def test_define_refuses_what_parses_but_cannot_be_an_operator(define, signature, cause):
    Schema.parse(f"t::f{signature}")
    with pytest.raises(SchemaError, match=f"t::f: .*{re.escape(cause)}"):
        define(f"t::f{signature}")
    assert define("t::f() -> ()").name == "f"


def test_tensor_options_may_stand_among_other_keywords(define):
    options = "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None"
    op = define(f"t::f(*, int a=1, {options}, int b=2) -> ()")
    assert op.bind(device="cpu") == [1, None, None, "cpu", None, 2]
