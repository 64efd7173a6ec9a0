"""The thread pool.

A region is cut into chunks. Each thread, the caller included, starts on its own run of them, so that it meets the rows
that it wrote and the weights that it prefetched; then it helps others. The caller waits for chunks and never for
threads, so a worker that is asleep, or was lost in a fork, cannot cause a deadlock. While one caller has the pool, any
other runs its regions alone.

If the process has an OpenMP runtime, the main thread borrows its team from a program's first region to its end. Those
threads take the places of the first workers, which sleep meanwhile.
"""

from __future__ import annotations

import ctypes
import os
import threading
from functools import cache

from anyshape import settings
from anyshape.backends.cpu.openmp import end_team_before_forks, find_openmp
from anyshape.backends.llvm.ir import Function, Module, Pointer, Value, Variable
from anyshape.backends.llvm.target import Target, current_target
from anyshape.backends.llvm.toolchain import COMPILING, Library, compile_or_fetch

# A kernel is called as kernel(context, operands, first task, end task, thread number).
KERNEL_PARAMETERS = ("ptr", "ptr", "i64", "i64", "i64")

_EXPORTS = "parallel", "return_team"

# Positions in the pool's state, in words. What is written often has a cache line to itself.
_KERNEL, _CONTEXT, _OPERANDS, _TASKS, _CHUNKS, _THREADS = range(6)
_MAIN_THREAD, _OPENMP_THREADS, _OPENMP_START, _OPENMP_END = range(16, 20)
_FINISHED, _SLEEPERS, _BUSY, _MUTEX, _WAKE_UP, _BORROWED, _ARRIVED, _UNCLAIMED = range(32, 160, 16)
_WORDS_FOR_THREAD = 16  # From _UNCLAIMED on, each thread has a count of its chunks,
_IN_USE = 8  # and after so many words, a flag that keeps a worker and a borrowed thread from using one scratch.
_RUNS_TRIED_BY_WORKER = 4
_SPINS = 20_000  # Some hundreds of microseconds: longer than the gap between the regions of a program.


class _State:
    """Atomic access to the pool's state from one function."""

    def __init__(self, function: Function) -> None:
        function.module.declare_data("pool_state")
        self.function = function
        self.words = Pointer(function.address_of("pool_state"), "i64")

    def read(self, word: Value | int) -> Value:
        return self.function.emit(f"load atomic i64, {(self.words + word).address} seq_cst, align 8", "i64")

    def change(self, how: str, word: Value | int, amount: Value | int) -> Value:
        text = f"atomicrmw {how} {(self.words + word).address}, {self.function.integer(amount)} seq_cst"
        return self.function.emit(text, "i64")

    def is_main_thread(self) -> Value:
        return self.function.call("pthread_self", [], "i64").equals(self.read(_MAIN_THREAD))

    def call(self, word: int, *arguments: Value, returns: str = "void") -> Value:
        return self.function.call((self.words + word).of("ptr").load(), arguments, returns)

    def pthread(self, name: str, *words: int) -> None:
        self.function.call(f"pthread_{name}", [self.words + word for word in words], "i32")


def _pause(function: Function, target: Target) -> None:
    if target.is_x86:
        function.call("llvm.x86.sse2.pause", [])
    else:
        function.call("llvm.aarch64.isb", [function.constant(15, "i32")])


def _unclaimed_of(thread: Value) -> Value:
    return thread * _WORDS_FOR_THREAD + _UNCLAIMED


def _define_drain(module: Module) -> None:
    function = Function(module, "drain", ["i64", "i64"])
    state, (thread, runs) = _State(function), function.parameters
    threads = (state.words + _THREADS).load()
    with function.loop(thread, thread + runs.at_most(threads)) as position:
        owner, finished = (position < threads).select(position, position - threads), Variable(function.integer(0))
        with function.repeat_while(lambda: state.read(_unclaimed_of(owner)) > 0):
            ticket = state.change("sub", _unclaimed_of(owner), 1)
            with function.when(ticket > 0):  # The region cannot end until this chunk is counted as finished.
                kernel, context, operands = (
                    (state.words + word).of("ptr").load() for word in (_KERNEL, _CONTEXT, _OPERANDS)
                )
                tasks, chunks = (state.words + _TASKS).load(), (state.words + _CHUNKS).load()
                chunk = chunks * (owner + 1) // threads - ticket
                first, end = tasks * chunk // chunks, tasks * (chunk + 1) // chunks
                function.call(kernel, [context, operands, first, end, thread])
                finished.set(finished.get() + 1)
        with function.when(finished.get() > 0):
            state.change("add", _FINISHED, finished.get())


def _help_or_pause(state: _State, thread: Value, idle: Variable, target: Target) -> None:
    function, unclaimed = state.function, _unclaimed_of(thread)
    with (
        function.when(state.read(unclaimed) > 0),
        function.when(state.change("xchg", unclaimed + _IN_USE, 1).equals(0)),
    ):
        function.call("drain", [thread, _RUNS_TRIED_BY_WORKER])
        state.change("xchg", unclaimed + _IN_USE, 0)
        idle.set(0)
    _pause(function, target)
    idle.set(idle.get() + 1)


def _define_worker(module: Module, target: Target) -> None:
    function = Function(module, "worker", ["i64"], "ptr")
    state, (thread,), idle = _State(function), function.parameters, Variable(function.integer(0))
    with function.repeat_while(lambda: function.constant(True, "i1")):
        with function.when((state.read(_BORROWED) > thread - 1) | (idle.get() > _SPINS)):
            state.pthread("mutex_lock", _MUTEX)
            state.change("add", _SLEEPERS, 1)
            # These are read after announcing, so no wake-up is lost.
            with function.repeat_while(lambda: state.read(_BORROWED) > thread - 1):
                state.pthread("cond_wait", _WAKE_UP, _MUTEX)
            with function.when(state.read(_unclaimed_of(thread)) < 1):
                state.pthread("cond_wait", _WAKE_UP, _MUTEX)
            state.change("sub", _SLEEPERS, 1)
            state.pthread("mutex_unlock", _MUTEX)
            idle.set(0)
        _help_or_pause(state, thread, idle, target)


def _define_borrowed_worker(module: Module, target: Target) -> None:
    function = Function(module, "borrowed_worker", ["ptr"])
    state, idle = _State(function), Variable(function.integer(0))
    thread = state.change("add", _ARRIVED, 1) + 1
    with function.repeat_while(lambda: state.read(_BORROWED) > thread - 1):
        _help_or_pause(state, thread, idle, target)
        with function.when(idle.get() > _SPINS):  # The caller may be waiting for this very core.
            function.call("sched_yield", [], "i32")


def _borrow_team(state: _State, threads: Value) -> None:
    """The team keeps its size, since the runtime would end and start threads to change it."""
    function = state.function
    with function.when(state.read(_BORROWED).equals(0) & state.is_main_thread()):
        size = state.call(_OPENMP_THREADS, returns="i32")
        with function.when(size > 1):
            state.change("xchg", _ARRIVED, 0)
            state.change("xchg", _BORROWED, size.cast("zext", "i64").at_most(threads) - 1)
            state.call(_OPENMP_START, function.address_of("borrowed_worker"), function.constant(0, "ptr"), size)


def _define_return_team(module: Module) -> None:
    function = Function(module, "return_team", [])
    state = _State(function)
    with function.when(state.read(_BORROWED) > 0), function.when(state.is_main_thread()):
        state.change("xchg", _BORROWED, 0)
        state.call(_OPENMP_END)


def _define_parallel(module: Module, target: Target) -> None:
    function = Function(module, "parallel", ["ptr", "ptr", "ptr", "i64", "i64"])
    state = _State(function)
    kernel, context, operands, tasks, chunks = function.parameters
    with function.when(chunks > 1), function.when(state.change("xchg", _BUSY, 1).equals(0)):
        for word, value in zip((_KERNEL, _CONTEXT, _OPERANDS, _TASKS, _CHUNKS), function.parameters, strict=True):
            (state.words + word).store(value)
        (state.words + _FINISHED).store(0)
        threads = (state.words + _THREADS).load()
        function.do("fence release")
        with function.loop(0, threads) as thread:
            count = chunks * (thread + 1) // threads - chunks * thread // threads
            function.do(f"store atomic {count}, {(state.words + _unclaimed_of(thread)).address} monotonic, align 8")
        function.do("fence seq_cst")
        _borrow_team(state, threads)
        with function.when(state.read(_SLEEPERS) > state.read(_BORROWED)):
            state.pthread("mutex_lock", _MUTEX)
            state.pthread("mutex_unlock", _MUTEX)
            state.pthread("cond_broadcast", _WAKE_UP)
        function.call("drain", [0, threads])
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
    _define_borrowed_worker(module, target)
    _define_return_team(module)
    _define_parallel(module, target)
    for function in module.functions.values():
        function.optimised_up_to = 0  # They wait on atomics, and optimising them would delay every first call.
    return module


class Pool:
    def __init__(self) -> None:
        self.threads = settings.thread_count()
        self._memory = (ctypes.c_int64 * (_UNCLAIMED + _WORDS_FOR_THREAD * self.threads + 8))()
        self._state = -(-ctypes.addressof(self._memory) // 64) * 64
        code = compile_or_fetch(pool_module(current_target()), current_target())
        self._library = Library(code, [*_EXPORTS, "worker"], {"pool_state": self._state})
        # The workers outlive the interpreter, so their code and state must never be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def exports(self) -> dict[str, int]:
        """Returns the functions that programs call. A program calls `return_team` before any other code runs."""
        words = (ctypes.c_uint64 * (_OPENMP_END + 1)).from_address(self._state)
        with COMPILING:
            if self.threads > 1 and not words[_MAIN_THREAD] and (openmp := find_openmp()):
                end_team_before_forks()
                words[_OPENMP_THREADS], words[_OPENMP_START], words[_OPENMP_END] = openmp
                words[_MAIN_THREAD] = threading.main_thread().ident or 0
        return {name: self._library[name] for name in _EXPORTS}

    def _start(self) -> None:
        libc = ctypes.CDLL(None)
        ctypes.memset(self._memory, 0, ctypes.sizeof(self._memory))
        ctypes.c_int64.from_address(self._state + 8 * _THREADS).value = self.threads
        libc.pthread_mutex_init(ctypes.c_void_p(self._state + 8 * _MUTEX), None)
        libc.pthread_cond_init(ctypes.c_void_p(self._state + 8 * _WAKE_UP), None)
        cpus = sum(1 << cpu for cpu in settings.allowed_cpus())
        mask = cpus.to_bytes(-(-cpus.bit_length() // 64) * 8, "little")
        for number in range(1, self.threads):  # One that fails to start only leaves its share to the others.
            handle, worker = ctypes.c_void_p(), ctypes.c_void_p(self._library["worker"])
            if not libc.pthread_create(ctypes.byref(handle), None, worker, ctypes.c_void_p(number)) and mask:
                libc.pthread_setaffinity_np(handle, ctypes.c_size_t(len(mask)), mask)  # Its creator may be bound.


_pool = cache(Pool)


def shared_pool() -> Pool:
    """Returns the process's thread pool, which the first compilation starts."""
    with COMPILING:
        return _pool()
