"""Other threads neither see what a trace stores for a while, nor lose their own changes to it."""

import dataclasses
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import anyshape
from anyshape.capture import other_threads
from anyshape.system import cpython

pytestmark = [
    pytest.mark.filterwarnings("ignore:anyshape (runs|lets)"),
    pytest.mark.skipif(sys.gettrace() is not None, reason="a debugger or a coverage tool has the hook"),
]

X = torch.ones(2)
_starts = []


@torch.library.custom_op("anyshape_tests::meanwhile", mutates_args=())
def meanwhile(x: torch.Tensor) -> torch.Tensor:
    """The first trace stays here until another thread has done its job, or is waiting for the trace."""
    while _starts:
        job = _starts.pop()()
        while not (job.done() or is_waiting()):
            pass
    return x.clone()


meanwhile.register_fake(torch.empty_like)


def is_waiting():
    callers = (x.f_back for x in other_threads._other_frames() if x.f_code is threading.Event.wait.__code__)
    return any(x.f_code is other_threads.Exclusion._wait_if_concerned.__code__ for x in callers)


def beside(job, function, starts_anew=False):
    """Calls the function four times, and returns the result of a job that is done in the middle of its first trace."""
    fast, jobs = anyshape.compile(function), []
    with ThreadPoolExecutor(2) as pool:
        pool.submit(int).result()
        with ThreadPoolExecutor(1) as new:
            _starts.append(lambda: jobs.append((new if starts_anew else pool).submit(job)) or jobs[0])
            fast(X)
            result = jobs[0].result()
        fast(X), fast(X)
        before = fast.eager_calls
        fast(X)
        assert (fast.eager_calls, pool.submit(sys.gettrace).result(), threading.gettrace()) == (before, None, None)
        return result


@pytest.mark.parametrize("starts_anew", [False, True])
def test_the_original_model_never_holds_a_proxy_for_another_thread(starts_anew):
    class Remembering(nn.Module):
        last = torch.zeros(2)

        def forward(self, x, pause=meanwhile):
            previous, self.last = self.last, x + 1
            return pause(previous)

    model = Remembering()
    assert beside(lambda: model(X, torch.clone).tolist(), model, starts_anew) in ([0, 0], [2, 2])


@pytest.mark.parametrize("is_early", [False, True])
def test_an_item_that_another_thread_appends_is_there_once(is_early):
    log = []

    def function(x):
        y = meanwhile(x) if is_early else x
        log.append("own")
        return y if is_early else meanwhile(y)

    beside(lambda alias=log: alias.append("other"), function)
    assert (log.count("own"), log.count("other")) == (4, 1)


@pytest.mark.parametrize("is_early", [False, True])
def test_a_setting_that_the_code_stores_only_sometimes(is_early):
    state, level = SimpleNamespace(limit=1), 1

    def clamp():
        nonlocal level
        if state.limit < 0:
            state.limit = level = 0

    def function(x):
        y = x * state.limit * level
        y = meanwhile(y) if is_early else y
        clamp()
        return y if is_early else meanwhile(y)

    def job():
        nonlocal level
        state.limit = level = 5

    beside(job, function)
    assert (state.limit, level) == (5, 5)


def test_a_store_to_a_new_object_makes_no_thread_wait():
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        limit: int

    class Plain:
        def __init__(self, limit):
            self.limit = limit

    state, waited = SimpleNamespace(limit=1), []

    def job():
        waited.append(not other_threads._active and state.limit == 1)
        state.limit = 5

    beside(job, lambda x: meanwhile(x * Frozen(state.limit).limit * Plain(2).limit))
    assert (state.limit, waited) == (5, [True])


def test_a_thread_that_is_in_the_middle_of_a_function_waits_too():
    state, gate, started = SimpleNamespace(last=torch.zeros(2)), threading.Lock(), threading.Event()

    def job(gate=gate):
        started.set()
        gate.acquire()
        return type(state.last)

    def function(x):
        state.last = x + 1
        return meanwhile(x)

    with ThreadPoolExecutor(1) as pool:
        gate.acquire()
        running = pool.submit(job)
        started.wait()
        _starts.append(lambda: gate.release() or running)
        anyshape.compile(function)(X)
    assert running.result() is torch.Tensor


def test_a_thread_that_holds_the_codes_lock_is_not_made_to_wait():
    state, started, done = SimpleNamespace(count=0, lock=threading.Lock()), threading.Event(), threading.Event()

    def job():
        with state.lock:
            started.set()
            while not fast._variants.obstacles():
                done.wait(0.01)
            state.count += 10

    def function(x):
        with state.lock:
            state.count += 1
        return x + 1

    fast = anyshape.compile(function)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(job)
        started.wait()
        fast(X), running.result()
    assert state.count == 11


def test_a_trace_that_waits_for_the_thread_is_given_up(monkeypatch):
    monkeypatch.setattr(other_threads, "_IDLE_POLLS", 1)
    state = SimpleNamespace(flag=0)

    def function(x):
        state.flag = 1
        return meanwhile(x)

    fast = anyshape.compile(function)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        _starts.append(lambda: ((job := pool.submit(lambda: state.flag)).result(), job)[1])
        fast(X), fast(X)
    assert (state.flag, fast.eager_calls) == (1, 1)


def test_no_thread_waits_once_a_custom_backward_has_been_traced():
    state = SimpleNamespace(seen=0)

    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            state.seen += 1
            return gradient * 2

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        anyshape.compile(lambda x: Counting.apply(x).sum())(torch.ones(2, requires_grad=True)).backward()
        assert (pool.submit(sys.gettrace).result(), threading.gettrace()) == (None, None)
        assert pool.submit(lambda: state.seen).result() == 1


def test_looking_at_a_frame_from_a_hook_leaves_its_variables_alone():
    def hook(frame, *_):
        seen.extend(cpython.ids_in(frame))

    def work(item):
        return item

    seen, item, before = [], object(), sys.gettrace()
    sys.settrace(hook)  # A new thread's first frame meets such a hook while another thread traces.
    try:
        result = work(item)
    finally:
        sys.settrace(before)
    assert result is item and seen == [id(item)]
