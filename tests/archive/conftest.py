import itertools

import pytest

import anyshape


@pytest.fixture(autouse=True)
def _without_gradients(no_grad):
    pass


@pytest.fixture
def saved(tmp_path):
    """Compiles a function, makes the calls, and gives the path of its file."""
    paths = (tmp_path / f"{number}.anyshape" for number in itertools.count())

    def save(function, *calls, **options):
        fast = anyshape.compile(function, **options)
        for call in calls:
            fast(**call) if isinstance(call, dict) else fast(*call)
        anyshape.save(fast, path := next(paths))
        return path

    return save


@pytest.fixture
def reloaded(saved):
    return lambda *args, **options: anyshape.load(saved(*args, **options))


@pytest.fixture
def cold_and_warm(tmp_path, monkeypatch):
    """Loads a file twice. The second time, all must come from the disk cache."""
    monkeypatch.setenv("ANYSHAPE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("ANYSHAPE_CACHE_MB", raising=False)

    def load(path):
        cold = anyshape.load(path)
        with monkeypatch.context() as patch:
            patch.setattr("anyshape.jit.loaded_plan.read_document", None)
            patch.setattr("anyshape.backends.cpu.toolchain._optimised", None)
            return cold, anyshape.load(path)

    return load
