"""Every way to change a weight between two calls. The weights are too large to be compared whole at each call."""

import copy
import ctypes
import io
import pickle
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from behaviour.comparing import like_eager
from torch import nn
from torch.testing import assert_close

import anyshape
from anyshape.frontends import native_weights
from anyshape.frontends.torch import private, storages, weight_guards, write_marks
from anyshape.runtime.weights import Prepacked

WIDTH = 48
X = torch.linspace(-1, 1, 3 * WIDTH).reshape(3, WIDTH)


def linear():
    return nn.Linear(WIDTH, WIDTH).requires_grad_(False)


def assert_follows(fast, model, write):
    """The write is made twice, since the second meets the marks that were set after the first."""
    with torch.no_grad():
        for _ in range(2):
            before = fast(X)
            fast(X)
            write()
            after = fast(X)
            assert_close(after, model(X))
            assert not torch.equal(after, before)
    assert fast.eager_calls == 0


@pytest.fixture
def work(monkeypatch):
    """Lists each prepacking, and each hash of a weight."""
    done = []

    def count(owner, name, label):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: done.append(label) or original(*args))

    count(Prepacked, "__init__", "prepack")
    count(weight_guards, "digest_of_memory", "hash")
    count(native_weights, "digest_of_memory", "hash")
    return done


def work_of_a_call(fast, work, x=X):
    work.clear()
    with torch.no_grad():
        fast(x)
    return work.copy()


def owned(folder):
    return linear()


def with_weights(state):
    model = linear()
    model.load_state_dict(state, assign=True)
    return model


def from_safetensors(folder):
    safetensors.torch.save_file(linear().state_dict(), folder / "weights")
    return with_weights(safetensors.torch.load_file(folder / "weights"))


def mapped_by_torch(folder):
    torch.save(linear().state_dict(), folder / "weights")
    return with_weights(torch.load(folder / "weights", mmap=True))


def transposed(folder):
    model = linear()
    model.weight.data = model.weight.data.t()
    return model


def skip_if_read_live(make):
    if not storages.fields().hook and make in (from_safetensors, mapped_by_torch):
        pytest.skip("this release of PyTorch cannot mark a mapped file")


MODELS = [owned, from_safetensors, mapped_by_torch, transposed]
ALIASES = {
    "data": lambda weight: weight.data,
    "view": lambda weight: weight.data[2:],
    "numpy": lambda weight: weight.detach().numpy(),
    "from_numpy": lambda weight: torch.from_numpy(weight.numpy()),
    "dlpack": lambda weight: np.from_dlpack(weight),
    "dlpack of an alias": lambda weight: torch.from_dlpack(weight.data),
    "anyshape": lambda weight: anyshape.from_dlpack(weight.data),
}


@pytest.mark.parametrize(
    ("make", "when"),
    [(owned, "before"), (from_safetensors, "before"), (mapped_by_torch, "each time"), (transposed, "after")],
)
def test_a_write_to_one_element_through_an_alias_is_seen(make, when, tmp_path):
    for alias_of in ALIASES.values():
        (folder := tmp_path / str(id(alias_of))).mkdir()
        model = make(folder)
        held = [alias_of(model.weight)] if when == "before" else []
        fast = anyshape.compile(model)
        with torch.no_grad():
            fast(X)
        held += [alias_of(model.weight)] if when == "after" else []

        def write(held=held, model=model, alias_of=alias_of):
            (held[0] if held else alias_of(model.weight))[5, 7] += 1

        assert_follows(fast, model, write)


@pytest.mark.parametrize("make", [owned, from_safetensors])
def test_a_search_for_holders_takes_no_export_for_a_plain_tensor(make, tmp_path, work):
    skip_if_read_live(make)
    models = {}
    for name in ALIASES:
        (tmp_path / name).mkdir()
        models[name] = make(tmp_path / name)
    held = {name: ALIASES[name](model.weight) for name, model in models.items()}
    compiled = {name: anyshape.compile(model) for name, model in models.items()}
    for fast in compiled.values():
        work_of_a_call(fast, work)
    write_marks.search.note_cost(float("inf"))
    for name, fast in compiled.items():
        work_of_a_call(fast, work)
        assert work_of_a_call(fast, work) == ([] if name in ("data", "view") else ["hash"]), name
        held[name][5, 7] += 1
        assert_close(fast(X), models[name](X))


def fused_step(model):
    model.weight.grad = torch.zeros(WIDTH, WIDTH)
    model.weight.grad[5, 7] = 1
    torch.optim.SGD([model.weight], lr=1, fused=True).step()


WRITES = {
    "fused optimiser": fused_step,
    "assignment": lambda model: setattr(model.weight, "data", torch.randn(WIDTH, WIDTH)),
    "transposition": lambda model: setattr(model.weight, "data", model.weight.data.t()),
    "set_": lambda model: model.weight.set_(torch.randn(WIDTH, WIDTH)),
    "swap": lambda model: torch.utils.swap_tensors(model.weight, linear().weight),
    "storage": lambda model: model.weight.untyped_storage().copy_(linear().weight.untyped_storage()),
    "pointer": lambda model: ctypes.memmove(model.weight.data_ptr() + 400, torch.randn(1).numpy().tobytes(), 4),
    "out": lambda model: torch.add(model.weight[5], 1, out=model.weight.data[5]),
    "compiled code": lambda model: anyshape.compile(lambda w: w[5].add_(1).sum())(model.weight.data),
    "shared afterwards": lambda model: model.share_memory().weight.data[5].add_(1),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_other_writes_are_seen(write):
    model = linear()
    assert_follows(anyshape.compile(model), model, lambda: write(model))


def test_releases_without_a_hook_use_a_lazy_clone(monkeypatch, work):
    older = storages.fields()._replace(hook=None, has_hook=None)
    monkeypatch.setattr(storages, "fields", lambda: older)
    monkeypatch.setattr(private, "const_data_ptr", None)
    model = linear()
    fast = anyshape.compile(model)
    assert_follows(fast, model, lambda: model.weight.data[5].add_(1))
    assert work_of_a_call(fast, work) == []


def test_weights_are_hashed_if_the_fields_of_storages_are_unknown(monkeypatch):
    model = linear()
    fast = anyshape.compile(model)
    fast(X)
    monkeypatch.setattr(storages, "fields", lambda: None)
    assert_follows(fast, model, lambda: model.weight.data[5].add_(1))


def test_a_shared_mapping_is_read_at_each_call(tmp_path):
    torch.randn(WIDTH, WIDTH).numpy().tofile(path := tmp_path / "weights")
    whole, model = torch.UntypedStorage.from_file(str(path), True, 4 * WIDTH**2), linear()
    model.weight.set_(whole[:], 0, (WIDTH, WIDTH))
    other = np.memmap(path, np.float32)
    assert_follows(anyshape.compile(model), model, lambda: other.__setitem__(77, other[77] + 1))


def test_one_function_does_not_hide_a_write_from_another():
    model = linear()
    first, second = anyshape.compile(model), anyshape.compile(model)
    assert_follows(second, model, lambda: (first(X), model.weight.data[5].add_(1), first(X), first(X)))


def test_calls_beside_a_writing_thread_end_with_its_last_write():
    model = linear()
    fast = anyshape.compile(model)
    fast(X)
    for _ in range(2):
        writer = threading.Thread(target=lambda: [model.weight.data[5].uniform_(-0.1, 0.1) for _ in range(60)])
        writer.start()
        while writer.is_alive():
            fast(X)
        assert_close(fast(X), model(X))


@pytest.mark.parametrize("make", MODELS)
def test_reading_a_model_costs_no_prepacking(make, tmp_path, work):
    skip_if_read_live(make)
    model = make(tmp_path)
    fast, total = anyshape.compile(model), anyshape.compile(torch.sum)
    work_of_a_call(fast, work)
    assert fast.programs[0].prepacking.nodes
    held = model.state_dict(), model(X)
    assert work_of_a_call(fast, work) == [] and held
    del held
    reads = [copy.deepcopy, pickle.dumps, lambda own: torch.save(own, io.BytesIO()), lambda own: own.weight.numpy()]
    for read in *reads, lambda own: (total(own.weight), total(own.weight)):
        read(model)
        assert "prepack" not in work_of_a_call(fast, work)
        assert work_of_a_call(fast, work) == []
    assert_close(pickle.loads(pickle.dumps(model))(X), fast(X))


def test_a_finished_backward_leaves_weights_marked(work):
    model = nn.Linear(WIDTH, WIDTH)
    (loss := model(X).sum()).backward()
    fast = anyshape.compile(model)
    with torch.inference_mode():
        fast(X)
        assert work_of_a_call(fast, work) == [] and loss.grad_fn


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_search_tells_what_autograd_saved_from_an_export(is_exported, work):
    weight = nn.Parameter(torch.randn(WIDTH, WIDTH))
    result = nn.functional.linear(X.clone().requires_grad_(), weight) @ weight
    exported = torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight)) if is_exported else None
    fast = anyshape.compile(lambda x: x @ weight)
    work_of_a_call(fast, work)
    write_marks.search.note_cost(float("inf"))
    work_of_a_call(fast, work)
    assert work_of_a_call(fast, work) == ["hash"] * is_exported
    result.sum().backward()
    assert_follows(fast, lambda x: x @ weight, lambda: (exported if is_exported else weight.data)[5].add_(1))


@like_eager
def test_inference_tensors(compile):
    with torch.inference_mode():
        model = linear()
        fast = compile(model)
        first = fast(X)
        model.weight[5, 7] += 1
        return first, fast(X)


@like_eager
def test_a_branch_on_a_weight_and_a_folded_constant(compile):
    table = torch.ones(WIDTH, WIDTH)
    fast, seen = compile(lambda x: x * table.exp().sum(0) if table.min() > 0 else x - int(table.min())), []
    for value in 1, 2, -3, -4, 3:
        table.data[5, 7] = value
        seen += fast(X), fast(X)
    return seen


@like_eager
def test_a_large_channels_last_weight_with_gradients(compile):
    conv, image = nn.Conv2d(16, 16, 3).to(memory_format=torch.channels_last), torch.randn(1, 16, 5, 5)
    fast = compile(conv)
    first = fast(image).detach()
    conv.weight.data[3, 4, 1, 1] = 5
    return first, fast(image)


@like_eager
def test_a_weight_with_many_axes(compile):
    table = torch.ones(2, 2, 2, 2, 2, WIDTH)
    fast = compile(lambda x: x * table.exp().sum((0, 1, 2, 3, 4)))
    first = fast(X)
    table.data[1, 0, 1, 0, 1, 7] = 3
    return first, fast(X)


@like_eager
def test_numpy_weights(compile):
    weight, x = np.random.randn(WIDTH, WIDTH), X.double().numpy()
    flipped = weight[::-1, ::2]
    fast, seen = compile(lambda x: (x @ weight.T, x @ np.tanh(weight), x @ flipped)), []
    for _ in range(3):
        seen += fast(x), fast(x)
        weight[5, 6] += 1
    return seen


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("alias_of", [lambda w: w.numpy(), np.from_dlpack, torch.from_dlpack, lambda w: w.data[1:]])
@torch.no_grad()
def test_anyshapes_own_weights(alias_of, is_held, work):
    weight, x = anyshape.randn(WIDTH, WIDTH), anyshape.randn(3, WIDTH)
    held = [alias_of(weight)] if is_held else []
    fast = anyshape.compile(lambda x: x @ weight)
    for _ in range(3):
        np.testing.assert_allclose(fast(x).numpy(), x.numpy() @ weight.numpy(), atol=1e-4)
        fast(x)
        assert work_of_a_call(fast, work, x) == ["hash"] * is_held
        (held[0] if held else alias_of(weight))[5, 7] += 1


@pytest.mark.parametrize("size", [0, 64])
@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("which", ["argument", "offset argument", "strided argument", "weight", "bias"])
def test_a_storage_that_is_too_small_raises(which, is_warm, size):
    model, whole = linear(), torch.randn(6, WIDTH)
    x = {"offset argument": whole[3:], "strided argument": whole[::2]}.get(which, whole[:3])
    fast, storage = anyshape.compile(model), getattr(model, which, whole).untyped_storage()
    if is_warm:
        fast(x), fast(x)
    kept = storage.clone()
    storage.resize_(size)
    with pytest.raises(anyshape.StorageError, match=f"its storage was resized to {size}"):
        fast(x)
    storage.resize_(kept.nbytes()).copy_(kept)
    assert_close(fast(x), model(x))
    assert fast.eager_calls == 0


@pytest.mark.parametrize("function", [lambda x: x.add_(1), lambda x: x if x.sum() > 0 else -x], ids=["write", "branch"])
def test_a_storage_that_is_too_small_raises_before_a_write_or_a_branch(function):
    x = torch.ones(3, WIDTH)
    x.untyped_storage().resize_(8)
    with pytest.raises(anyshape.StorageError):
        anyshape.compile(function)(x)


@like_eager
def test_weight_rewritten_through_a_bare_address(compile):
    layer, other = nn.Linear(16, 128).requires_grad_(False), torch.randn(128, 16)
    fast, address = compile(layer), layer.weight.data_ptr()
    before = [fast(torch.ones(4, 16)) for _ in range(2)]
    ctypes.memmove(address, other.data_ptr(), other.nbytes)
    return before, fast(torch.ones(4, 16))
