"""The driver catches a pass that breaks a graph, and accepts every graph that is right under its facts."""

from dataclasses import replace

import pytest
import torch

import anyshape
from anyshape import passes
from anyshape.graph import Node, Tracer, verify
from anyshape.ops.views import Reshape
from anyshape.passes import min_cut_partition, padding
from anyshape.passes.driver import Driver
from anyshape.passes.rebuild import Rebuilder
from anyshape.shapes import floor_div
from anyshape.tensor import DType, TensorType


def sample(*shape):
    return anyshape.tensor(torch.randn(shape))


def retyping(change):
    """Returns a pass that gives the graph's last node another type."""

    def retype(graph):
        *nodes, last = graph.nodes
        wrong = Node(last.primitive, last.args, change(last.result.type), at=None)
        return replace(graph, nodes=[*nodes, wrong], outputs=[wrong.result])

    return retype


as_integers = retyping(lambda kind: kind._replace(dtype=DType.int8))


@pytest.mark.parametrize(
    "broken",
    [
        as_integers,
        retyping(lambda kind: kind._replace(sizes=kind.sizes[:1])),
        retyping(lambda kind: kind._replace(sizes=kind.sizes[::-1])),
        retyping(lambda kind: kind._replace(sizes=(kind.sizes[0] - 1, kind.sizes[1]))),
    ],
    ids=["dtype", "rank", "swapped sizes", "one row short"],
)
def test_a_wrong_type_is_caught_after_a_pass_that_was_right(trace, broken):
    graph, _ = trace(lambda x: x.sin().sin(), sample(3, 3))
    with pytest.raises(AssertionError, match=r"after retype, sin has the type .*, but its shape rule gives f32\["):
        Driver().run(graph, passes.simplify, broken)


def test_a_reshape_that_loses_elements_is_caught(trace):
    def drop_columns(graph):
        rebuilder = Rebuilder(graph)
        for node in rebuilder:
            sizes = node.result.sizes[:1]
            rebuilder.replace(rebuilder.emit(Reshape, node.arg("x"), sizes, kind=TensorType(sizes, DType.float32)))
        return rebuilder.graph

    with pytest.raises(AssertionError, match="after drop_columns, reshape breaks its shape rule: cannot reshape"):
        Driver().run(trace(lambda x: x.sin(), sample(3, 1))[0], drop_columns)


def test_sizes_are_equal_only_under_the_facts(trace):
    def function(x, y):
        anyshape.check(x.shape[0] == 3 * y.shape[0])
        return x.view(-1, 3) + y[:, None]

    graph, _ = trace(function, sample(6), sample(2))
    rows, _ = graph.symbols
    respelled = retyping(lambda kind: kind._replace(sizes=(floor_div(rows, 3), 3)))(graph)
    verify(respelled)
    verify(replace(respelled, facts=(), inherited_facts=graph.facts))
    with pytest.raises(AssertionError, match="add has the type"):
        verify(replace(respelled, facts=()))


def test_facts_that_no_sample_satisfies_leave_rank_and_dtype_to_judge(trace):
    graph, _ = trace(lambda x, y: (x.view(y.shape) + y).sin(), sample(2, 6), sample(3, 4))
    verify(graph)
    with pytest.raises(AssertionError, match="sin has the type"):
        verify(as_integers(graph))


def test_verifying_records_no_guard():
    tracer = Tracer()
    with tracer.active():
        x, y = (tracer.add_input(name, DType.float32, [3]) for name in "xy")
        graph = tracer.finish([x + y, x.sin()])
        before = [*tracer.environment.checks], [*tracer.environment.facts]
        verify(graph)
        assert (tracer.environment.checks, tracer.environment.facts) == before


@pytest.mark.usefixtures("no_grad")
def test_a_lone_token_that_is_taken_for_a_broadcast_operand_is_caught(monkeypatch):
    """Its kernel would write one row into a buffer that may have none."""
    monkeypatch.setattr(padding, "product", lambda sizes: 2)
    weight = torch.randn(17, 17)
    fast = anyshape.compile(lambda x, mask: x.sin() @ weight + 1, shapes="static", padding="mask")
    with pytest.raises(AssertionError, match=r"after skip_padding, \w+ has the type .*count\(unpadded tokens\) is"):
        fast(torch.randn(1, 1, 17), torch.tensor([[True]]))


@pytest.mark.parametrize(
    ("module", "name", "breaking"),
    [
        (passes, "pack_weights", as_integers),
        (passes, "split_off_prepacking", lambda graphs: (as_integers(graphs[0]), graphs[1])),
        (passes, "split_off_prepacking", lambda graphs: (graphs[0], as_integers(graphs[1]))),
        (passes, "append_in_place", lambda found: (as_integers(found[0]), found[1])),
        (passes, "into_given_memory", as_integers),
        (passes, "independent_parts", lambda parts: list(map(as_integers, parts))),
        (min_cut_partition, "transpose_matmuls", as_integers),
    ],
)
def test_the_passes_outside_optimise_are_verified_too(monkeypatch, reloaded, module, name, breaking):
    right, layer, x = getattr(module, name), torch.nn.Linear(4, 4), torch.randn(2, 4)

    def broken(*args):
        return breaking(right(*args))

    broken.__name__ = name
    monkeypatch.setattr(module, name, broken)
    with pytest.raises((AssertionError, anyshape.Error), match=f"after {name}, .* but its shape rule gives"):
        if module is min_cut_partition:
            anyshape.compile(layer)(x).sum().backward()
        with torch.no_grad():
            reloaded(layer, (x,))


def test_a_backward_may_rely_on_what_its_forward_tested_in_mid_program():
    def function(x):
        return x[x > 0].view(-1, 7).sin().sum(1).cos()

    x = torch.cat([torch.rand(14) + 1, -torch.ones(3)]).requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (anyshape.compile(function), function)))
