"""Forks, workers, Ctrl-C and the interpreter's end, each in a new process."""

import pytest


def test_a_child_can_call_the_function_that_another_thread_was_compiling(run_after_prelude):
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
    assert run_after_prelude(script, threads=2) == "0"


def test_a_child_forked_during_a_compilation_can_compile(run_after_prelude):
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
    run_after_prelude(script, threads=2)


@pytest.mark.parametrize("where", ["schedule:schedule", "runtime.program:executable_of", "support.interning:_lock"])
def test_a_child_does_not_wait_for_a_thread_that_was_stopped_in_a_compilation(run_after_prelude, where):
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
    assert run_after_prelude(script, where, threads=2) == "0"


@pytest.mark.parametrize("module", ["jit.history", "schedule.fusion", "backends.cpu.launches"])
def test_a_fork_waits_for_the_compiler_to_be_imported(run_after_prelude, module):
    script = """
        class Slowly:
            def find_spec(self, name, *_):
                if name == f"anyshape.{sys.argv[1]}" and os.getpid() == parent:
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
    assert run_after_prelude(script, module, threads=2) == "0"


def test_code_that_forks_while_it_is_traced_goes_on_in_both_processes(run_after_prelude):
    script = """
        parent = os.getpid()
        result = anyshape.compile(lambda x: (os.fork(), x * 2)[1])(np.arange(3.0))
        if os.getpid() != parent:
            os._exit(int(result.sum()))
        print(result.sum(), os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_after_prelude(script, threads=2) == "6.0 6"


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


@pytest.mark.parametrize("step", [15_013, pytest.param(1_009, marks=pytest.mark.slow)])
def test_ctrl_c_at_any_point_of_the_first_compilation_leaves_it_able_to_compile(run_after_prelude, step):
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
    status, interrupts = map(int, run_after_prelude(script, step, threads=2).split())
    assert status == 7 and interrupts > 2, f"status {status} at call {interrupts * step}"


@pytest.mark.slow
def test_the_interpreter_exits_cleanly_while_llvm_runs_on_several_threads(run_after_prelude):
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
        run_after_prelude(script, delay, threads=4)


def test_a_process_that_blocks_pytorch_saves_and_loads(run_after_prelude, tmp_path):
    script = """
        sys.modules["torch"] = sys.modules["transformers"] = None
        assert is_right(fast := anyshape.compile(model), 3)
        anyshape.save(fast, sys.argv[1])
        print(is_right(anyshape.load(sys.argv[1]), 5))
    """
    assert run_after_prelude(script, str(tmp_path / "model.anyshape")) == "True"
