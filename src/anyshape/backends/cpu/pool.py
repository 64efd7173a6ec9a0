"""The thread pool.

A region is cut into chunks that any thread may claim, the caller included. The caller waits for chunks and never
for threads, so a worker that is asleep, or was lost in a fork, cannot cause a deadlock. While one caller has the
pool, any other runs its regions alone.
"""

from __future__ import annotations

import ctypes
import os

from anyshape import settings
from anyshape.backends.cpu.ir import Function, Module, Pointer, Value, Variable
from anyshape.backends.cpu.target import Target, current_target
from anyshape.backends.cpu.toolchain import LLVM_LOCK, Library, compile_or_fetch

# A kernel is called as kernel(context, operands, first task, end task, thread number).
KERNEL_PARAMETERS = ("ptr", "ptr", "i64", "i64", "i64")

# Positions in the pool's state, in words. What is written often has a cache line to itself.
_UNCLAIMED, _KERNEL, _CONTEXT, _OPERANDS, _TASKS, _CHUNKS = range(6)
_FINISHED, _SLEEPERS, _BUSY, _MUTEX, _WAKE_UP, _WORDS = 16, 32, 48, 64, 80, 96
_SPINS = 20_000  # Some hundreds of microseconds: longer than the gap between the regions of a program.


class _State:
    """Atomic access to the pool's state from one function."""

    def __init__(self, function: Function) -> None:
        function.module.declare_data("pool_state")
        self.function = function
        self.words = Pointer(function.address_of("pool_state"), "i64")

    def read(self, word: int) -> Value:
        return self.function.emit(f"load atomic i64, {(self.words + word).address} seq_cst, align 8", "i64")

    def change(self, how: str, word: int, amount: Value | int) -> Value:
        text = f"atomicrmw {how} {(self.words + word).address}, {self.function.integer(amount)} seq_cst"
        return self.function.emit(text, "i64")

    def pthread(self, name: str, *words: int) -> None:
        self.function.call(f"pthread_{name}", [self.words + word for word in words], "i32")


def _pause(function: Function, target: Target) -> None:
    if target.is_x86:
        function.call("llvm.x86.sse2.pause", [])
    else:
        function.call("llvm.aarch64.isb", [function.constant(15, "i32")])


def _define_drain(module: Module) -> None:
    function = Function(module, "drain", ["i64"])
    state = _State(function)
    with function.repeat_while(lambda: state.read(_UNCLAIMED) > 0):
        ticket = state.change("sub", _UNCLAIMED, 1)
        with function.when(ticket > 0):  # The region cannot end while this ticket is held.
            kernel, context, operands = (
                (state.words + word).of("ptr").load() for word in (_KERNEL, _CONTEXT, _OPERANDS)
            )
            tasks, chunks = (state.words + _TASKS).load(), (state.words + _CHUNKS).load()
            first, end = tasks * (chunks - ticket) // chunks, tasks * (chunks - ticket + 1) // chunks
            function.call(kernel, [context, operands, first, end, *function.parameters])
            state.change("add", _FINISHED, 1)


def _define_worker(module: Module, target: Target) -> None:
    function = Function(module, "worker", ["i64"], "ptr")
    state = _State(function)
    idle = Variable(function.integer(0))
    with function.repeat_while(lambda: function.constant(True, "i1")):
        with function.when(state.read(_UNCLAIMED) > 0):
            function.call("drain", function.parameters)
            idle.set(0)
        _pause(function, target)
        idle.set(idle.get() + 1)
        with function.when(idle.get() > _SPINS):
            state.pthread("mutex_lock", _MUTEX)
            state.change("add", _SLEEPERS, 1)
            with function.when(state.read(_UNCLAIMED) < 1):  # Read after announcing, so no wake-up is lost.
                state.pthread("cond_wait", _WAKE_UP, _MUTEX)
            state.change("sub", _SLEEPERS, 1)
            state.pthread("mutex_unlock", _MUTEX)
            idle.set(0)


def _define_parallel(module: Module, target: Target) -> None:
    function = Function(module, "parallel", ["ptr", "ptr", "ptr", "i64", "i64"])
    state = _State(function)
    kernel, context, operands, tasks, chunks = function.parameters
    with function.when(chunks > 1), function.when(state.change("xchg", _BUSY, 1).equals(0)):
        for word, value in zip((_KERNEL, _CONTEXT, _OPERANDS, _TASKS, _CHUNKS), function.parameters, strict=True):
            (state.words + word).store(value)
        (state.words + _FINISHED).store(0)
        state.change("xchg", _UNCLAIMED, chunks)
        with function.when(state.read(_SLEEPERS) > 0):
            state.pthread("mutex_lock", _MUTEX)
            state.pthread("mutex_unlock", _MUTEX)
            state.pthread("cond_broadcast", _WAKE_UP)
        function.call("drain", [0])
        waited = Variable(function.integer(0))
        with function.repeat_while(lambda: state.read(_FINISHED) < chunks):
            _pause(function, target)
            waited.set(waited.get() + 1)
            with function.when(waited.get() > _SPINS):  # The worker may be waiting for this very core.
                function.call("sched_yield", [], "i32")
        state.change("xchg", _BUSY, 0)
        function.leave()
    with function.when(tasks > 0):
        function.call(kernel, [context, operands, 0, tasks, 0])


def pool_module(target: Target) -> Module:
    module = Module()
    _define_drain(module)
    _define_worker(module, target)
    _define_parallel(module, target)
    return module


class Pool:
    def __init__(self) -> None:
        self.threads = settings.thread_count()
        self._memory = (ctypes.c_int64 * (_WORDS + 8))()
        self._state = -(-ctypes.addressof(self._memory) // 64) * 64
        self._library = Library(
            compile_or_fetch(pool_module(current_target()), current_target()),
            ["parallel", "worker"],
            {"pool_state": self._state},
        )
        self.parallel = self._library["parallel"]
        # The workers outlive the interpreter, so their code and state must never be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        libc = ctypes.CDLL(None)
        ctypes.memset(self._state, 0, 8 * _WORDS)
        libc.pthread_mutex_init(ctypes.c_void_p(self._state + 8 * _MUTEX), None)
        libc.pthread_cond_init(ctypes.c_void_p(self._state + 8 * _WAKE_UP), None)
        for number in range(1, self.threads):  # One that fails to start only leaves its share to the others.
            handle = ctypes.c_void_p()
            libc.pthread_create(
                ctypes.byref(handle), None, ctypes.c_void_p(self._library["worker"]), ctypes.c_void_p(number)
            )


_pools: list[Pool] = []


def shared_pool() -> Pool:
    """Started by the first compilation."""
    with LLVM_LOCK:
        if not _pools:
            _pools.append(Pool())
        return _pools[0]
