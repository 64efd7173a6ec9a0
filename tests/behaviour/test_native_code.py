"""Functions and objects that are written in C, and memory that NumPy shares."""

import bisect
import contextlib
import decimal
import functools
import heapq
import io
import json
import operator
import queue
import random
import sys
import threading

import numpy as np
import torch
from behaviour.comparing import like_eager
from behaviour.models import rows, thrice


@like_eager
def test_fresh_numpy_written(compile):
    def f(x):
        t = torch.from_numpy(np.zeros(16, "float32"))
        t += x[0]
        return t * 1

    return thrice(compile(f))


@like_eager
def test_fresh_buffer_written(compile):
    def f(x):
        t = torch.frombuffer(bytearray(64), dtype=torch.float32)
        t += x[0]
        return t * 1

    return thrice(compile(f))


@like_eager
def test_fresh_numpy_changed_after(compile):
    def f(x):
        a = np.zeros(16, "float32")
        t = torch.from_numpy(a)
        y = x + t
        a += 1
        return y + t

    return thrice(compile(f))


@like_eager
def test_json_in_try(compile):
    def f(x):
        try:
            s = json.dumps({"n": x.shape[0]})
        except TypeError:
            s = "?"
        return x + len(s), s

    return thrice(compile(f))


@like_eager
def test_decimal_in_try(compile):
    def f(x):
        try:
            s = float(decimal.Decimal(x.shape[0]))
        except Exception:
            s = -1.0
        return x + s

    return thrice(compile(f))


@like_eager
def test_bare_except(compile):
    n = []

    def f(x):
        try:
            print("a", file=out)
            y = x.numpy().sum()
        except BaseException:
            y = 0
            n.append(1)
        finally:
            print("b", file=out)
        return x + y

    out = io.StringIO()
    return thrice(compile(f)), out.getvalue(), n


@like_eager
def test_stdout_write(compile):
    with contextlib.redirect_stdout(io.StringIO()) as o:
        thrice(compile(lambda x: (sys.stdout.write("a"), x + 1)))
    return o.getvalue()


@like_eager
def test_map_print(compile):
    with contextlib.redirect_stdout(io.StringIO()) as o:
        thrice(compile(lambda x: (list(map(print, "ab")), x + 1)))
        p = functools.partial(print, "z")
        thrice(compile(lambda x: (p(), x + 1)))
    return o.getvalue()


@like_eager
def test_partial_random(compile):
    p = functools.partial(random.uniform, 0, 1)
    q = functools.partial(random.random)
    return thrice(compile(lambda x: x * p())), thrice(compile(lambda x: x * q()))


@like_eager
def test_default_rng(compile):
    g = np.random.default_rng(0)
    return thrice(compile(lambda x: x * g.random())), g.random()


@like_eager
def test_unseeded_rng(compile):
    a, b, _c = thrice(compile(lambda x: x * float(np.random.default_rng().random())), torch.ones(1))
    return bool(a == b)


@like_eager
def test_numpy_seeded_to_its_present_state(compile):
    def f(x):
        np.random.seed(3)
        return x * np.random.rand()

    fast = compile(f)
    f(rows())
    r = [fast(rows())]
    np.random.rand()
    r += [fast(rows()), np.random.rand()]
    return r


@like_eager
def test_stringio_lines(compile):
    s = io.StringIO("1\n2\n3\n4\n")

    def f(x):
        for line in s:
            return x * int(line)

    return thrice(compile(f))


@like_eager
def test_heap_state(compile):
    h = [5, 7]
    return thrice(compile(lambda x: x * heapq.heappushpop(h, 9))), h


@like_eager
def test_lists_that_only_native_code_changes(compile):
    heap, ordered, mapped, added, bound, held = ([3] for _ in range(6))
    replace, note, notes = heapq.heapreplace, functools.partial(bound.insert, 0), [held.append]
    functions = (
        lambda x: x * replace(heap, heap[0] + 1),
        lambda x: bisect.insort_left(ordered, 2) or x * len(ordered),
        lambda x: x * len([*map(mapped.append, (1, 2)), *mapped]),
        lambda x: x * len(operator.iadd(added, [1])),
        lambda x: note(1) or x * len(bound),
        lambda x: notes[0](1) or x * len(held),
    )
    return [thrice(compile(function)) for function in functions], heap, ordered, mapped, added, bound, held


@like_eager
def test_queue_put(compile):
    q = queue.Queue()
    s = queue.SimpleQueue()
    thrice(compile(lambda x: q.put(1)))
    thrice(compile(lambda x: s.put(1)))
    return q.qsize(), s.qsize()


@like_eager
def test_np_state_written(compile):
    a = np.zeros(2)

    def f(x):
        a[0] += 1
        return x * float(a[0])

    return thrice(compile(f)), a


@like_eager
def test_torch_generator_state(compile):
    g = torch.Generator().manual_seed(0)
    return thrice(compile(lambda x: x + torch.rand(1, generator=g))), thrice(compile(lambda x: x + g.initial_seed()))


@like_eager
def test_weight_numpy(compile):
    t = torch.ones(2)
    f = compile(lambda x: x * float(t.numpy().sum()))
    x = rows()
    a = f(x)
    t.add_(1)
    return a, f(x)


@like_eager
def test_thread_inside(compile):
    out = []

    def f(x):
        t = threading.Thread(target=lambda: out.append(x * 2))
        t.start()
        t.join()
        return x + 1

    return thrice(compile(f)), out


@like_eager
def test_thread_name(compile):
    f = compile(lambda x: x * len(threading.current_thread().name))
    x = rows()
    r = [f(x)]
    t = threading.Thread(target=lambda: r.append(f(x)), name="ab")
    t.start()
    t.join()
    return r


@like_eager
def test_lock_state(compile):
    held = threading.Lock()
    f = compile(lambda x: x * held.locked())
    x = rows()
    r = f(x)
    held.acquire()
    return r, f(x)
