"""Every public operator, on the registry's samples, gives from a file what its eager kernel gives."""

import pytest
from ops.promises import Subject, assert_compiled_matches, at_other_sizes, compiled_for, passed_for, public_operators

import anyshape

OPERATORS = [operator for operator in public_operators() if not Subject(operator).entry.arbitrary]


@pytest.mark.slow
@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)
def test_an_operator_survives_a_file(operator, tmp_path):
    subject = Subject(operator)
    valid = []
    for setting, arguments in subject.samples(75):
        is_passed_a_dtype = len(valid) % 2 and arguments.get("dtype")  # A file takes none as an argument.
        valid += [(setting, arguments)] * (subject.accepts(arguments) and not is_passed_a_dtype)
        if len(valid) == (1 if subject.entry.slow_to_compile else 4):
            break
    fast = compiled_for(subject, samples := [arguments for _, arguments in valid])
    for call in (calls := [samples, [at_other_sizes(subject, *one, i % 2) for i, one in enumerate(valid)]]):
        fast(passed_for(call))
    anyshape.save(fast, tmp_path / "file")
    loaded = anyshape.load(tmp_path / "file")
    for call in calls:
        assert_compiled_matches(subject, loaded, call)
