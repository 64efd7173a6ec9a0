"""Recurrent layers, their cells and the packed sequences that they take. A layer is one loop, whatever the length."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from anyshape.errors import ArgumentError
from anyshape.frontends.torch.aten.table import TRANSLATIONS, ours, translates
from anyshape.ops.assertions import CheckAll
from anyshape.ops.loops import Tensors, scan
from anyshape.ops.pointwise import where
from anyshape.ops.rules import require_equal, require_same_dtype
from anyshape.shapes import eq, floor_div, gt, require, to_user
from anyshape.support.pytree import unnested
from anyshape.tensor import Tensor


class Weights(NamedTuple):
    of_input: Tensor
    of_hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


@dataclass(frozen=True)
class Recurrence:
    name: str
    gates: int
    # Computes the next state from the input's and the hidden state's shares of the gates, and the current state.
    update: Callable[[Tensors, Tensors, Tensors], Tensors]

    def cell(self, x: Tensor, state: Tensor | Tensors, *parameters: Any) -> Tensor | Tensors:
        weights, states = Weights(*parameters), unnested(state)
        require(x.ndim == 2, f"a cell of {self.name} needs a matrix as input, not shape {{}}", x.sizes)
        onward = self._advance(self._project(x, states, weights), states, weights)
        return onward[0] if isinstance(state, Tensor) else onward

    def layers(
        self, x: Tensor, state: Tensor | Tensors, parameters: Tensors, has_biases: bool, depth: int, dropout: float,
        train: bool, bidirectional: bool, batch_first: bool, is_present: Tensor | None = None,
    ) -> Tensors:  # fmt: skip
        states, directions = unnested(state), 1 + bidirectional
        stack = self._grouped(parameters, depth * directions, has_biases)
        for given in states:
            message = f"{self.name} needs {len(stack)} matrices as its initial state, not shape {{}}"
            require(given.ndim == 3 and eq(given.sizes[0], len(stack)), message, given.sizes)
        require(x.ndim == 3, f"{self.name} needs an input with 3 axes, not shape {{}}", x.sizes)
        x = x.transpose(0, 1) if batch_first else x
        require(gt(x.sizes[0], 0), f"{self.name} needs a sequence of at least one step")
        finals = []
        for layer in range(depth):
            x = TRANSLATIONS["dropout"](x, dropout, train) if layer else x
            outputs: list[Tensor] = []
            for direction in range(directions):
                number = layer * directions + direction
                initial = [given[number] for given in states]
                final, output = self._run_layer(x, initial, stack[number], direction == 1, is_present)
                finals.append(final)
                outputs += output
            x = ours("cat")(outputs, 2) if bidirectional else outputs[0]
        return [x.transpose(0, 1) if batch_first else x, *map(ours("stack"), zip(*finals, strict=True))]

    def packed_layers(self, rows: Tensor, batch_sizes: Tensor, *arguments: Any) -> Tensors:
        x, is_present = _unpacked(rows, batch_sizes, 0)
        output, *finals = self.layers(x, *arguments, batch_first=False, is_present=is_present)  # type: ignore[misc]
        packed = output[is_present]
        require(eq(packed.sizes[0], rows.sizes[0]), "the batch sizes do not add up to {} rows", rows.sizes[0])
        return [packed, *finals]

    def _grouped(self, parameters: Tensors, count: int, has_biases: bool) -> list[Weights]:
        names = Weights._fields if has_biases else [name for name in Weights._fields if "bias" not in name]
        each = len(names) - (self.name != "lstm" or len(parameters) != count * len(names))
        message = f"{self.name} needs {count * each} parameters, not {len(parameters)}"
        require(count > 0 and len(parameters) == count * each, message, error=ArgumentError)
        starts = range(0, len(parameters), each)
        return [Weights(**dict(zip(names, parameters[at : at + each], strict=False))) for at in starts]

    def _run_layer(
        self, x: Tensor, initial: Tensors, weights: Weights, reverse: bool, is_present: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        def step(states: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
            onward = self._advance(items[0], states, weights)
            if is_present is not None:  # A sequence that has ended, or not begun, keeps its state.
                onward = [where(items[1], new, old) for new, old in zip(onward, states, strict=True)]
            return onward, onward[:1]

        masks = [] if is_present is None else [is_present.unsqueeze(-1)]
        return scan(step, initial, [self._project(x, initial, weights), *masks], reverse)

    def _project(self, x: Tensor, states: Tensors, weights: Weights) -> Tensor:
        """Returns the input's share of the gates for all steps. Sizes must match exactly: none is broadcast."""
        count = 2 if self.name == "lstm" else 1
        require(len(states) == count, f"{self.name} needs {count} tensors as its state, not {len(states)}")
        rows, width = weights.of_hidden.sizes
        for state, wanted in zip(states, (width, floor_div(rows, self.gates)), strict=False):
            message = f"{self.name} needs a state of shape {{}}, not {{}}"
            require_equal(state.sizes, (x.sizes[-2], wanted), message, (x.sizes[-2], wanted), state.sizes)
        require_same_dtype(self.name, x, states[0])
        return ours("linear")(x, weights.of_input, weights.input_bias)

    def _advance(self, from_input: Tensor, states: Tensors, weights: Weights) -> Tensors:
        from_hidden = ours("linear")(states[0], weights.of_hidden, weights.hidden_bias)
        hidden, *others = self.update(self._split(from_input), self._split(from_hidden), states)
        return [hidden if weights.projection is None else ours("linear")(hidden, weights.projection), *others]

    def _split(self, gates: Tensor) -> Tensors:
        return gates.view(gates.sizes[0], self.gates, floor_div(gates.sizes[1], self.gates)).unbind(1)


def _lstm(x: Tensors, h: Tensors, states: Tensors) -> Tensors:
    admit, forget, candidate, emit = (a + b for a, b in zip(x, h, strict=True))
    memory = forget.sigmoid() * states[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def _gru(x: Tensors, h: Tensors, states: Tensors) -> Tensors:
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    candidate = (x[2] + reset * h[2]).tanh()
    return [(states[0] - candidate) * keep + candidate]


RECURRENCES = (
    Recurrence("lstm", 4, _lstm),
    Recurrence("gru", 3, _gru),
    Recurrence("rnn_tanh", 1, lambda x, h, states: [(x[0] + h[0]).tanh()]),
    Recurrence("rnn_relu", 1, lambda x, h, states: [(x[0] + h[0]).relu()]),
)
TRANSLATIONS.update({f"{kind.name}.input": kind.layers for kind in RECURRENCES})
TRANSLATIONS.update({f"{kind.name}.data": kind.packed_layers for kind in RECURRENCES})
TRANSLATIONS.update({f"{kind.name}_cell": kind.cell for kind in RECURRENCES})
# Autocast works on the products inside these, which PyTorch never sees once they are translated whole.
HIDDEN_FROM_AUTOCAST = frozenset(
    method for kind in RECURRENCES for method in (kind.layers, kind.packed_layers, kind.cell)
)


@translates("_pack_padded_sequence")
def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Returns the rows of every step in turn, without the padding, and `batch_sizes`, which counts each step's rows."""
    message = "cannot pack shape {} by lengths of shape {}"
    require(x.ndim >= 2 and lengths.ndim == 1, message, x.sizes, lengths.sizes)
    steps = x.transpose(0, 1) if batch_first else x
    for fits in eq(steps.sizes[1], lengths.sizes[0]), gt(lengths.sizes[0], 0):
        require(fits, message, x.sizes, lengths.sizes)
    CheckAll.operator((lengths > 0) & (lengths <= steps.shape[0]), "a length to pack is not within its sequence")
    CheckAll.operator(lengths[:-1] >= lengths[1:], "lengths must be in decreasing order, unless enforce_sorted=False")
    longest = lengths[0].item()
    is_present = ours("arange")(longest).unsqueeze(1) < lengths
    return steps.narrow(0, 0, longest)[is_present], is_present.sum(1)


@translates("_pad_packed_sequence")
def _pad(rows: Tensor, batch_sizes: Tensor, batch_first: bool, fill: Any, length: Any) -> tuple[Tensor, Tensor]:
    steps, is_present = _unpacked(rows, batch_sizes, fill)
    steps = steps.pad([0, 0] * (steps.ndim - 1) + [0, to_user(length) - steps.shape[0]], value=fill)
    return steps.transpose(0, 1) if batch_first else steps, is_present.sum(0)


def _unpacked(rows: Tensor, batch_sizes: Tensor, fill: Any) -> tuple[Tensor, Tensor]:
    """Returns the padded rows and a mask of those that are present, both indexed by step and then by sequence."""
    require(batch_sizes.ndim == 1 and rows.ndim > 0, "a packed sequence cannot have the shape {}", rows.sizes)
    numbers = ours("arange")(batch_sizes[0].item())
    is_present = numbers < batch_sizes.unsqueeze(1)
    places = where(is_present, (batch_sizes.cumsum(0) - batch_sizes).unsqueeze(1) + numbers, 0)
    return rows[places].masked_fill(~is_present.view([*places.sizes, *[1] * (rows.ndim - 1)]), fill), is_present
