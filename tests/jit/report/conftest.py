import pytest

import anyshape


@pytest.fixture(autouse=True)
def _no_logs_afterwards():
    yield
    anyshape.set_logs()
