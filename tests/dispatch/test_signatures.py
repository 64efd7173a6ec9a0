import functools
import numbers
import re
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pytest
import torch

import anyshape
from anyshape import DType, Tensor
from anyshape.dispatch import all_operators
from anyshape.dispatch.signatures import check_signature, is_built_in
from anyshape.errors import SchemaError
from anyshape.shapes import Size, SymInt
from anyshape.tensor import Sizes

X = anyshape.tensor([1.0, 2.0])
# The strings below are read in this module's globals.
USED_IN_STRINGS = (numbers, typing, Sequence, Annotated, Any, Literal, DType, Size, Sizes, SymInt, torch)


def annotated(**annotations):
    def kernel(x, v):
        return x

    kernel.__annotations__ = annotations
    return kernel


def both_spellings(text):
    return text, eval(text)


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("Tensor", ["Tensor", "anyshape.Tensor", "Tensor | None", "Any", "object"],
         ["int", "np.ndarray", "torch.Tensor"]),
        ("Tensor?", ["Tensor | None", "typing.Optional[Tensor]", "typing.Optional['Tensor']"],
         ["Tensor", "int | None"]),
        ("int", ["int", "int | str", "Annotated[int, 'axis']", "numbers.Integral"], ["float", "bool", "list[int]"]),
        ("SymInt", ["int", "SymInt", "Size"], ["float", "Tensor"]),
        ("float", ["float"], ["int", "str"]),
        ("bool", ["bool"], ["int"]),
        ("Scalar", ["float", "int | float", "numbers.Number"], ["int", "Tensor"]),
        ("str", ["str", "Literal['a', 'b']"], ["Literal[1]", "list[str]"]),
        ("ScalarType?", ["DType | None"], ["torch.dtype | None", "DType"]),
        ("SymInt[]", ["list[int]", "tuple[int, ...]", "Sequence[int]", "list", "Sizes"], ["int", "list[float]", "str"]),
        ("int[2]", ["tuple[int, int]", "typing.List[int]"], ["tuple[int, int, int]", "tuple[int, str]", "set[int]"]),
        ("Tensor?[]", ["list[Tensor | None]"], ["list[Tensor]", "list[Tensor] | None"]),
        ("int[]?", ["Sequence[int] | None"], ["Sequence[int]", "list[int | None]"]),
    ],
)  # fmt: skip
def test_a_parameter_must_take_the_values_of_its_argument(define, kind, good, bad):
    op = define(f"t::f(Tensor x, {kind} value) -> Tensor")
    for text in bad:
        for annotation in both_spellings(text):
            with pytest.raises(SchemaError, match=rf"t::f .* argument 2, `value`, as .+ says {re.escape(kind)}\n"):
                op.register("CPU", annotated(v=annotation))
    assert not op.has_kernel("CPU")
    for text in good:
        for annotation in both_spellings(text):
            op.register("CPU", annotated(v=annotation))


@pytest.mark.parametrize(
    ("returns", "good", "bad"),
    [
        ("Tensor", ["Tensor", "np.ndarray", "Any"], ["Tensor | None", "None", "int", "tuple[Tensor]", "torch.Tensor"]),
        ("Tensor?", ["Tensor", "Tensor | None"], ["int | None"]),
        ("Scalar", ["int", "float", "int | float"], ["str"]),
        ("()", ["None"], ["Tensor"]),
        ("Tensor[]", ["list[Tensor]", "tuple[Tensor, Tensor]"], ["Tensor", "list[int]"]),
        ("(Tensor, int)", ["tuple[Tensor, int]", "tuple"], ["Tensor", "tuple[int, Tensor]", "tuple[Tensor, ...]",
                                                            "tuple[Tensor, int, int]"]),
    ],
)  # fmt: skip
def test_a_return_annotation_may_only_narrow(define, returns, good, bad):
    op = define(f"t::f(Tensor x, int v) -> {returns}")
    for text in bad:
        for annotation in both_spellings(text):
            with pytest.raises(SchemaError, match=rf"t::f annotates its return as .+ says {re.escape(returns)}\n"):
                op.register("CPU", annotated(**{"return": annotation}))
    for text in good:
        for annotation in both_spellings(text):
            op.register("CPU", annotated(**{"return": annotation}))


def test_what_cannot_be_read_passes_and_the_rest_is_still_checked(define):
    op = define("t::f(Tensor x, int n) -> Tensor")
    for text in ("NotImported", "not.imported", "a tensor, please", typing.TypeVar("T")):
        op.register("CPU", annotated(x=text, v="Size | None"))
        with pytest.raises(SchemaError, match="`n`, as Optional\\[str\\], but the schema says int"):
            op.register("CPU", annotated(x=text, v="Optional[str]"))


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda x: x, "no parameter for argument 2, `int a=1`"),
        (lambda x, a, *, c: x, "no parameter for argument 3, `int b=2`"),
        (lambda x, a, b, c: x, "needs `c`"),
        (lambda x, a, b, *, c: x, "needs `c`"),
        (lambda x, b, a: x, "argument 2 is `a`, not `b`"),
    ],
)
def test_a_kernel_with_the_wrong_parameters_is_refused(define, kernel, cause):
    with pytest.raises(SchemaError, match=f"the CPU kernel of t::f .*{cause}"):
        define("t::f(Tensor x, *, int a=1, int b=2) -> Tensor").register("CPU", kernel)


class Digits:
    def __call__(self, x: "Tensor", a: int, *, b: int) -> int:
        return 10 * a + b


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, a, b: 10 * a + b,
        lambda x, *, b=0, a=0: 10 * a + b,
        lambda x, first, *, b, base=10: base * first + b,
        lambda *values: 10 * values[1] + values[2],
        lambda *values, **named: 10 * named["a"] + named["b"],
        functools.partial(lambda base, x, a, b: base * a + b, 10),
        Digits(),
        Digits().__call__,
    ],
)
def test_keyword_only_arguments_reach_any_kind_of_callable(define, kernel):
    op = define("t::f(Tensor x, *, int a=1, int b=2) -> int")
    op.register("CPU", kernel)
    assert (op(X), op(X, b=7), op.call_bound([X, 3, 4])) == (12, 17, 34)


def test_an_operator_can_be_the_kernel_of_another(define):
    op = define("t::f(Tensor x, Tensor y, *, Scalar alpha=1) -> Tensor")
    op.register("CompositeImplicitAutograd", anyshape.add)
    assert op(X, X, alpha=2).tolist() == [3.0, 6.0]


@pytest.mark.parametrize(
    ("returns", "result", "described"),
    [
        ("Tensor", None, "None"),
        ("Tensor", 1.0, "float"),
        ("Tensor", torch.ones(1), "torch.Tensor"),
        ("Tensor", (X,), "1-item tuple of Tensor"),
        ("()", X, "Tensor"),
        ("(Tensor, Tensor)", X, "Tensor"),
        ("(Tensor, Tensor)", (X, X, X), "3-item tuple of Tensor"),
        ("(Tensor, int)", (X, 0.5), "2-item tuple of Tensor, float"),
        ("Tensor[]", X, "Tensor"),
    ],
    ids=range(9),
)
def test_a_result_that_does_not_fit_the_schema_is_an_error(define, returns, result, described):
    op = define(f"t::f(Tensor x) -> {returns}")
    op.register("CPU", lambda x: result)
    with pytest.raises(SchemaError, match=re.escape(f"the CPU kernel of t::f returned {described}, not {returns}")):
        op(X)


def test_a_kernel_may_return_arrays_and_numpy_scalars_for_tensors(define):
    op = define("t::f(Tensor x) -> (Tensor, Tensor, int)")
    op.register("CPU", lambda x: [np.flip(x.numpy()), x.numpy().sum(), x.numpy().argmax()])
    flipped, total, index = op(X)
    assert (type(flipped), type(total), type(index)) == (Tensor, Tensor, int)
    assert (flipped.tolist(), total.tolist(), index) == ([2.0, 1.0], 3.0, 1)


def test_a_users_composite_can_branch_on_a_symbolic_size(define):
    op = define("t::f(Tensor x, SymInt n) -> Tensor")
    op.register("CompositeImplicitAutograd", lambda x, n: x * n if n > 2 else -x)
    compiled = anyshape.compile(lambda x: op(x, x.shape[0]))
    for n in (3, 5, 2):
        assert compiled(np.ones(n, np.float32)).tolist() == [n if n > 2 else -1] * n
    assert len(compiled.programs) == 2


def test_every_built_in_kernel_agrees_with_its_schema():
    kernels = [(op, key, kernel) for op in all_operators() for key, kernel in op.kernels().items()]
    built_in = [(op, key, kernel) for op, key, kernel in kernels if op.schema.name.startswith(("anyshape::", "prim::"))]
    assert len(built_in) > 100
    for op, key, kernel in built_in:
        assert is_built_in(kernel), op
        assert check_signature(op.schema, key.name, kernel) == [], op
