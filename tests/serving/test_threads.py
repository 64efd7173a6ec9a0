"""Many threads, from the very first call."""

import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_close
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from transformers import LlamaConfig, LlamaForCausalLM

import anyshape
from anyshape.jit import claims


def together(job, count=6):
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda number: (barrier.wait(), job(number))[1], range(count)))


class Stop:
    """Holds a trace in the middle of the user's code."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def __call__(self, x):
        self.reached.set()
        self.released.wait(60)
        return x * len(x)


def test_first_backwards_at_once_share_one_program_and_its_halves():
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh())
    fast = anyshape.compile(model)

    def differentiate(number):
        for rows in range(number, number + 5):
            leaves = (x := torch.randn(rows, 5, requires_grad=True)), *model.parameters()
            assert_close(*(torch.autograd.grad(each(x).sum(), leaves) for each in (fast, model)))

    together(differentiate)
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


def test_first_generations_at_once_compile_what_one_would():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, initializer_range=0.5, eos_token_id=None, **sizes)).eval()
    fast, prompts = anyshape.compile(model), [torch.randint(50, (1 + n % 2, 2 + n)) for n in range(6)]
    expected = [model.generate(prompt, max_new_tokens=12) for prompt in prompts]
    assert_close(together(lambda number: fast.generate(prompts[number], max_new_tokens=12)), expected)
    assert len(fast.programs) <= 2 and fast.eager_calls == 0  # For the prompt, and for a step.


def test_eager_pytorch_goes_on_beside_a_trace():
    stop, layer, x = Stop(), nn.Linear(3, 3), torch.ones(2, 3)

    def eager():
        torch.manual_seed(1)
        result = layer.double().float()(x) * torch.rand(3)
        with pytest.raises(RuntimeError, match="odd"):
            torch._check(False, lambda: "odd")
        return result, torch.autograd.grad(result.sum(), layer.bias), is_in_torch_dispatch_mode()

    expected = eager()
    with ThreadPoolExecutor(1) as thread:
        traced = thread.submit(anyshape.compile(lambda x: stop(layer(x))), x)
        assert stop.reached.wait(60)
        try:
            assert_close(eager(), expected)
        finally:
            stop.released.set()
        assert_close(traced.result(), layer(x) * 2)


def test_traces_that_overlap_leave_the_process_as_it_was():
    stops, traces = [Stop(), Stop()], []
    with ThreadPoolExecutor(2) as threads:
        for stop in stops:
            traces.append(threads.submit(anyshape.compile(stop), torch.ones(3)))
            assert stop.reached.wait(60)
        for stop, trace in zip(stops, traces, strict=True):  # The first to begin is the first to end.
            stop.released.set()
            assert trace.result().tolist() == [3, 3, 3]
    assert gc.isenabled() and not is_in_torch_dispatch_mode()


def test_bad_calls_on_many_threads_each_get_our_error_and_leave_the_next_call_to_compile():
    model = nn.Sequential(nn.Linear(8, 4), nn.GELU()).requires_grad_(False)
    fast = anyshape.compile(model)

    def fail(width):
        with pytest.raises(anyshape.ShapeError):
            fast(torch.ones(3, width % 7 + 1))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(fail, range(120)))
    assert_close(fast(x := torch.randn(3, 8)), model(x))
    assert (len(fast.programs), fast.eager_calls) == (1, 0)


def test_a_collection_on_a_compilers_thread_may_free_an_object_of_llvms(run_python):
    script = """
        import faulthandler, gc, threading
        import llvmlite.binding as llvm
        import numpy as np
        import anyshape

        contexts, collected = [llvm.create_context() for _ in range(50)], []

        def collect(frame, event, argument):
            if event == "call" and frame.f_code.co_name == "run":
                cycle = [contexts.pop()]
                cycle.append(cycle)
                del cycle
                collected.append(gc.collect())

        faulthandler.dump_traceback_later(60, exit=True)
        threading.setprofile(collect)
        x = np.ones((3, 3), np.float32)
        print(anyshape.compile(lambda x: np.sin(x @ x).sum(0) @ np.exp(x.T))(x).shape, bool(collected))
    """
    assert run_python(script, threads=2).strip() == "(3,) True"


def test_a_call_that_waits_for_a_trace_holds_no_claim_that_the_trace_needs():
    weight, count, x = nn.Parameter(torch.ones(3), requires_grad=False), torch.zeros(()), torch.ones(3)
    fast = anyshape.compile(lambda x: x * weight + count.add_(1))
    fast(x)
    weight.data = torch.full((1,), 2.0)  # The next call retires the variant, for which it needs the lock.
    with ThreadPoolExecutor(1) as threads:
        with fast._family.lock:
            call = threads.submit(fast, x)
            while not (call.done() or any(x.f_code.co_name == "_retire" for x in sys._current_frames().values())):
                time.sleep(0.001)
            assert not (call.done() or claims._held)
        assert_close(call.result(), x * 4)
