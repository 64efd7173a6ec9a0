"""The start of each script that `run_after_prelude` runs, in a process that has no threads yet."""

import gc, hashlib, importlib, os, signal, sys, threading, time  # noqa: E401, F401, I001  # For the scripts.

import numpy as np

import anyshape  # noqa: F401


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
    signal.alarm(60)  # Ends a deadlock.
    os._exit(0 if job() else 1)
