import os

import pytest
import torch
from hypothesis import settings

# Tests replace parts of the compiler, and must neither read nor fill the user's cache. Its own tests turn it on.
os.environ["ANYSHAPE_CACHE_MB"] = "0"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
