"""Draws a case from a seed. A step is kept if eager can run it in enough of the calls."""

import contextlib
import random
import re

import torch
from fuzz.cases import Case, Data, Step
from fuzz.layers import LAYERS, WIDTHS
from fuzz.oracle import Invalid, Run, expectations_of
from fuzz.steps import TABLES

from anyshape.backends.llvm.target import runnable_targets

FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
DTYPES = *FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool
_LENGTHS = 1, 2, 3, 4, 5, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33, 37, 64, 67
_HINTS = 0, 1, 2, 3, 100, 10**12
_CALLS, _FEWEST_CALLS, _ATTEMPTS = 5, 3, 60
_FIELD = re.compile(r"(?<![\w.'])[xyzdekjbTRIJKMN](?![\w'])")

_ANY = {
    "pointwise": 6,
    "movement": 6,
    "reduction": 4,
    "product": 1,
    "data": 1,
    "write": 2,
    "rare": 3,
    "recurrence": 0.3,
    "cond": 0.4,
    "embedding": 0.2,
}
# For each theme: its share of the cases, the family of its first step, and the shares of the families after it.
_THEMES = {
    "general": (36, None, _ANY | {"linear": 1}),
    "image": (
        24,
        "convolution",
        _ANY | {"convolution": 12, "image": 12, "pooling": 7, "channel_norm": 5, "resizing": 2},
    ),
    "sequence": (20, None, _ANY | {"linear": 10, "attention": 6, "row_norm": 4, "product": 4, "reduction": 6}),
    "padded": (14, "linear", _ANY | {"linear": 14, "attention": 12, "row_norm": 4, "masked": 22}),
    "growing": (6, None, _ANY | {"linear": 4, "attention": 6}),
}


class Draft:
    def __init__(self, numbers):
        self._numbers = numbers
        self._theme = self._weighted({theme: share for theme, (share, _, _) in _THEMES.items()})
        self.float_dtype = self._weighted(dict(zip(FLOATS, (14, 2, 2, 2), strict=True)))
        has_gradients = self._theme not in ("growing", "padded") and self.chance(0.1)
        self.has_specials = self._theme != "padded" and not has_gradients and self.chance(0.08)
        calls = list(getattr(self, f"_{self._theme}_calls")())
        self.case = Case(
            tuple(calls),
            {},
            padding="v1" if self._theme == "padded" else None,
            carries=self._theme == "growing",
            has_gradients=has_gradients,
            target=self._weighted(dict.fromkeys(runnable_targets(), 1)),  # One draw, however many there are.
            guards=self.pick(None, "start", "end", "end"),
            splits_early=self.chance(0.35),
            compiles_quickly=self.chance(0.9),
            emits_aarch64=self.chance(0.02),
        )
        self._runs = [Run(self.case, call) for call in calls]
        self._names, self._fields, self._weights = list(calls[0]), {}, {}

    def pick(self, *options):
        if not options:
            raise Invalid
        return self._numbers.choice(options)

    def chance(self, share):
        return self._numbers.random() < share

    def _weighted(self, shares):
        return self._numbers.choices(list(shares), list(shares.values()))[0]

    def _data(self, shape, dtype, fill=None):
        fill = fill or ("special" if self.has_specials else "small")
        layout = self.pick("transposed", "spaced", "channels last") if self.chance(0.15) else "dense"
        return Data(tuple(shape), dtype, self._numbers.randrange(1000), fill, layout)

    def _sizes(self, *limits, most):
        """For each call. The second has a size of one, and the third a size of zero."""
        for call in range(_CALLS):
            while True:
                sizes = [self.pick(*(n for n in _LENGTHS if n <= limit)) for limit in limits]
                if torch.Size(sizes).numel() <= most:
                    break
            if call in (1, 2):
                sizes[self._numbers.randrange(len(sizes))] = 2 - call
            yield sizes

    def _general_calls(self):
        dtypes = [self.float_dtype if self.chance(0.7) else self.pick(*DTYPES) for _ in range(3)]
        width = self.pick(*WIDTHS)
        forms = self.pick("abc", "abc", "bc", "abw", "c", "awbc"), self.pick("abc", "bc", "c", "a1c", "bw", "cb", "")
        for a, b, c in self._sizes(5, 37, 67, most=1500 if "w" in forms[0] else 4000):
            sizes = {"a": a, "b": b, "c": c, "w": min(width, 5) if len(forms[0]) == 4 else width, "1": 1}
            yield {f"v{n}": self._data(map(sizes.get, form), dtypes[n]) for n, form in enumerate(forms)}

    def _image_calls(self):
        rank, channels = self.pick(1, 2, 2, 2, 3), self.pick(1, 2, 3, 3, 4, 6, 8, 15, 16, 17, 18, 32)
        for batch, *sizes in self._sizes(3, *[(67, 17, 7)[rank - 1]] * rank, most=300):
            yield {"v0": self._data((batch * all(sizes), channels, *(size or 4 for size in sizes)), self.float_dtype)}

    def _sequence_calls(self):
        width = self.pick(*WIDTHS, 130, 600)
        for batch, length, other in self._sizes(3, *[67 if width < 100 else 17] * 2, most=3000):
            shapes = (batch, length, width), (batch, other, width)
            yield {f"v{n}": self._data(shape, self.float_dtype) for n, shape in enumerate(shapes)}

    def _padded_calls(self):
        width, kind = self.pick(2, 4, 6, 8, 17, 24), self.pick(torch.int64, torch.bool, self.float_dtype)
        for sizes in self._sizes(5, 37, most=100):
            mask = self._data(sizes, kind, self.pick("left", "right", "flags"))
            yield {"v0": self._data((*sizes, width), self.float_dtype), "v1": mask}

    def _growing_calls(self):
        shape = [self.pick(1, 2, 3) for _ in range(self.pick(0, 1, 1, 2))] + [
            self.pick(1, 2, 4),
            self.pick(*WIDTHS[:12]),
        ]
        self._axis = self.pick(len(shape) - 2, len(shape) - 2, self._numbers.randrange(len(shape)))

        def data(length):
            return self._data([*shape[: self._axis], length, *shape[self._axis + 1 :]], self.float_dtype)

        first = data(self.pick(0, 1, 5, 60))
        return [{"v0": first, "v1": data(self.pick(1, 1, 1, 0, 3, 17, 67))} for _ in range(_CALLS + 2)]

    def _start_growing(self):
        window = self.pick("", "", f"[{':, ' * self._axis}{self.pick(-40, -3, 1)}:]")
        step = Step("v2", f"torch.cat([v0, {self.pick('v1', 'v1 * 2', 'v1, -v1')}], {self._axis}){window}", "plain")
        self.case, self._names = self.case._replace(steps=(step,), results=("v2",)), ["v0", "v1", "v2"]
        self._runs = [expectation.run for expectation in expectations_of(self.case)]

    def _operand(self, run=0):
        return self._runs[run].values[self._fields["x"]]

    @property
    def rank(self):
        return self._operand().dim()

    @property
    def is_exact(self):
        return self._fields["x"] not in self._runs[0].inexact

    def fixed_size(self, axis):
        """Of an axis of x that is the same in every call."""
        sizes = {self._operand(run).shape[axis:][:1] for run in range(len(self._runs))}
        if len(sizes) != 1 or not -self.rank <= axis < self.rank or not 0 < self._operand().shape[axis] <= 600:
            raise Invalid
        return self._operand().shape[axis]

    def weight(self, *shape, dtype=None, fill="signs"):
        if torch.Size(shape).numel() > 50_000:
            raise Invalid
        name = f"w{len(self.case.steps)}{len(self._weights)}"
        self._weights[name] = self._data(shape, dtype or self._operand().dtype, fill)
        return name

    def _field(self, letter):
        if letter not in self._fields:
            self._fields[letter] = str(self._draw_field(letter))
        return self._fields[letter]

    def _draw_field(self, letter):
        x = self._fields["x"]
        match letter:
            case "y":
                alike = [n for n in self._names if all(r.values[n].shape == r.values[x].shape for r in self._runs)]
                return self.pick(*[name for name in alike if name != x or self.chance(0.2)] or [x])
            case "d" | "e":
                return self._numbers.randrange(max(self.rank, 1))
            case "I":
                return self._filled("((torch.arange(x.numel()) * 5 // 3).view(x.shape) % max(x.shape[d], 1))")
            case "J":
                return self._filled("(K % max(x.shape[d], 1))")
            case "K":
                return self._filled("(torch.arange(x.shape[d] * k // 2) * 5)")
        options = {"z": self._names, "k": range(1, 5), "j": range(-3, 4), "b": (False, True), "T": DTYPES, "R": FLOATS}
        return self.pick(*(options | {"M": ["v1"], "N": ["v1[..., None]"]})[letter])

    def _filled(self, text):
        return _FIELD.sub(lambda found: self._field(found[0]), text)

    def _draw_step(self, family):
        tokens = [name for name in self._names if name != self.case.padding]
        self._fields, self._weights = {"x": tokens[-1] if self.chance(0.7) else self.pick(*tokens)}, {}
        if not self.case.steps and self._theme != "general":
            self._fields["x"] = "v0"
        text, kind = LAYERS[family](self) if family in LAYERS else self.pick(*TABLES[family])
        return Step(self._fields["x"] if kind == "write" else f"v{len(self._names)}", self._filled(text), kind)

    def _add(self, step):
        weights = {name: data for name, data in self._weights.items() if name in step.operands}
        case = self.case._replace(weights=self.case.weights | weights, steps=(*self.case.steps, step))
        tensors, kept = {name: data.make() for name, data in weights.items()}, []
        for number, run in enumerate(self._runs):
            try:
                if step.kind == "write":  # One that is rejected must leave no trace.
                    run = Run(case, run.call, run.carried)
                    for earlier in self.case.steps:
                        run.take(earlier)
                else:
                    run.values |= tensors
                run.take(step)
                kept.append(run)
            except Invalid:
                lost = number + 1 - len(kept)
                if case.carries or lost > min(len(self._runs) - _FEWEST_CALLS, 2 if self.chance(0.5) else 1):
                    raise
        if not any(run.values[step.name].numel() for run in kept):  # Eager then skips some of its checks.
            raise Invalid
        self.case, self._runs = case._replace(calls=tuple(run.call for run in kept)), kept
        self._names += [step.name] * (step.kind != "write")

    def finished(self):
        _, first, shares = _THEMES[self._theme]
        if self.case.carries:
            self._start_growing()
        length = self._numbers.randint(2, 4 if self.case.has_gradients else 6)
        for _ in range(_ATTEMPTS):
            if len(self.case.steps) < length:
                with contextlib.suppress(Invalid):
                    self._add(self._draw_step(first if first and not self.case.steps else self._weighted(shares)))
        if not self.case.steps:
            raise Invalid
        read = {name for step in self.case.steps for name in step.operands if name != step.name}
        unread = [step.name for step in self.case.steps if step.name not in read or self.chance(0.1)]
        calls = list(self.case.calls)
        if not self.case.carries:
            self._numbers.shuffle(calls)
        results = tuple(dict.fromkeys([*self.case.results, *unread]))
        return self._with_policy(self.case._replace(calls=tuple(calls), results=results))

    def _with_policy(self, case):
        """Constant sizes lead to other code than symbols do."""
        if self.chance(0.12):
            return case._replace(shapes="auto", calls=case.calls[:3])
        axes = [(name, axis) for name, data in case.calls[0].items() for axis in range(len(data.shape))]
        counts = {(name, axis): len({call[name].shape[axis] for call in case.calls}) for name, axis in axes}
        if self.chance(0.12):
            hints = [(*axis, self.pick(*_HINTS)) for axis in axes if counts[axis] > 2 and self.chance(0.5)]
            return case._replace(hints=tuple(hints))
        has_constants = self.chance(0.4) and not case.carries
        return case._replace(constants=tuple(axis for axis in axes if counts[axis] == 1 and has_constants))


def draw_case(seed):
    """With it comes what eager gives for each call."""
    numbers = random.Random(seed)
    while True:
        with contextlib.suppress(Invalid):
            case = Draft(numbers).finished()
            return case, expectations_of(case)
