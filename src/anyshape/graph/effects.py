"""The tracer as a dispatch key, and how it records the operators that bind symbols or run Python."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from anyshape import dispatch
from anyshape.dispatch import Key, Operator, register_fallback
from anyshape.errors import UnsupportedError
from anyshape.graph.differentiation import with_own_derivative
from anyshape.graph.interpreter import opaque_results
from anyshape.graph.size_tensors import size_held_by
from anyshape.graph.tracer import Tracer, current_tracer, escaped_tensor
from anyshape.introspect.bytecode import assigned_names, running_expression
from anyshape.introspect.frames import user_line
from anyshape.ops import PRIMITIVES
from anyshape.ops.branches import BranchStart
from anyshape.ops.loops import LoopEnd, LoopStart
from anyshape.ops.opaque import Opaque
from anyshape.ops.reading import ReadNumbers
from anyshape.ops.writes import overwrite
from anyshape.shapes import Size, le, symbol, to_user, to_user_float
from anyshape.shapes.expr import float_symbol
from anyshape.shapes.profiling import OpaqueResult
from anyshape.support.pytree import map_leaves
from anyshape.tensor import Tensor, TensorType

_LONGEST_NAME = 40
_COMPOSITES = (dispatch.Alias.CompositeImplicitAutograd, dispatch.Alias.CompositeExplicitAutograd)


def _read_numbers(tracer: Tracer, x: Tensor, name: str, most: Size | None) -> list[Any]:
    environment, value = tracer.environment, tracer.value_of(x)
    # With no call, a file is being read, whose nodes must bind the symbols that it names.
    if tracer.call and name == "item" and (size := size_held_by(value)) is not None:
        return [to_user(size)]
    key = tracer.numbering.first_equal(value)
    if key not in tracer.numbers_read or tracer.numbers_read[key][0] not in (None, *tracer.loops):
        binding_point, line = environment.new_binding_point(), user_line()
        low, high = -math.inf if most is None else 0, most if isinstance(most, int) else math.inf
        hint = tracer.call.likely_value() if tracer.call and not x.dtype.is_floating_point else None
        origin = "read from a tensor" if name == "item" else "a size that depends on the data"
        for text in _names_of_numbers(name, to_user(x.sizes[0])):
            wanted = float_symbol(text) if x.dtype.is_floating_point else symbol(text, low, high)
            new = environment.new_symbol(wanted, f"{origin} at {line.short}" if line else origin, binding_point)
            if most is not None:
                environment.take_as_given(le(new, most))
            if hint is not None:
                tracer.graph.hints[new] = hint
        tracer.append(PRIMITIVES[ReadNumbers.operator], (value, name, most), binding_point=binding_point)
        tracer.numbers_read[key] = tracer.loop, binding_point.symbols
    return [(to_user_float if number.is_float else to_user)(number) for number in tracer.numbers_read[key][1]]


def _names_of_numbers(name: str, count: int) -> list[str]:
    """Names the symbols for numbers that are read from a tensor, as the user's code does where that is short."""
    variables, text = assigned_names(), running_expression()
    if name == "item" and len(variables) == count:
        return variables
    spelled = variables[0] if len(variables) == 1 else text if text and len(text) <= _LONGEST_NAME else None
    if name != "item":
        return [f"{name}({spelled})" if spelled else name] * count
    return [spelled or name] if count == 1 else [f"{spelled or name}[{position}]" for position in range(count)]


def _start_loop(tracer: Tracer, length: Size, initial: Sequence[Tensor]) -> tuple[Size, list[Tensor]]:
    binding_point = tracer.environment.new_binding_point()
    step = tracer.environment.new_symbol(symbol("step"), "the number of a loop's step", binding_point)
    values = tracer.values(initial)
    start = tracer.append(
        PRIMITIVES[LoopStart.operator], (length, values), *(value.type for value in values), binding_point=binding_point
    )
    carried = list(map(tracer.tensor_of, start.results))  # They are made outside the loop, so no step writes to them.
    tracer.loops.append(start)
    return step, carried


def _start_branch(tracer: Tracer, length: Size, initial: Sequence[Tensor]) -> tuple[Size, list[Tensor]]:
    binding_point = tracer.environment.new_binding_point()
    step = tracer.environment.new_symbol(symbol("branch", 0, 0), "the number of a branch's one step", binding_point)
    tracer.loops.append(tracer.append(PRIMITIVES[BranchStart.operator], (length, ()), binding_point=binding_point))
    tracer.environment.open_branch()
    return step, []


def _end_loop(tracer: Tracer, carried: Sequence[Tensor], collected: Sequence[Tensor], reverse: bool) -> list[Tensor]:
    start, args = tracer.loops[-1], tracer.values((carried, collected, reverse))
    length = start.arg("length")
    stacked = [TensorType((length, *map(tracer.environment.simplify, x.sizes)), x.dtype) for x in collected]
    end = tracer.append(PRIMITIVES[LoopEnd.operator], args, *(result.type for result in start.results), *stacked)
    body = tracer.graph.nodes[tracer.graph.nodes.index(start) :]
    tracer.ended_symbols.update(*(node.binding_point.symbols for node in body if node.binding_point))
    if isinstance(start.primitive, BranchStart):
        tracer.environment.close_branch()
        if not tracer.ended_symbols.isdisjoint(end.symbols):
            raise UnsupportedError(
                "a branch of cond cannot return a tensor whose size it finds in the data",
                fix="return the mask, and select with it after cond",
            )
    if not tracer.ended_symbols.isdisjoint(end.symbols):
        raise UnsupportedError("what scan collects must have one shape in every step, but this depends on the data")
    tracer.loops.pop()
    return [tracer.tensor_of(result) for result in end.results]


def call_opaque(tracer: Tracer, primitive: Opaque, arguments: list[Any]) -> Any:
    args, call, binding_point = tracer.values(arguments), tracer.call, None
    if primitive.has_shape_rule:
        returned, written = primitive.results_without_data(arguments)
    elif call is None:
        raise UnsupportedError(f"nothing says what shape {primitive} returns", fix='register a "Meta" kernel')
    else:
        returned, written = call.with_data(lambda interpreter: interpreter.call(primitive, interpreter.arguments(args)))
        binding_point = tracer.environment.new_binding_point()
    examples = opaque_results(returned, written)
    kinds = [TensorType(x.sizes, x.dtype) for x in examples]
    if call and binding_point:
        for number, x in enumerate(examples):
            name = f"{primitive.operator.name}(){f'[{number}]' * (len(examples) > 1)}"
            wanted = ((symbol(f"{name}.shape[{axis}]"), size) for axis, size in enumerate(x.shape))
            sizes = [tracer.environment.new_symbol(new, size, binding_point) for new, size in wanted]
            kinds[number] = TensorType(tuple(sizes), x.dtype)
    node = tracer.append(primitive, args, *kinds, binding_point=binding_point)
    results = [tracer.tensor_of(result) for result in node.results]
    fresh, targets = results[: len(results) - len(written)], primitive.written(arguments)
    if call and binding_point:
        call.with_data(lambda interpreter: interpreter.accept(node, examples), is_ahead=True)
        for number, result in enumerate(fresh):
            call.label(OpaqueResult(str(primitive), number, user_line()), result.sizes)
    for target, result in zip(targets, results[len(fresh) :], strict=True):
        target._update(result)
    originals, others = dict(zip(map(id, written), targets, strict=True)), iter(fresh)
    return map_leaves(returned, lambda x: x if x is None else originals[id(x)] if id(x) in originals else next(others))


_RECORDERS: dict[Operator, Callable[..., Any]] = {
    overwrite: Tracer.record_write,
    ReadNumbers.operator: _read_numbers,
    LoopStart.operator: _start_loop,
    BranchStart.operator: _start_branch,
    LoopEnd.operator: _end_loop,
}


def _trace(operator: Operator, keys: int, arguments: list[Any]) -> Any:
    tracer = current_tracer()
    if tracer is None:
        raise escaped_tensor()
    if operator in _RECORDERS:
        return _RECORDERS[operator](tracer, *arguments)
    if operator in PRIMITIVES:
        return tracer.record(PRIMITIVES[operator], arguments)
    result = _trace_defined(tracer, operator, keys, arguments)
    return with_own_derivative(tracer, operator, arguments, result) if operator.derivative else result


def _trace_defined(tracer: Tracer, operator: Operator, keys: int, arguments: list[Any]) -> Any:
    if operator.has_kernel(Key.CPU) and not any(map(operator.has_kernel, _COMPOSITES)):
        return call_opaque(tracer, Opaque(operator), arguments)
    # The empty key set selects the composite kernel, which fuses, over a CPU kernel beside it.
    return operator.redispatch(0 if operator.has_kernel(Key.CPU) else keys, Key.Tracer, arguments)


register_fallback(Key.Tracer, _trace)
