"""`torch.compile(backend="anyshape")`: Dynamo splits the code at graph breaks, and we compile each piece."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx

from anyshape.frontends.torch import private
from anyshape.frontends.torch.tensors import tensors_in
from anyshape.graph import current_tracer
from anyshape.jit import compile

# Layers that share their code share a piece, and each costs a trace.
_DEFAULT_OPTIONS = {"max_programs": 64}


def backend(
    module: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are those of `anyshape.compile`. `mode` is for Inductor, and is ignored."""
    return Piece(module, examples, _DEFAULT_OPTIONS | (options or {}))


class _SteadyFloat(float):
    """An argument of a subclass of `float` is a constant, where a plain float is a symbol."""


class Piece:
    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any]) -> None:
        graph = _copy_of(module.graph)
        inputs = list(graph.find_nodes(op="placeholder"))
        self._floats = [at for at, node in enumerate(inputs) if not _is_weight(examples[at]) and _unwrap_float(node)]
        self._steady_floats: dict[int, float] | None = None
        self._finish = _function_of(module, _split_off_views(graph, inputs))
        self._weights, sizes = [at for at, x in enumerate(examples) if _is_weight(x)], _sizes_among(inputs)
        self._passed = [at for at in range(len(inputs)) if at not in (*self._weights, *self._floats, *sizes)]
        self._holders: dict[tuple[int, ...], Callable[[], list[Any]]] = {}
        body, order, count = _function_of(module, graph), [*self._weights, *self._floats, *self._passed], len(inputs)

        def piece(weights: Callable[[], list[Any]], floats: list[Any], *args: Any) -> Any:
            floats = [float(x) if isinstance(x, _SteadyFloat) else x for x in floats]
            given = dict(zip(order, [*weights(), *floats, *args], strict=True))
            values = [given[at] if at in given else given[sizes[at][0]].shape[sizes[at][1]] for at in range(count)]
            with torch.set_grad_enabled(torch.is_grad_enabled()):  # `_finish` repeats a change that outlasts the piece.
                return body(*values)

        self.compiled = compile(piece, **options)

    def __call__(self, *args: Any) -> Any:
        # Dynamo passes weights as arguments. Behind a function they are state, and so are prepacked once.
        weights = [args[at] for at in self._weights]
        holder = self._holders.setdefault(tuple(map(id, weights)), lambda: weights)
        results = self.compiled(holder, self._floats_in(args), *(args[at] for at in self._passed))
        return self._finish(*args, results)

    def _floats_in(self, args: Sequence[Any]) -> list[Any]:
        """Returns the float inputs. Most are settings like epsilon, so each is a constant until it changes."""
        values = {at: args[at].item() for at in self._floats}
        earlier = values if self._steady_floats is None else self._steady_floats
        self._steady_floats = steady = {at: value for at, value in earlier.items() if values[at] == value}
        return [_SteadyFloat(value) if at in steady else value for at, value in values.items()]


def _copy_of(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def _unwrap_float(node: fx.Node) -> bool:
    """Dynamo passes a Python float as a tensor. If this input is one, the graph takes the number from now on."""
    example, readers = _example_of(node), list(node.users)
    is_scalar = isinstance(example, torch.Tensor) and (example.ndim, example.dtype) == (0, torch.float64)
    if not is_scalar or any((reader.op, reader.target) != ("call_method", "item") for reader in readers):
        return False
    for reader in readers:
        with node.graph.inserting_before(reader):
            reader.replace_all_uses_with(node.graph.call_function(operator.pos, (node,)))
        node.graph.erase_node(reader)
    return True


def _is_weight(example: Any) -> bool:
    return isinstance(example, torch.nn.Parameter) or private.is_static_for_dynamo(example)


def _example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _sizes_among(inputs: list[fx.Node]) -> dict[int, tuple[int, int]]:
    """Maps the position of each input that is a tensor's size to the position of that tensor and the axis."""
    examples = list(map(_example_of, inputs))
    tensors = ((at, x) for at, x in enumerate(examples) if isinstance(x, torch.Tensor))
    places = {str(size): (at, axis) for at, x in tensors for axis, size in enumerate(x.shape)}
    return {at: places[str(x)] for at, x in enumerate(examples) if isinstance(x, torch.SymInt) and str(x) in places}


def _function_of(module: fx.GraphModule, graph: fx.Graph) -> Callable[..., Any]:
    """Returns the graph as a plain function, from which none of Dynamo's own state can be reached."""
    names = {str(node.target).partition(".")[0] for node in graph.nodes if node.op in ("get_attr", "call_module")}
    attributes = {name: getattr(module, name) for name in names}
    for name, value in attributes.items():
        if isinstance(value, fx.GraphModule):
            attributes[name] = _function_of(value, value.graph)
    plain = _copy_of(graph)
    for node in plain.nodes:
        node.target = _cond if node.target is torch.ops.higher_order.cond else node.target
    return partial(type(fx.GraphModule(module, plain)).forward, SimpleNamespace(**attributes))


def _cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Inside compiled code, `torch.cond` is ours. Outside it, as after a bail-out, it would start Dynamo again."""
    if current_tracer():
        return torch.cond(pred, true_fn, false_fn, tuple(operands))
    return (true_fn if pred else false_fn)(*operands)


def _split_off_views(graph: fx.Graph, inputs: list[fx.Node]) -> fx.Graph:
    """A compiled function returns copies, and later code may write through a view.

    So outputs that share memory are made again by PyTorch, in a graph that takes the inputs and the new outputs.
    """
    output = graph.output_node()
    outputs: Any = output.args[0]
    roots = Counter(_root_of(node) for node in outputs if isinstance(node, fx.Node))
    after, computed = fx.Graph(), list[fx.Node]()
    made = {node: after.placeholder(node.name) for node in inputs}
    results = after.placeholder("results")

    def taken(node: fx.Node) -> fx.Node:
        if node not in made:
            made[node] = after.call_function(operator.getitem, (results, len(computed)))
            computed.append(node)
        return made[node]

    def remade(node: fx.Node) -> fx.Node:
        source = _viewed_by(node)
        if source is None or node in made:
            return taken(node)
        made[node] = remade(source)
        if _example_of(node) is not _example_of(source):  # Else it wrote in place, or did nothing.
            made[node] = after.node_copy(node, remade)
        return made[node]

    def result(node: fx.Node) -> fx.Node:
        return remade(node) if roots[_root_of(node)] > 1 or _root_of(node).op == "placeholder" else taken(node)

    finished = fx.node.map_arg(outputs, result)
    for switch in graph.find_nodes(op="call_function", target=private.set_grad_enabled)[-1:]:  # It outlasts the call.
        after.node_copy(switch)
    after.output(finished)
    output.args = (tuple(computed),)
    return after


def _storages_of(node: fx.Node) -> set[int]:
    tensors = (x for x in tensors_in(_example_of(node)) if x.layout is torch.strided)
    return {private.identity_of_storage(x.untyped_storage()) for x in tensors}


def _viewed_by(node: fx.Node) -> fx.Node | None:
    own = _storages_of(node)
    return next((other for other in node.all_input_nodes if not own.isdisjoint(_storages_of(other))), None)


def _root_of(node: fx.Node) -> fx.Node:
    while source := _viewed_by(node):
        node = source
    return node
