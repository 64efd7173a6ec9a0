import gc
import hashlib
import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

# Before these libraries are imported. Their spinning threads would take the cores from tests that run side by side.
os.environ.setdefault("MKL_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
import torch
from hypothesis import settings
from support import quick_machine

import anyshape
from anyshape.backends.llvm import toolchain
from anyshape.capture import other_threads
from anyshape.graph import Tracer

# Tests replace parts of the compiler, and must neither read nor fill the user's cache. Its own tests turn it on.
os.environ["ANYSHAPE_CACHE_MB"] = "0"
gc.disable()  # Until the first test.

# These test what runs in Python. Any other test must expect the warning.
MAY_RUN_IN_PYTHON = {"behaviour", "call", "capture", "fuzz_python", "jit", "serving", "shapes", "test_docs.py"}
# These test the machine code itself, or run large models.
NEED_OPTIMISED_CODE = {"backends", "cli", "fuzz", "models", "serving", "test_examples.py"}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _llvm_sees_each_text_once():
    """Many tests lead to the same IR. Those that turn on the disk cache count the compilations themselves."""
    compile_module, objects = toolchain.compile_module, {}

    def remembering(module, target):
        key = (
            hashlib.sha256(str(module).encode()).digest(),
            target,
            anyshape.settings.thread_count(),
            toolchain._machine,
        )
        if key not in objects or anyshape.settings.cache_bytes():
            objects[key] = compile_module(module, target)
        return objects[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toolchain, "compile_module", remembering)
        yield


@pytest.fixture(scope="module", autouse=True)
def _unoptimised_machine_code(request):
    """The IR is the same, and LLVM takes a fraction of the time."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.relative_to(Path(__file__).parent).parts[0] not in NEED_OPTIMISED_CODE:
            patch.setattr(toolchain, "_machine", quick_machine)
            patch.setattr(
                toolchain, "_new_machine", lambda target, _=None, new=toolchain._new_machine: new(target, False)
            )
        yield


def seed(number):
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(number)  # The first records a stack.
    anyshape.manual_seed(number)


def pytest_collection_modifyitems(items):
    """A call that runs in Python equals eager, so a test of compiled code would pass without testing any."""
    for item in items:
        if item.path.relative_to(Path(__file__).parent).parts[0] not in MAY_RUN_IN_PYTHON:
            item.add_marker(pytest.mark.filterwarnings("error:anyshape runs .* uncompiled"), append=False)


def pytest_collectstart():
    seed(1)  # For what a module draws as it is imported.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    seed(2)  # For the fixtures that tests share.


@pytest.fixture(autouse=True)
def _seed():
    seed(0)  # A test draws the same whether or not it is the first to use those.


@pytest.fixture(autouse=True)
def _no_thread_is_left_waiting():
    yield
    assert not other_threads._active, "a trace has ended, and other threads would still wait for it"


@pytest.fixture(scope="module", autouse=True)
def _collect_only_what_is_new():
    """What is imported by now lasts. Each full collection would otherwise walk all of PyTorch and transformers."""
    gc.collect()
    gc.freeze()
    gc.enable()


def pytest_addoption(parser):
    parser.addoption("--on-gpu", action="store_true", help="compile every program for a GPU, real or simulated")
    parser.addoption("--compile-kernels", action="store_true", help="also compile what the simulator runs, for sm_90")


@pytest.fixture(scope="session")
def _simulator(request):
    if torch.cuda.is_available():
        return None
    pytest.importorskip("triton", reason="Triton is only for Linux")
    from gpu.simulator import Simulator

    simulator = Simulator()
    simulator.install(compiles=request.config.getoption("--compile-kernels"))
    return simulator


@pytest.fixture
def gpu(_simulator, monkeypatch):
    """Makes "cuda" work. Gives the simulator, or None on a machine that has a GPU."""
    if _simulator:
        from gpu import simulated_torch

        simulated_torch.install(monkeypatch)
    yield _simulator
    if _simulator:
        faults, _simulator.faults, _simulator.launched = _simulator.faults, [], []
        if faults:
            raise faults[0]


@pytest.fixture
def on_gpu(gpu, monkeypatch):
    """Every program runs on the GPU, as it would if it met a tensor there."""
    finish = Tracer.finish
    monkeypatch.setattr(Tracer, "finish", lambda self, outputs: self.run_on("cuda:0") or finish(self, outputs))
    return gpu


@pytest.fixture(autouse=True)
def _on_the_chosen_device(request):
    if request.config.getoption("--on-gpu"):
        request.getfixturevalue("on_gpu")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def define():
    """`anyshape.define`, with every definition removed after the test."""
    operators = []

    def define_for_this_test(text, **options):
        operators.append(anyshape.define(text, **options))
        return operators[-1]

    yield define_for_this_test
    for operator in operators:
        operator.undefine()


@pytest.fixture
def positives(define):
    """An opaque operator with no shape rule."""
    operator = define("opaque::positives(Tensor x) -> Tensor")
    operator.register("CPU", lambda x: anyshape.tensor(x.numpy()[x.numpy() > 0]))
    return operator


@pytest.fixture
def run_python():
    """Runs source text or a file in a new interpreter, which must end cleanly. Gives what it printed."""

    def run(script, *arguments, threads=None):
        environment = {**os.environ, "ANYSHAPE_NUM_THREADS": str(threads or ""), "OPENBLAS_NUM_THREADS": "1"}
        source = ["-c", textwrap.dedent(script)] if isinstance(script, str) else [script]
        command = [sys.executable, "-X", "faulthandler", *source, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
        assert done.returncode == 0, f"status {done.returncode}\n{done.stdout[-1000:]}\n{done.stderr[-4000:]}"
        return done.stdout.strip()

    return run


@pytest.fixture
def run_after_prelude(run_python):
    """As `run_python`, for source text that uses the names in prelude.py."""
    prelude = Path(__file__).with_name("prelude.py").read_text()
    return lambda script, *args, **options: run_python(prelude + textwrap.dedent(script), *args, **options)


@pytest.fixture
def trace():
    """Gives the graph of a function of anyshape tensors, and the weights that it read."""

    def trace(function, *examples):
        tracer = Tracer()
        with tracer.active():
            result = function(*(tracer.add_input(f"x{i}", x.dtype, x.shape) for i, x in enumerate(examples)))
            return tracer.finish(result if isinstance(result, tuple) else [result]), tracer.weight_sources

    return trace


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
            patch.setattr("anyshape.saved.plan.read_document", None)
            patch.setattr("anyshape.backends.llvm.toolchain._optimised", None)
            return cold, anyshape.load(path)

    return load
