import pytest


@pytest.fixture(autouse=True)
def _without_gradients(no_grad):
    pass
