"""State that the code reaches by a computed name, through a cache or through an import."""

import copy
import dataclasses
import functools
import types
import warnings
import weakref
from unittest import mock

import torch
from behaviour.comparing import like_eager
from behaviour.models import mlp, raised, rows, thrice
from torch import nn


@like_eager
def test_weak_proxy(compile):
    class C:
        s = 1.0

    c = C()
    p = weakref.proxy(c)
    f = compile(lambda x: x * p.s)
    x = rows()
    a = f(x)
    c.s = 2.0
    return a, f(x)


@like_eager
def test_warn_always(compile):
    f = compile(lambda x: (warnings.warn("w", stacklevel=2), x + 1))
    with warnings.catch_warnings(record=True) as w:
        warnings.simplefilter("always")
        thrice(f)
    return sum(str(x.message) == "w" for x in w)


@like_eager
def test_warn_error_later(compile):
    f = compile(lambda x: (warnings.warn("w", stacklevel=2), x + 1))
    a = f(rows())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="w$")
        return a, raised(f, rows())


@like_eager
def test_method_named_like_a_log(compile):
    class L:
        def __init__(self):
            self.lines = []

        def info(self, t):
            self.lines.append(t)

    held = L()

    def f(x):
        held.info(f"n={x.shape[0]}")
        return x + 1

    f = compile(f)
    return [f(rows(n)) for n in (1, 2, 3)], held.lines


@like_eager
def test_cache_by_size(compile):
    @functools.lru_cache
    def proj(n):
        return torch.randn(n, 4)

    f = compile(lambda x: x.T @ proj(x.shape[0]))
    x, y = rows(3), rows(5)
    return (
        torch.allclose(f(x), x.T @ proj(3), atol=1e-5),
        torch.allclose(f(y), y.T @ proj(5), atol=1e-5),
        torch.allclose(f(x), f(x)),
    )


@like_eager
def test_cache_cleared(compile):
    s = {"a": 1.0}
    get = functools.cache(lambda: s["a"])
    f = compile(lambda x: x * get())
    x = rows()
    r = [f(x)]
    s["a"] = 2.0
    r.append(f(x))
    get.cache_clear()
    return r, f(x)


@like_eager
def test_cache_cleared_inside(compile):
    s = {"a": 1.0}
    get = functools.cache(lambda: s["a"])

    def f(x):
        get.cache_clear()
        return x * get()

    f = compile(f)
    x = rows()
    r = [f(x)]
    s["a"] = 2.0
    return r, f(x)


@like_eager
def test_cached_method_mutable(compile):
    class M(nn.Module):
        @functools.lru_cache(maxsize=4)  # noqa: B019
        def table(self):
            return [1.0]

        def forward(self, x):
            self.table()[0] += 1
            return x * self.table()[0]

    return thrice(compile(M()))


@like_eager
def test_cached_property(compile):
    class M(nn.Linear):
        @functools.cached_property
        def doubled(self):
            return self.weight.detach() * 2

        def forward(self, x):
            return x @ self.doubled.T

    m = M(16, 4)
    f = compile(m)
    r = thrice(f)
    del m.doubled
    return r, f(rows())


@like_eager
def test_default_arg_state(compile):
    def f(x, seen=None):
        if seen is None:
            seen = []
        seen.append(1)
        return x * len(seen)

    return thrice(compile(f))


@like_eager
def test_eval_inside(compile):
    s = {"k": 1}
    f = compile(lambda x: x * eval("k", s))
    x = rows()
    a = f(x)
    s["k"] = 2
    return a, f(x)


@like_eager
def test_module_stored(compile):
    m = types.ModuleType("c")
    m.n = 0

    def f(x):
        m.n += 1
        m.last = x + 1
        return x * m.n

    return thrice(compile(f)), m.n, m.last


@like_eager
def test_match_statement(compile):
    class P:
        __match_args__ = ("a",)

        def __init__(s):
            s.a = 1

    p = P()

    def f(x):
        match p:
            case P(1):
                return x + 1
            case _:
                return x + 2

    f = compile(f)
    x = rows()
    a = f(x)
    p.a = 2
    return a, f(x)


@like_eager
def test_attribute_in_a_format(compile):
    class P:
        zz = 1

    p = P()
    t = "{0.zz}"
    f = compile(lambda x: x * int(t.format(p)))
    x = rows()
    a = f(x)
    p.zz = 2
    return a, f(x)


@like_eager
def test_asdict_and_copy(compile):
    @dataclasses.dataclass
    class C:
        qq: float = 1.0

    c = C()
    f = compile(lambda x: x * sum(dataclasses.asdict(c).values()))
    g = compile(lambda x: x * sum(vars(copy.copy(c)).values()))
    x = rows()
    a = f(x), g(x)
    c.qq = 2.0
    return a, f(x), g(x)


@like_eager
def test_mock_called(compile):
    m = mock.Mock(return_value=2.0)
    return thrice(compile(lambda x: x * m(1))), m.call_count


@like_eager
def test_set_state(compile):
    s = set()

    def f(x):
        k = len(x) in s
        s.add(len(x))
        return x * k

    f = compile(f)
    return [f(rows(n)) for n in (1, 2, 1, 3, 2)], sorted(s)


@like_eager
def test_slot_set_later(compile):
    class A:
        __slots__ = ("v",)

    a = A()
    f = compile(lambda x: x * getattr(a, "v", 1))
    x = rows()
    r = f(x)
    a.v = 3
    return r, f(x)


@like_eager
def test_builtin_shadowed(compile):
    s = {}
    exec("def f(x): return x * abs(-2)", s)
    f = compile(s["f"])
    x = rows()
    r = f(x)
    s["abs"] = lambda v: 7
    return r, f(x)


@like_eager
def test_hook_registered_inside(compile):
    m = mlp()

    def f(x):
        got = []
        h = m[0].register_forward_hook(lambda m, i, o: got.append(o))
        y = m(x)
        h.remove()
        return y, got

    f = compile(f)
    return [f(rows()) for _ in range(10)], len(m[0]._forward_hooks)


@like_eager
def test_module_built_inside(compile):
    class M(nn.Module):
        head = None

        def forward(self, x):
            if not hasattr(self, "held"):
                self.held = nn.Linear(x.shape[1], 2)
            return self.held(x)

    m = M()
    return thrice(compile(m)), m.held.weight


@like_eager
def test_register_buffer_inside(compile):
    class M(nn.Module):
        def forward(self, x):
            if not hasattr(self, "b") or len(self.b) < len(x):
                self.register_buffer("b", torch.arange(len(x))[:, None] * 1.0, persistent=False)
            return x + self.b[: len(x)]

    f = compile(M())
    return [f(rows(n)) for n in (2, 1, 5, 3, 9)]
