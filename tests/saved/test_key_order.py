"""A loaded function takes a dict or keywords in any order, unless the code depended on the order."""

from collections import OrderedDict, UserDict
from itertools import permutations

import pytest
import torch
from torch.testing import assert_close

import anyshape

BATCH = {"a": torch.tensor([1.0, 2.0]), "b": torch.tensor([3.0, 5.0]), "c": torch.tensor([7.0, 11.0])}
ORDERS = [dict(items) for items in permutations(BATCH.items())]


@pytest.fixture
def reloaded(tmp_path):
    def reload(function, *calls):
        fast = anyshape.compile(function)
        for call in calls:
            call(fast)
        anyshape.save(fast, tmp_path / "file")
        return anyshape.load(tmp_path / "file")

    return reload


def by_name(a, b, **rest):
    return a * torch.tensor([1.0, 3.0]) - b / rest["c"]


@pytest.mark.parametrize(
    "function",
    [
        lambda d: by_name(**d),
        lambda d: by_name(**{key: value.double() for key, value in d.items()}),
        lambda d: torch.cat([d[key] for key in sorted(d)]),
        lambda d: d["a"] - d["b"] if d["c"].min() > 0 else next(iter(d.values())),
    ],
)
def test_code_that_looks_up_by_name_takes_any_order(function, reloaded):
    loaded = reloaded(lambda d: function(d), lambda f: f(BATCH))
    keywords = reloaded(lambda **d: function(d), lambda f: f(**BATCH))
    for batch in ORDERS:
        assert_close((loaded(batch), keywords(**batch)), (function(batch),) * 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda d: torch.cat(list(d.values())),
        lambda d: list(d.values())[1] * 2,
        lambda d: d["a"] * len("".join(d).partition("c")[0]),
        lambda d: {key: value + 1 for key, value in d.items()},
        lambda d: torch.stack([*d.values()]) if d["c"].min() > 0 else d["a"],
    ],
)
def test_code_that_iterates_takes_only_an_order_that_it_was_traced_in(function, reloaded):
    for wrapped, call in (lambda d: function(d), lambda f, d: f(d)), (lambda **d: function(d), lambda f, d: f(**d)):
        loaded = reloaded(wrapped, *(lambda f, d=batch, call=call: call(f, d) for batch in ORDERS[:2]))
        for batch in ORDERS[:2] * 3:  # The third call takes the fast path.
            assert_close(call(loaded, batch), function(batch))
        with pytest.raises(anyshape.ArgumentError, match=r"must come in the order \['a', "):
            call(loaded, ORDERS[-1])


@pytest.mark.parametrize("kind", [dict, OrderedDict, UserDict])
def test_only_the_dict_that_is_iterated_has_an_order(kind, reloaded):
    def function(x, named, listed, **rest):
        return torch.cat([x, named["b"], *listed.values(), rest["c"]])

    x, first, second = torch.zeros(2), *(kind({key: x.clone() for key, x in BATCH.items()}) for _ in range(2))
    loaded = reloaded(function, lambda f: f(x, first, second, **BATCH))
    assert_close(loaded(listed=BATCH, **ORDERS[3], named=ORDERS[4], x=x), function(x, BATCH, BATCH, **BATCH))
    with pytest.raises(anyshape.ArgumentError, match="the keys of listed must come in the order"):
        loaded(x, BATCH, ORDERS[1], **BATCH)


def test_dicts_that_are_zipped_have_an_order(reloaded):
    def function(first, second):
        return {key: x - y for (key, x), y in zip(first.items(), second.values(), strict=True)}["a"]

    with pytest.raises(anyshape.ArgumentError, match="must come in the order"):
        reloaded(function, lambda f: f(BATCH, BATCH))(BATCH, ORDERS[-1])


def test_a_file_says_nothing_of_an_order_that_does_not_count(reloaded):
    loaded = reloaded(lambda d: by_name(**d), lambda f: f(BATCH))
    assert "ordered" not in loaded.container().document
