import pytest
from capture.shape_cases import CASES
from support import assert_follows_eager


@pytest.mark.filterwarnings("ignore:var_mean")
@pytest.mark.parametrize("name", CASES)
def test_a_program_whose_shapes_change_matches_eager_natively(name):
    build, programs = CASES[name]
    assert_follows_eager(*build(), programs)
