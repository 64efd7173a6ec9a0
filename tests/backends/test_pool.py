"""The thread pool, each time in a new process, which has no other native threads."""

import os
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")


def test_any_number_of_threads_gives_the_same_bits(run_after_prelude):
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
    counts, digests = zip(*(run_after_prelude(script, threads=threads).split() for threads in (1, 3, 7)), strict=True)
    assert counts == ("1", "3", "7")
    assert len(set(digests)) == 1


def test_a_process_bound_to_one_cpu_starts_no_workers(run_after_prelude):
    script = f"""
        os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
        print(is_right(anyshape.compile(model), 500), native_threads())
    """
    assert run_after_prelude(script) == "True 1"


@pytest.mark.skipif(sys.platform == "linux" and len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("variable", ["OMP_PROC_BIND", "GOMP_CPU_AFFINITY"])
def test_binding_openmps_threads_leaves_the_workers_every_cpu(run_after_prelude, variable):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    script = f"""
        import ctypes, importlib.util, pathlib

        os.sched_setaffinity(0, {cpus})
        os.environ["{variable}"] = "{"true" if variable == "OMP_PROC_BIND" else " ".join(map(str, cpus))}"
        (library,) = pathlib.Path(importlib.util.find_spec("torch").origin).parent.glob("lib/libgomp*")
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)  # As importing PyTorch does.
        assert is_right(anyshape.compile(model), 500)
        print(sorted(sorted(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")))
    """
    assert run_after_prelude(script) == str([cpus[:1], cpus, cpus[1:]])  # The caller, our worker and OpenMP's.


def test_workers_sleep_when_idle_and_wake_for_work(run_after_prelude):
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
    run_after_prelude(script, threads=2)


def test_many_callers_at_once_each_get_their_own_answer(run_after_prelude):
    script = """
        from concurrent.futures import ThreadPoolExecutor

        fast = anyshape.compile(model)
        with ThreadPoolExecutor(8) as callers:
            print(sum(callers.map(lambda rows: is_right(fast, rows), range(600))), len(fast.programs))
    """
    assert run_after_prelude(script, threads=3) == "600 1"


def test_a_child_forked_during_calls_has_a_pool_of_its_own(run_after_prelude):
    script = """
        fast, x = anyshape.compile(model), whole(2000, 96)
        fast(x)
        in_daemon_threads(lambda: fast(x), lambda: fast(x))
        print({status_of_child(lambda: is_right(fast, 500) and native_threads() == 3) for _ in range(10)})
    """
    assert run_after_prelude(script, threads=3) == "{0}"


def test_pytorchs_threads_are_borrowed_and_given_back(run_after_prelude):
    script = """
        import warnings, torch

        def switches(thread):
            status = dict(line.split(":", 1) for line in open(f"/proc/self/task/{thread}/status"))
            return int(status["voluntary_ctxt_switches"])

        @torch.library.custom_op("tests::in_team", mutates_args=())
        def in_team(x: torch.Tensor) -> torch.Tensor:
            return x + libc.omp_in_parallel()

        in_team.register_fake(torch.empty_like)
        warnings.simplefilter("ignore")
        libc, x = importlib.import_module("ctypes").CDLL(None), torch.ones(100, 100)
        torch.set_num_threads(1)
        fast = anyshape.compile(lambda x, at: (in_team(x @ x) @ x)[at], strict=True)
        fast(x, first := torch.tensor([0]))
        workers = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
        libc.omp_set_num_threads(3)
        time.sleep(0.2)
        before, threads = list(map(switches, workers)), native_threads()
        assert all(fast(x, first).eq(10000).all() for _ in range(20))
        assert (list(map(switches, workers)), native_threads()) == (before, threads + 2)
        try:
            fast(x, first + 100)
        except IndexError:
            print(libc.omp_in_parallel())

        big = torch.ones(1 << 20)
        print(status_of_child(lambda: big.add(1).sum() == 1 << 21 and fast(x, first).eq(10000).all()))
        def call_until_done():  # It is no daemon, since PyTorch aborts if one is in an operator when Python exits.
            while not done.is_set():
                fast(x, first)

        done = threading.Event()
        threading.Thread(target=call_until_done).start()
        try:
            for size in 2, 5, 3:
                libc.omp_set_num_threads(size)
                assert all(fast(x * n, first).eq(10000 * n**3).all() for n in range(5))
        finally:
            done.set()
    """
    assert run_after_prelude(script, threads=3).split() == ["0", "0"]


def test_the_interpreter_exits_cleanly_while_daemon_threads_call_and_compile(run_after_prelude):
    script = """
        fast, x = anyshape.compile(model), whole(20_000, 96)
        fast(x)
        in_daemon_threads(lambda: fast(x), lambda: fast(x), lambda: anyshape.compile(model)(x[:3]))
        time.sleep(0.1)
        print("leaving")
    """
    assert run_after_prelude(script, threads=3) == "leaving"
