import pytest

from anyshape import dispatch


@pytest.fixture
def define():
    """`dispatch.define`, with every definition removed after the test."""
    operators = []

    def define_for_this_test(text, **options):
        operators.append(dispatch.define(text, **options))
        return operators[-1]

    yield define_for_this_test
    for operator in operators:
        operator.undefine()
