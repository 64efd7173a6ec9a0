import itertools
import json
import random
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from anyshape.dispatch import Schema, stored_call, why_not_loadable

PAIRS = json.loads((Path(__file__).parent / "cases" / "schema_pairs.json").read_text())
TYPES = ["int", "int?", "SymInt", "float", "Scalar", "Scalar?", "bool", "ScalarType?", "int[]", "SymInt[]", "int[2]",
         "int[2]?", "int[]?", "Tensor", "Tensor?", "Tensor[]", "Tensor?[]", "Tensor(a)", "Tensor(a!)", "Tensor(a!)?",
         "Tensor(a!)[]", "(int, float)", "(int?, Scalar)"]  # fmt: skip


def verdicts(new, old):
    new, old = Schema.parse(new), Schema.parse(old)
    return new.is_backward_compatible_with(old), new.is_forward_compatible_with(old)


def pytorchs_verdicts(new, old):
    new, old = torch._C.parse_schema(new), torch._C.parse_schema(old)
    backward = forward = False
    # PyTorch reads past the end of its arguments on the way to some refusals.
    with suppress(IndexError):
        backward = new.is_backward_compatible_with(old)
    with suppress(IndexError):
        forward = new.check_forward_compatible_with(old)[0]
    return backward, forward


@pytest.mark.parametrize("pair", PAIRS, ids=range(len(PAIRS)))
def test_each_recorded_pair_gets_its_verdicts(pair):
    backward, forward = verdicts(pair["new"], pair["old"])
    assert backward is pair["backward"]
    assert forward is pair["forward"]


@pytest.mark.parametrize("form", ["t::f({} x) -> ()", "t::f(*, {} x) -> ()", "t::f() -> ({})"])
def test_every_change_of_one_type_is_judged_as_pytorch_does(form):
    for new, old in itertools.product(map(form.format, TYPES), repeat=2):
        assert verdicts(new, old) == pytorchs_verdicts(new, old), (new, old)


def test_added_and_removed_arguments_are_judged_as_pytorch_does():
    rng = random.Random(0)
    slots = [
        ["Tensor x"],
        ["int n=1", "int n=1", "int? n=1", "Scalar n=1", "Scalar n=1.0", "int n", ""],
        ["int[] d=[0]", "int[]? d=None", ""],
        ["*"],
        ["bool b=False", "bool b", ""],
        ["Tensor(a!) out", "Tensor(a!) out", ""],
        ["Tensor(b!) aux", "int k=1", ""],
    ]

    def text(parts):
        return "t::f({}) -> ()".format(", ".join(filter(None, parts)).removesuffix(", *"))

    seen = set()
    for _ in range(1000):
        old = [rng.choice(slot) for slot in slots]
        new = [rng.choice(slot) if rng.random() < 0.3 else part for slot, part in zip(slots, old, strict=True)]
        expected = pytorchs_verdicts(text(new), text(old))
        assert verdicts(text(new), text(old)) == expected, (text(new), text(old))
        seen.add(expected)
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("old", "new", "backward", "forward"),
    [
        ("(int n) -> ()", "(int? n) -> ()", None, "`n` is now int?, which int does not include"),
        ("(int n) -> ()", "() -> ()", "`n` was removed", None),
        ("(int n=1) -> ()", "(int n=2) -> ()", "from `int n=1` to `int n=2`", "from `int n=1` to `int n=2`"),
        ("() -> ()", "(int[] d=[]) -> ()", None, "`d` is a list"),
        ("() -> ()", "(int n) -> ()", "`n` has no default", "`n` has no default"),
        ("() -> Tensor", "() -> Tensor?", "result 1 changed from `Tensor` to `Tensor?`", None),
    ],
)
def test_a_refusal_says_why(old, new, backward, forward):
    old, new = Schema.parse(f"t::f{old}"), Schema.parse(f"t::f{new}")
    reasons = new.why_not_backward_compatible_with(old), new.why_not_forward_compatible_with(old)
    for reason, expected in zip(reasons, (backward, forward), strict=True):
        assert reason is None if expected is None else expected in reason


@pytest.mark.parametrize(("default", "backward", "old_runtime_loads"), [(False, True, True), (None, False, False)])
def test_omitting_defaults_keeps_an_unedited_program_loading(default, backward, old_runtime_loads):
    old, new = "t::f(*, bool pin_memory=False) -> ()", f"t::f(*, bool? pin_memory={default}) -> ()"
    assert verdicts(new, old) == (backward, False)
    old, new = Schema.parse(old), Schema.parse(new)
    assert (why_not_loadable({"pin_memory": default}, old) is None) is old_runtime_loads
    assert stored_call(new, [default]) == {}
    assert why_not_loadable({}, old) is None


def test_a_stored_call_keeps_each_value_that_is_not_exactly_its_default():
    schema = Schema.parse("t::f(int? n, Scalar a=1, float z=0.0, int[2] k=1, *, bool b=False) -> ()")
    assert stored_call(schema, [None, 1, 0.0, [1, 1], False]) == {"n": None}
    assert list(stored_call(schema, [3, 1.0, -0.0, [1, 2], True])) == ["n", "a", "z", "k", "b"]


@pytest.mark.parametrize(
    ("stored", "cause"),
    [({}, "`n` is missing"), ({"n": None}, "`n` must be int, not None"), ({"n": 1, "m": 2}, "`m` does not exist")],
)
def test_a_stored_call_that_does_not_fit_says_why(stored, cause):
    assert cause in why_not_loadable(stored, Schema.parse("t::f(int n, bool b=False) -> ()"))
