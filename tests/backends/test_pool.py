"""The thread pool, each time in a new process, which has no other native threads."""

import os
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")

PRELUDE = """
import hashlib, importlib, os, signal, sys, threading, time
import numpy as np
import anyshape

def native_threads():
    return len(os.listdir("/proc/self/task"))

def whole(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)

weight = whole(96, 200)

def model(x):
    return np.maximum(x @ weight, 0).sum(1) + x.max(1)

def is_right(fast, rows):
    x = whole(rows, 96)
    return np.array_equal(fast(x), model(x))

def in_daemon_threads(*jobs):
    def repeat(job):
        while True:
            job()
    for job in jobs:
        threading.Thread(target=repeat, args=[job], daemon=True).start()

def status_of_child(job):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.alarm(30)  # Ends a deadlock.
    os._exit(0 if job() else 1)
"""


@pytest.fixture
def run(run_python):
    return lambda script, **options: run_python(PRELUDE + textwrap.dedent(script), **options)


def test_any_number_of_threads_gives_the_same_bits(run):
    script = """
        def block(x):
            attended = anyshape.scaled_dot_product_attention(x, x, x, is_causal=True)
            return attended, (x @ x.transpose(1, 2)).softmax(-1), x.sum(), x.sum(1)

        fast, digest = anyshape.compile(block), hashlib.sha256()
        for shape in (3, 211, 40), (1, 700, 9), (1, 1, 1):
            for result in fast(anyshape.tensor(np.random.default_rng(0).standard_normal(shape, np.float32))):
                digest.update(np.asarray(result).tobytes())
        print(native_threads(), digest.hexdigest())
    """
    counts, digests = zip(*(run(script, threads=threads).split() for threads in (1, 3, 7)), strict=True)
    assert counts == ("1", "3", "7")
    assert len(set(digests)) == 1


def test_a_process_bound_to_one_cpu_starts_no_workers(run):
    script = f"""
        os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
        print(is_right(anyshape.compile(model), 500), native_threads())
    """
    assert run(script) == "True 1"


def test_workers_sleep_when_idle_and_wake_for_work(run):
    script = """
        def switches_once_asleep(worker):
            for _ in range(3000):
                status = dict(line.split(":", 1) for line in open(f"/proc/self/task/{worker}/status"))
                if "sleeping" in status["State"]:
                    return int(status["voluntary_ctxt_switches"])
                time.sleep(0.01)
            sys.exit("the worker never slept")

        fast = anyshape.compile(model)
        assert is_right(fast, 500)
        (worker,) = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
        before = switches_once_asleep(worker)
        assert is_right(fast, 500)
        assert switches_once_asleep(worker) > before
    """
    run(script, threads=2)


def test_many_callers_at_once_each_get_their_own_answer(run):
    script = """
        from concurrent.futures import ThreadPoolExecutor

        fast = anyshape.compile(model)
        with ThreadPoolExecutor(8) as callers:
            print(sum(callers.map(lambda rows: is_right(fast, rows), range(600))), len(fast.programs))
    """
    assert run(script, threads=3) == "600 1"


def test_a_child_forked_during_calls_has_a_pool_of_its_own(run):
    script = """
        fast, x = anyshape.compile(model), whole(2000, 96)
        fast(x)
        in_daemon_threads(lambda: fast(x), lambda: fast(x))
        print({status_of_child(lambda: is_right(fast, 500) and native_threads() == 3) for _ in range(10)})
    """
    assert run(script, threads=3) == "{0}"


def test_a_child_forked_during_a_compilation_can_compile(run):
    script = """
        import llvmlite.binding as llvm

        def announce(text, context, parse=llvm.parse_assembly):
            compiling.set()
            return parse(text, context)

        compiling, llvm.parse_assembly = threading.Event(), announce
        in_daemon_threads(lambda: is_right(anyshape.compile(model), 5))
        for _ in range(4):  # The first compilation is that of the pool itself.
            assert compiling.wait(60)
            assert status_of_child(lambda: is_right(anyshape.compile(model), 500)) == 0
            compiling.clear()
    """
    run(script, threads=2)


def test_the_interpreter_exits_cleanly_while_daemon_threads_call_and_compile(run):
    script = """
        fast, x = anyshape.compile(model), whole(20_000, 96)
        fast(x)
        in_daemon_threads(lambda: fast(x), lambda: fast(x), lambda: anyshape.compile(model)(x[:3]))
        time.sleep(0.1)
        print("leaving")
    """
    assert run(script, threads=3) == "leaving"


@pytest.mark.parametrize("where", ["schedule:schedule", "runtime.program:executable_of", "interning:_lock"])
def test_a_child_does_not_wait_for_a_thread_that_was_stopped_in_a_compilation(run, where):
    script = """
        module, name = sys.argv[1].split(":")
        module = importlib.import_module(f"anyshape.{module}")
        original, stopped, parent = getattr(module, name), threading.Event(), os.getpid()

        def stop(*args, **options):
            if os.getpid() != parent or options:
                return original(*args, **options)
            stopped.set()
            time.sleep(300)

        def hold():
            with original:
                stop()

        if name != "_lock":
            setattr(module, name, stop)
        in_daemon_threads(hold if name == "_lock" else lambda: is_right(anyshape.compile(model), 5))
        stopped.wait()
        print(status_of_child(lambda: is_right(anyshape.compile(model), 500)))
    """
    assert run(script.replace("sys.argv[1]", repr(where)), threads=2) == "0"


@pytest.mark.parametrize("module", ["jit.history", "schedule.fusion", "backends.cpu.launches"])
def test_a_fork_waits_for_the_compiler_to_be_imported(run, module):
    script = """
        class Slowly:
            def find_spec(self, name, *_):
                if name == "anyshape.MODULE" and os.getpid() == parent:
                    threading.Timer(0.2, forked.set).start()
                    sys.settrace(lambda frame, *_: pause() if frame.f_globals["__name__"] == name else None)

        def pause():
            sys.settrace(None)
            started.set()
            forked.wait()

        parent, started, forked = os.getpid(), threading.Event(), threading.Event()
        sys.meta_path.insert(0, Slowly())
        in_daemon_threads(lambda: is_right(anyshape.compile(model), 5))
        assert started.wait(60)
        print(status_of_child(lambda: is_right(anyshape.compile(model), 500)))
    """
    assert run(script.replace("MODULE", module), threads=2) == "0"
