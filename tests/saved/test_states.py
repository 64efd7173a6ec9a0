"""Files of functions that keep state in an argument, against the same Python in eager mode."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
import transformers
from archive.documents import edited
from support import assert_close

import anyshape
from anyshape import load
from anyshape.archive import Container
from anyshape.saved.load import LoadedFunction
from anyshape.saved.save import Saver

pytestmark = pytest.mark.skipif("config.getoption('--on-gpu')", reason="a loaded state needs a CPU")


class Cache:
    def __init__(self, rows=2):
        self.keys, self.seen, self.scale = torch.zeros(rows, 0, 4), 0, 1.0


def attend(x, cache):
    cache.keys = torch.cat([cache.keys, x], 1)
    cache.seen, cache.scale = cache.seen + x.shape[1], cache.scale * 0.99
    return (x @ cache.keys.mT).softmax(-1) @ cache.keys * cache.scale + cache.seen


def slide(x, cache):
    whole = torch.cat([cache.keys, x], 1)
    cache.keys = whole[:, -5:]
    return whole.sum(1), cache.keys


def remember(x, cache):
    """It keeps an argument, the tensor that it extends, and a view, and it makes a part on the way."""
    cache.last, cache.before, cache.keys = x, cache.keys, torch.cat([cache.keys, x], 1)
    cache.parts = [{"first": cache.keys[:, 0]}, 3]
    return cache.before.sum(1) + cache.last.sum(1), cache


def fill(x, cache):
    if not cache.seen:
        cache.keys = torch.zeros(2, 200, 4)
    cache.keys[:, cache.seen : cache.seen + x.shape[1]] = x
    cache.seen += x.shape[1]
    return cache.keys.cumsum(1)[:, cache.seen - 1]


def file_of(function, path, make=Cache):
    fast, cache = anyshape.compile(function), make()
    for length in 3, 2, 4, 1:
        fast(torch.randn(2, length, 4), cache)
    anyshape.save(fast, path)
    return path


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with torch.no_grad():
        return file_of(attend, tmp_path_factory.mktemp("states") / "attend.anyshape")


@pytest.fixture(scope="module")
def loaded(path):
    return load(path)


@pytest.mark.parametrize("function", [attend, slide, remember, fill])
def test_a_loaded_state_goes_as_the_object_does(function, tmp_path):
    loaded = load(file_of(function, tmp_path / "f.anyshape"))
    for as_given in torch.Tensor.numpy, torch.Tensor.clone:
        state, cache = loaded.new_state(), Cache()
        for length in [4, *[1] * 8, 30, 2, 1]:
            x = torch.randn(2, length, 4)
            expected, given = function(x.clone(), cache), as_given(x)
            actual = loaded(given, state)
            if function is remember:
                assert actual[1] is state
                actual, expected = actual[0], expected[0]
            assert_close(actual, expected)
            for result in actual if isinstance(actual, tuple) else [actual]:
                assert type(result) is type(given)
                result[...] = given[...] = 7  # Neither is the state's memory.
            assert_close([state["keys"], state["seen"]], [cache.keys, cache.seen])


def test_a_cache_grows_in_place_and_moves_ever_more_rarely(loaded):
    state, x, addresses = loaded.new_state(), np.ones((2, 1, 4), np.float32), []
    for _ in range(1500):
        loaded(x, state)
        addresses.append(state.peek().items[0].array.ctypes.data)
    assert sum(np.diff(addresses) != 0) <= 3 and np.array_equal(state["keys"], np.ones((2, 1500, 4)))


def test_a_state_is_read_set_copied_and_pickled(loaded):
    state, cache, x = loaded.new_state("cache"), Cache(rows=3), torch.randn(3, 2, 4)
    assert list(state) == ["keys", "seen", "scale"]
    state["keys"], state["scale"], cache.scale = np.zeros((3, 0, 4), np.float32), 2, 2.0
    assert_close(loaded(x, cache=state), attend(x, cache))
    for fork in state.copy(), copy.deepcopy(state), pickle.loads(pickle.dumps(state)), state:
        assert_close(loaded(x.tolist(), fork), attend(x, copy.deepcopy(cache)))
    for name, value in ("keys", np.zeros((3, 4), np.float32)), ("keys", np.zeros((3, 0, 4))), ("seen", 0.5):
        with pytest.raises(anyshape.Error, match=f"{name} must"):
            state[name] = value


def test_a_call_that_fails_leaves_the_state_as_it_was(loaded):
    state, cache, x = loaded.new_state(), Cache(), torch.randn(2, 3, 4)
    for _ in range(2):
        for wrong in np.ones((3, 1, 4), np.float32), np.ones((2, 900, 5), np.float32):
            with pytest.raises(anyshape.ShapeError):
                loaded(wrong, state)
        assert_close(loaded(x, state), attend(x, cache))
    with pytest.raises(anyshape.ArgumentError, match=r"(?s)cache must be a state.*new_state"):
        loaded(x, Cache())
    state.take()
    with pytest.raises(anyshape.ArgumentError, match="another call is using this state"):
        loaded(x, state)


def test_a_form_that_was_never_traced_is_an_error(tmp_path):
    fast, x = anyshape.compile(remember), torch.randn(2, 3, 4)
    fast(x, Cache())
    anyshape.save(fast, tmp_path / "f.anyshape")
    loaded = load(tmp_path / "f.anyshape")
    loaded(x, state := loaded.new_state())
    with pytest.raises(anyshape.ArgumentError, match="not saved for what cache holds now"):
        loaded(x, state)


def test_a_decoder_is_saved_with_its_cache(tmp_path):
    sizes = {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    name = "cache" if hasattr(model(torch.ones(1, 1).long()), "cache") else "past_key_values"
    fast, cache = anyshape.compile(model), transformers.DynamicCache()
    for length in 3, 1:
        fast(torch.ones(2, length, dtype=torch.long), **{name: cache})
    anyshape.save(fast, tmp_path / "f.anyshape")
    loaded, cache = load(tmp_path / "f.anyshape"), transformers.DynamicCache()
    state = loaded.new_state()
    for length in 5, 1, 1:
        tokens = torch.randint(32, (3, length))
        result = loaded(tokens.numpy(), **{name: state})
        assert_close(result.logits, model(tokens, **{name: cache}).logits)
    assert result[name] is state


def shared(x, cache):
    cache.parts = [part := [x * 2], part]
    return x


def writes_outside(x, cache):
    cache.seen += 1
    return x.add_(1)


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (shared, lambda: [Cache()], "in several places"),
        (writes_outside, lambda: [Cache()], "also writes to a tensor outside"),
        (lambda x, both: attend(x, both[0]), lambda: [(Cache(), 1)], "keeps state in a part of both"),
        (attend, lambda: [(c := Cache(), setattr(c, "keys", torch.ones(2, 600, 4)))[0]], "which is not kept"),
    ],
)
def test_what_a_state_cannot_hold_is_refused(function, arguments, cause, tmp_path):
    fast = anyshape.compile(function)
    fast(torch.randn(2, 3, 4), *arguments())
    with pytest.raises(anyshape.UnsupportedError, match=cause):
        anyshape.save(fast, tmp_path / "f.anyshape")


def _update(program):
    return program["traces"][0]["updates"]["cache"]["state"]["items"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda document, program: program["traces"][0].pop("updates"),
        lambda document, program: _update(program).update(seen="text"),
        lambda document, program: _update(program).update(keys={"output": 9}),
        lambda document, program: program["traces"][0].update(result={"argument": "x"}),
        lambda document, program: document["states"]["cache"]["state"]["items"].update(keys={"tensor": "none"}),
    ],
)
def test_a_malformed_state_is_refused(path, edit):
    with pytest.raises(anyshape.ArchiveError, match="malformed"):
        load(edited(path, edit))


def test_a_state_of_another_dtype_or_rank_never_reaches_a_program(path):
    loaded = load(edited(path, lambda document, program: _update(program).update(keys=3)))
    loaded(x := np.ones((2, 1, 4), np.float32), state := loaded.new_state())
    with pytest.raises(anyshape.ArgumentError, match="not saved for what cache holds"):
        loaded(x, state)


def test_the_functions_of_a_file_share_weights_and_wait_for_their_first_use():
    layer, x, saver = torch.nn.Linear(128, 128), torch.randn(3, 128), Saver()
    functions = {"": layer, "twice": lambda x: layer(layer(x)), "rows": lambda x: layer.weight[x.argmax(1)]}
    documents = {name: (fast := anyshape.compile(own), fast(x), saver.add(fast))[2] for name, own in functions.items()}
    container = saver.container(documents.pop(""), documents)
    broken = json.dumps(json.loads(container.document) | {"new": 1})
    loaded = LoadedFunction(Container(*container[:2], container.attachments | {"function.broken": broken}))
    assert_close([loaded(x), loaded.function("twice")(x)], [layer(x), functions["twice"](x)])
    assert len(container.tensors) == 2 and len(loaded._weights.results) == 1 and "weight" not in loaded._weights.arrays
    assert_close(loaded.function("rows")(x), functions["rows"](x))  # It needs the weight that was let go.
    assert_close(pickle.loads(pickle.dumps(loaded)).function("twice")(x), functions["twice"](x))
    with pytest.raises(anyshape.ArchiveError, match="has the field 'new'"):
        loaded.function("broken")(x)
