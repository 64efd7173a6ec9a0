"""Forks, workers, Ctrl-C and the interpreter's end, each in a new process."""

import textwrap

import pytest

PRELUDE = """
import gc, os, signal, sys, threading, time
import numpy as np
import anyshape

def status_of_child(job):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.alarm(60)  # Ends a deadlock.
    os._exit(0 if job() else 1)
"""


@pytest.fixture
def run(run_python):
    return lambda script, *arguments, **options: run_python(PRELUDE + textwrap.dedent(script), *arguments, **options)


def test_a_child_can_call_the_function_that_another_thread_was_compiling(run):
    script = """
        parent, tracing = os.getpid(), threading.Event()

        @anyshape.compile
        def double(x):
            if os.getpid() == parent:
                tracing.set()
                time.sleep(300)
            return x * 2

        threading.Thread(target=double, args=[np.ones(2)], daemon=True).start()
        tracing.wait()
        print(status_of_child(lambda: double(np.arange(3.0)).tolist() == [0, 2, 4] and gc.isenabled()))
    """
    assert run(script, threads=2) == "0"


def test_code_that_forks_while_it_is_traced_goes_on_in_both_processes(run):
    script = """
        parent = os.getpid()
        result = anyshape.compile(lambda x: (os.fork(), x * 2)[1])(np.arange(3.0))
        if os.getpid() != parent:
            os._exit(int(result.sum()))
        print(result.sum(), os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run(script, threads=2) == "6.0 6"


WORKERS = """
import sys, torch, anyshape
from torch.utils.data import DataLoader

class Embedded(torch.utils.data.Dataset):
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 6

    @torch.no_grad()
    def __getitem__(self, rows):
        return self.model(torch.arange(400.0 * rows).view(-1, 4).sin())

if __name__ == "__main__":
    model = torch.nn.Linear(4, 300)
    data = Embedded(anyshape.compile(model))
    for _ in "before its first call", "and after":
        loader = DataLoader(data, None, num_workers=2, multiprocessing_context=sys.argv[1], timeout=200)
        torch.testing.assert_close(list(loader), [Embedded(model)[rows] for rows in range(6)])
        data[2]
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_workers_of_a_data_loader_call_a_compiled_module(run_python, tmp_path, method):
    (script := tmp_path / "workers.py").write_text(WORKERS)
    run_python(script, method, threads=2)


@pytest.mark.parametrize("step", [30_011, pytest.param(1_009, marks=pytest.mark.slow)])
def test_ctrl_c_at_any_point_of_the_first_compilation_leaves_it_able_to_compile(run, step):
    script = """
        from itertools import count

        weight = np.arange(12.0).reshape(4, 3)
        model, x = lambda x: np.maximum(x @ weight, len(x)).sum(0), np.ones((5, 4))

        def survives_interrupt_at(moment):
            def interrupt(frame, event, _):
                # Python drops what a finaliser raises, and no code can guard the start of its own clean-up.
                if event == "call" and next(calls) >= moment and frame.f_code.co_name not in ("__del__", "__exit__"):
                    raise KeyboardInterrupt

            calls = count()
            try:
                sys.setprofile(interrupt)
                fast(x)
                os._exit(7)  # The moment is past the end.
            except KeyboardInterrupt:
                sys.setprofile(None)
            return gc.isenabled() and np.array_equal(fast(x), model(x)) and not fast.eager_calls

        fast = anyshape.compile(model)
        for number in count(1):
            if status := status_of_child(lambda: survives_interrupt_at(number * int(sys.argv[1]))):
                print(status, number)
                break
    """
    status, interrupts = map(int, run(script, step, threads=2).split())
    assert status == 7 and interrupts > 2, f"status {status} at call {interrupts * step}"


@pytest.mark.slow
def test_the_interpreter_exits_cleanly_while_llvm_runs_on_several_threads(run):
    script = """
        def long(x):
            for step in range(60):
                x = np.tanh(x * step).cumsum(0) / np.exp(x).sum(step % 2, keepdims=True) ** step
            return x

        threading.Thread(target=anyshape.compile(long), args=[np.ones((3, 3))], daemon=True).start()
        while not any(thread.name == "anyshape compiler" for thread in threading.enumerate()):
            time.sleep(0.001)
        time.sleep(float(sys.argv[1]))
    """
    for delay in 0, 0.01, 0.03, 0.1:
        run(script, delay, threads=4)
