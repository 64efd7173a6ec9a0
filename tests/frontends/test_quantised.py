"""Models that PyTorch or torchao has quantised. Eager is the oracle."""

import copy
import gc
import math
import subprocess
import sys
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from support import assert_close, assert_follows_eager, raises_saying, relative_error, runs_in_python, variants_of
from torch import nn
from torch.ao import quantization
from torch.ao.nn.intrinsic import LinearReLU

import anyshape
from anyshape.ops.matmul import Matmul
from anyshape.ops.pointwise import Convert

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")

AFFINE = quantization.QConfig(
    quantization.default_dynamic_quant_observer,
    quantization.PerChannelMinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_channel_affine),
)


def mlp():
    return nn.Sequential(LinearReLU(nn.Linear(20, 24), nn.ReLU()), nn.Linear(24, 7, bias=False)).eval()


def dynamic(model, config=quantization.default_dynamic_qconfig):
    return quantization.quantize_dynamic(model, {nn.Linear: config, LinearReLU: config})


def by_torchao(model, name, **options):
    from torchao import quantization as ao

    options = {key: value(ao) for key, value in options.items()}
    ao.quantize_(model, getattr(ao, name)(set_inductor_config=False, **options))  # It would set globals.
    return model


KINDS = {
    "per tensor": dynamic,
    "per channel": lambda m: dynamic(m, quantization.per_channel_dynamic_qconfig),
    "zero points": lambda m: dynamic(m, AFFINE),
    "float16": lambda m: dynamic(m, quantization.float16_dynamic_qconfig),
    "weight only": lambda m: by_torchao(m, "Int8WeightOnlyConfig"),
    "activations too": lambda m: by_torchao(m, "Int8DynamicActivationInt8WeightConfig"),
    "asymmetric": lambda m: by_torchao(
        m, "Int8DynamicActivationInt8WeightConfig", act_mapping_type=lambda ao: ao.MappingType.ASYMMETRIC
    ),
}
MAIN_KINDS = "per channel", "weight only", "activations too"


@pytest.fixture
def engine(request, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", request.param)


def products_of(fast):
    """Returns, for each matmul, its dtype and those that its operands were converted from."""

    def source(value):
        while value.node and value.dtype.is_floating_point and isinstance(value.node.primitive, Convert):
            value = value.node.source
        return value.dtype.name

    nodes = [x for x in variants_of(fast)[0].captured.signature.graph.nodes if isinstance(x.primitive, Matmul)]
    return {(x.result.dtype.name, *map(source, x.operands)) for x in nodes}


@pytest.mark.parametrize("kind", KINDS)
def test_one_native_program_serves_every_shape(kind):
    model = KINDS[kind](mlp())
    fast = assert_follows_eager(model, [(torch.randn(*shape, 20),) for shape in ((3, 5), (2, 33), (1, 1))])
    weight = "float16" if kind == "float16" else "int8"
    is_float = kind in ("float16", "weight only")
    assert products_of(fast) == {("float32", "float32", weight) if is_float else ("float64", "int8", "int8")}


def awkward_inputs():
    x = torch.randn(9, 20)
    yield from (x[:0], x * 0, x.abs(), -x.abs(), x + 9, x * 0 + 3, x.T.contiguous().T)
    for size in 1e-44, 1e-38, 1e-36, 1e-6, 1e-3, 2e-3, 1e30:  # The smallest scale is 6.1e-5.
        yield from (x * size, x.abs() * size, -x.abs() * size)
    for steps in 127, 255:  # Each element lies on a tie or beside one, and so may the zero point.
        for low in 0, -3, -4, -3.5, -4.5, -63.5:
            for scale in 1, 0.1, 0.37:
                ties = (torch.randint(steps, (40, 20)) + math.ceil(low) + 0.5).clamp(low, low + steps)
                ties[0, :2] = torch.tensor([low, low + steps])
                yield ties * scale


@pytest.mark.parametrize("engine", ["x86", "qnnpack"], indirect=True)
@pytest.mark.parametrize("reduces_range", [True, False])
def test_activations_get_eagers_very_codes(engine, reduces_range):
    """The weight is the identity, so a code that is off by one shows in the result."""
    if not (reduces_range or torch.cpu._is_vnni_supported()):
        pytest.skip("eager's products saturate on this CPU")
    layer = torch.ao.nn.quantized.dynamic.Linear(20, 20)
    layer.set_weight_bias(torch.quantize_per_tensor(torch.eye(20), 1.0, 0, torch.qint8), None)
    layer.version = 4 if reduces_range else None
    torch.backends.quantized.engine = "fbgemm"  # The engine that packed a weight stays in charge of it.
    fast = anyshape.compile(layer, strict=True)
    for x in awkward_inputs():
        torch.testing.assert_close(fast(x), layer(x), rtol=1e-6, atol=0)
    assert len(fast.programs) == 1


@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_input_that_is_not_finite_gives_what_eager_gives(kind):
    model = KINDS[kind](mlp()[1:])
    fast = anyshape.compile(model)
    with torch.no_grad(), runs_in_python("NaN or infinity") if kind == "per channel" else nullcontext():
        for value in math.nan, math.inf, -math.inf:
            x = torch.randn(3, 24)
            x[1, 5] = value
            assert_close(fast(x), model(x))
        before = fast.eager_calls
        assert_close(fast(x := torch.randn(4, 24)), model(x))
    assert fast.eager_calls == before


def test_bad_input_is_named():
    fast = anyshape.compile(model := dynamic(mlp()), strict=True)
    for x, kind, words in (
        (torch.ones(20), anyshape.ShapeError, "cannot take a tensor of shape"),
        (torch.ones(2, 21), anyshape.ShapeError, "cannot take a tensor of shape"),
        (torch.ones(2, 20).double(), anyshape.DTypeError, "takes float32"),
        (torch.full((2, 20), math.nan), anyshape.ShapeError, "NaN or infinity"),
    ):
        with pytest.raises(RuntimeError):
            model(x)
        with raises_saying(kind, words):
            fast(x)


@pytest.mark.parametrize("kind", [*MAIN_KINDS, "float16"])
@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
def test_gradients_are_eagers(kind):
    """None passes through quantised activations, but one passes beside them."""
    model = KINDS[kind](nn.Sequential(nn.Linear(20, 20)))
    bias = model[0].bias() if callable(model[0].bias) else model[0].bias

    def observe(function):
        results = []
        for needs_grad in True, False:
            x, y = (torch.linspace(-1, 2, 60).reshape(3, 20).requires_grad_(needs_grad) for _ in range(2))
            result = function(x, y)
            leaves = [x, y, bias] if needs_grad else [bias]
            found = torch.autograd.grad(result.sum(), leaves, allow_unused=True) if result.requires_grad else ()
            results += [result, result.requires_grad, *found]
        return results

    def block(x, y):
        return model(x) * x + model(y)

    assert_close(observe(fast := anyshape.compile(block)), observe(block))
    assert fast.eager_calls == 0


def changes_of_packed(model):
    layer, other = model[1], dynamic(mlp())
    yield model.load_state_dict(other.state_dict())
    yield layer.set_weight_bias(dynamic(mlp())[1].weight(), torch.randn(7))
    yield layer.bias().add_(1)
    yield layer.bias().data.mul_(3)
    yield layer.set_weight_bias(dynamic(mlp(), AFFINE)[1].weight(), None)
    model[1] = dynamic(mlp(), quantization.float16_dynamic_qconfig)[1]
    yield


def changes_of_wrappers(model):
    layer, quantise = model[1], KINDS["activations too"]
    yield model.load_state_dict(quantise(mlp()).state_dict())
    yield layer.weight.qdata[2].neg_()
    yield layer.weight.scale.data.mul_(2)
    yield setattr(layer.weight, "qdata", layer.weight.qdata.flip(0))
    yield setattr(layer.weight.act_quant_kwargs, "reduce_range", True)
    yield setattr(layer.weight, "act_pre_scale", torch.rand(24))
    yield torch.utils.swap_tensors(layer.weight, quantise(mlp())[1].weight)
    yield model.load_state_dict(KINDS["weight only"](mlp()).state_dict(), assign=True)


@pytest.mark.parametrize(
    ("kind", "changes"), [("per tensor", changes_of_packed), ("activations too", changes_of_wrappers)]
)
@torch.no_grad()
def test_changed_weights_never_go_stale(kind, changes):
    model, x = KINDS[kind](mlp()), torch.randn(5, 20)
    fast = anyshape.compile(model)
    before = fast(x)
    for _ in changes(model):
        expected = model(x)
        assert not torch.allclose(before, expected)
        for _ in range(2):  # The second takes the fast path.
            assert_close(before := fast(x), expected)
    assert fast.eager_calls == 0


@torch.no_grad()
def test_a_model_may_be_quantised_after_it_is_compiled():
    for quantise in KINDS["weight only"], lambda m: quantization.quantize_dynamic(m, inplace=True):
        fast, x = anyshape.compile(model := mlp()), torch.randn(3, 20)
        plain = fast(x)
        quantise(model)
        assert_close(fast(x), model(x))
        assert not torch.allclose(fast(x), plain) and fast.eager_calls == 0


def test_the_copy_of_a_replaced_weight_is_freed():
    fast, x = anyshape.compile(model := dynamic(mlp())), torch.randn(3, 20)
    fast(x)
    copies = [weakref.ref(x.tensor) for x in variants_of(fast)[0].captured.weights if x.tensor.dtype is torch.int8]
    model.load_state_dict(dynamic(mlp()).state_dict())
    fast(x)
    gc.collect()
    assert [reference() for reference in copies] == [None, None]


@torch.no_grad()
def test_files_keep_int8_weights_and_load_without_torch(tmp_path):
    from safetensors.numpy import load_file

    x = torch.randn(2, 6, 20)
    np.save(tmp_path / "x.npy", x.numpy())
    models = [KINDS[kind](mlp()) for kind in MAIN_KINDS]
    for number, model in enumerate(models):
        (fast := anyshape.compile(model))(torch.randn(3, 4, 20))
        anyshape.save(fast, file := tmp_path / f"{number}.anyshape")
        matrices = {name: x for name, x in load_file(file).items() if x.size > 24}
        assert [(x.dtype, name[0]) for name, x in sorted(matrices.items())] == [(np.int8, "0"), (np.int8, "1")]
    script = """if True:
        import sys, anyshape, numpy as np
        np.save("y.npy", [anyshape.load(f"{n}.anyshape")(np.load("x.npy")[:b])[0] for n in range(3) for b in (1, 2)])
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close(list(np.load(tmp_path / "y.npy")), [model(x[:b])[0] for model in models for b in (1, 2)])


def statically_quantised():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(20, 4), quantization.DeQuantStub()).eval()
    model.qconfig = quantization.default_qconfig
    (model := quantization.prepare(model))(torch.randn(9, 20))
    return quantization.convert(model)


def packed_by_onednn():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.quantized, "engine", "onednn")
        return dynamic(mlp())


@pytest.mark.parametrize(
    "make",
    [
        statically_quantised,
        packed_by_onednn,
        lambda: quantization.quantize_dynamic(nn.Sequential(nn.LSTM(20, 4))),
        lambda: torch.jit.script(dynamic(mlp())),
    ],
    ids=["static", "onednn", "lstm", "scripted"],
)
@torch.no_grad()
def test_other_quantised_modules_run_in_python(make):
    fast, x = anyshape.compile(model := make()), torch.randn(3, 2, 20)
    with pytest.warns(RuntimeWarning, match="uncompiled"):
        assert_close([fast(x), fast(x)], [model(x)] * 2)


def test_an_integer_product_is_exact_and_wraps_around():
    def product(x, y):
        return torch._int_mm(x, y)

    def sample(rows, terms, dtype):
        return torch.randint(256, (rows, terms)).to(dtype), torch.randint(256, (terms, 3)).to(torch.int8)

    lowest = torch.full((1, 140_000), -128, dtype=torch.int8)
    fast = anyshape.compile(product, strict=True)
    for x, y in sample(5, 3000, torch.int8), sample(0, 4, torch.int8), sample(2, 9, torch.uint8), (lowest, lowest.T):
        assert_close(fast(x, y), (x.long() @ y.long()).int())


def test_a_layer_may_take_what_attention_gives():
    """torchao asks whether its scales are contiguous, and eager's strides are not known after attention."""
    layer = KINDS["activations too"](mlp())

    def attend(x):
        heads = x.unflatten(-1, (2, 10)).transpose(1, 2)
        return layer(nn.functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2))

    assert_follows_eager(attend, [(torch.randn(2, 3, 20),)], strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MAIN_KINDS)
@torch.no_grad()
def test_minilm(kind):
    """A last bit can change an activation's code, and later layers amplify that, in eager too.

    So layers are compared on eager's own inputs, and the model is held to the error that quantising it makes.
    """
    import transformers

    original = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    fast = anyshape.compile(model := KINDS[kind](copy.deepcopy(original)), strict=True)
    for shape in (2, 40), (3, 17), (4, 64):
        mask = (torch.arange(shape[1]) < shape[1] - torch.arange(shape[0])[:, None] * 3).long()
        inputs = {"input_ids": torch.randint(1000, 30000, shape) * mask, "attention_mask": mask}
        result, expected, exact = (one(**inputs).last_hidden_state for one in (fast, model, original))
        assert relative_error(result, expected) < (1e-4 if kind == "weight only" else relative_error(expected, exact))
    assert (len(fast.programs), fast.fallbacks, fast.eager_calls) == (1, [], 0)
    calls = []
    layers = [x for x in model.encoder.layer[-1].modules() if hasattr(x, "in_features")]
    hooks = [x.register_forward_hook(lambda *call: calls.append(call)) for x in layers]
    model(**inputs)
    for hook in hooks:
        hook.remove()
    assert len(calls) == 6
    for layer, (x,), expected in calls:
        assert relative_error(anyshape.compile(layer, strict=True)(x), expected) < 1e-6
