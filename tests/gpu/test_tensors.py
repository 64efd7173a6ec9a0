"""anyshape's own tensors on a GPU. Their oracle is the same code on the CPU."""

import copy
import itertools
import pickle
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gpu.placing import HAS_GPU, needs_simulator
from ops.drawing import for_anyshape, mapped, tensors_in
from ops.promises import Subject, check_compiled, public_operators
from support import assert_close, runs_in_python

import anyshape
from anyshape.dispatch import Key

pytestmark = pytest.mark.usefixtures("gpu")
# The interpreter is slow, so that the quick run takes only some.
QUICK = [operator for operator in public_operators() if "3d" not in operator.name][::13]
OPERATORS = [
    pytest.param(operator, id=operator.name, marks=[] if HAS_GPU or operator in QUICK else [pytest.mark.slow])
    for operator in public_operators()
]


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_compiled_operator(operator, on_gpu):
    check_compiled(Subject(operator))


@pytest.mark.parametrize("operator", OPERATORS)
def test_an_eager_operator(operator):
    subject = Subject(operator)
    takes_device = any(argument.name == "device" for argument in operator.schema.arguments)
    valid = (arguments for _, arguments in subject.samples(75) if subject.accepts(arguments))
    for arguments in itertools.islice(valid, 2):
        theirs = mapped(for_anyshape(arguments), anyshape.Tensor, lambda x: x.contiguous().clone())
        ours = mapped(theirs, anyshape.Tensor, lambda x: x.cuda()) | ({"device": "cuda"} if takes_device else {})
        with subject.noting(arguments):
            actual, expected = subject.call(operator, ours), subject.call(operator, theirs)
            if tensors_in(ours) or takes_device:
                assert {x.device for x in tensors_in(actual)} <= {"cuda:0"}
            if not subject.entry.arbitrary:
                assert_close([actual, tensors_in(ours)], [expected, tensors_in(theirs)])


def test_views_share_memory_and_writes_reach_it():
    def edit(x):
        x[1:, ::2] = 7
        x.T[0].mul_(-1)
        x[2].copy_(x[:, 1][:3].sum())
        x.view(-1)[1:5] = x.view(-1)[0:4].clone()
        x.T.reshape(-1).zero_()  # A copy.
        x[[0, 3]] += 1
        return x, x[1:, 1:] * 2, x.T.contiguous().stride(), x.flip(0)[0].tolist()

    x = anyshape.arange(12.0).view(4, 3)
    assert_close(edit(x.cuda()), edit(x))
    with pytest.raises(anyshape.Error, match="expanded"):
        x.cuda()[0].expand(2, 3).zero_()
    with pytest.raises(anyshape.ShapeError, match="allow no view"):
        x.cuda().T.view(-1)


def test_python_reads_copies_and_pickles_one():
    x = anyshape.tensor([[1.5, 2.0]], device="cuda")
    assert repr(x) == "tensor([[1.5000, 2.0000]], device='cuda:0')" and x.is_cuda and x._keys & Key.CUDA.bit
    assert (x[0, 1].item(), bool(x[0, 0] > 2), f"{x.sum():.1f}", x.cuda() is x) == (2.0, False, "3.5", True)
    for twin in copy.deepcopy(x), pickle.loads(pickle.dumps(x)), anyshape.tensor(x):
        assert (twin.device, twin.tolist()) == ("cuda:0", [[1.5, 2.0]]) and twin.data_ptr() != x.data_ptr()
    with pytest.raises(anyshape.DeviceError, match=r"\.cpu\(\)"):
        np.asarray(x)


@pytest.mark.parametrize("dtype", [anyshape.bfloat16, anyshape.bool, anyshape.int64])
def test_dlpack_shares_its_memory(dtype):
    class Exporter:
        def __init__(self, x):
            self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    x = anyshape.ones(3, 4, dtype=dtype, device="cuda")
    shared = anyshape.from_dlpack(Exporter(x.T[1:]))
    shared.zero_()
    assert (shared.device, shared.dtype, x.long().sum(0).tolist()) == ("cuda:0", dtype, [3, 0, 0, 0])


@pytest.mark.parametrize("copy", [None, True])
def test_dlpack_copies_to_the_host_when_asked(copy):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    x = anyshape.tensor(values, device="cuda")
    for view, expected in (x, values), (x.T[1:], values.T[1:]), (x[:0], values[:0]), (x[1, 2], values[1, 2]):
        exported = np.from_dlpack(view, device="cpu", copy=copy)
        assert_close(exported, expected)
        exported[...] = -1
    assert_close(x, values)
    capsule = x.bfloat16().__dlpack__(dl_device=(1, 0), copy=copy)
    assert_close(torch.from_dlpack(capsule), torch.tensor(values).bfloat16())


def test_dlpack_copies_on_the_gpu_when_asked_and_refuses_what_it_cannot_do():
    x = anyshape.ones(3, device="cuda")
    exporter = SimpleNamespace(__dlpack__=partial(x.__dlpack__, copy=True), __dlpack_device__=x.__dlpack_device__)
    twin = anyshape.from_dlpack(exporter).mul_(2)
    assert (twin.device, twin.tolist(), x.tolist()) == ("cuda:0", [2, 2, 2], [1, 1, 1])
    for options in {"dl_device": (1, 0), "copy": False}, {"dl_device": (2, 1)}:
        with pytest.raises(BufferError, match="cuda:0 is exported only there"):
            x.__dlpack__(**options)


def loss(w, x, scale):
    return ((x @ w.to(x.device)).tanh()[:, 1:].amax(1) * scale).mean()


def test_gradients_return_to_the_device_of_each_tensor():
    w, x, scale = anyshape.randn(3, 4), anyshape.randn(5, 3), anyshape.tensor(2.0)
    expected = anyshape.grad(lambda all: loss(*all))([w, x, scale])
    leaves = [w.clone().requires_grad_(), x.cuda().requires_grad_(), scale.clone().requires_grad_()]
    loss(*leaves).backward()
    compiled = anyshape.compile(anyshape.grad(lambda all: loss(*all)))([w, x.cuda(), scale])
    for gradients in [leaf.grad for leaf in leaves], compiled:
        assert [gradient.device for gradient in gradients] == ["cpu", "cuda:0", "cpu"]
        assert_close(gradients, expected)


def test_compiled_code_places_tensors_as_eager_code_does():
    def moves(x, host):
        y = x + anyshape.arange(x.shape[0], device=x.device) + host.to(x.device)
        x[1:] = 0
        return y, y.cpu() * host, x.new_ones(2), anyshape.ones(2), x.device

    x, host = anyshape.randn(5), anyshape.randn(4)
    ours, theirs = x.cuda(), x.cuda()
    actual, expected = anyshape.compile(moves)(ours[1:], host), moves(theirs[1:], host)
    assert [y.device for y in actual[:4]] == [y.device for y in expected[:4]] == ["cuda:0", "cpu", "cuda:0", "cpu"]
    assert_close([*actual, ours], [*expected, theirs])


def test_a_custom_operator_runs_its_cuda_kernel_eagerly_and_its_cpu_kernel_in_a_program(define):
    operator = define("gpu_tests::twice(Tensor x) -> Tensor")
    operator.register("CPU", lambda x: anyshape.from_dlpack(x.numpy() * 2))
    x = anyshape.tensor([1.0, 2.0], device="cuda")
    result = anyshape.compile(lambda x: operator(x + 1) + x)(x)
    assert (result.device, result.tolist()) == ("cuda:0", [5.0, 8.0])
    with pytest.raises(anyshape.UnsupportedError, match="for CUDA is missing"):
        operator(x)
    operator.register("CUDA", lambda x: x + x)
    assert operator(x).tolist() == [2.0, 4.0]


@pytest.mark.parametrize("wrap", [lambda function: function, anyshape.compile])
def test_mixed_devices_are_refused(wrap):
    with pytest.raises(anyshape.DeviceError, match="add got tensors on different devices: cuda:0 and cpu"):
        wrap(lambda x, y: x + y)(anyshape.ones(2, device="cuda"), anyshape.ones(2))


@needs_simulator
def test_each_gpu_has_its_own_programs():
    fast, (x, y) = anyshape.compile(lambda x, y: (x * 2, y)), (anyshape.ones(2, device=f"cuda:{n}") for n in (0, 1))
    assert [fast(z, z)[0].device for z in (x, y, x.to(y.device))] == ["cuda:0", "cuda:1", "cuda:1"]
    with pytest.raises(anyshape.UnsupportedError, match="both cuda:0 and cuda:1"):
        anyshape.compile(fast.__wrapped__, strict=True)(x, y)
    with runs_in_python("both cuda:0 and cuda:1"):
        assert [(z.device, z.tolist()) for z in fast(x, y)] == [("cuda:0", [2, 2]), ("cuda:1", [1, 1])]


@pytest.mark.parametrize(("name", "cause"), [("cuda:99", "there is no cuda:99"), ("cuda:x", "names no device")])
def test_a_device_that_is_not_there_is_named(name, cause):
    with pytest.raises(anyshape.Error, match=cause):
        anyshape.zeros(1, device=name)
