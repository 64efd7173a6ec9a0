"""Size equivalence classes: learns from a series of runs which sizes are static, which vary, and which are equal."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias


@dataclass(frozen=True)
class Varying:
    """The label of an equivalence class: axes that were equal in every run, and had more than one size."""

    number: int


# An int is static. None is unconstrained: the axis varied within one run.
Label: TypeAlias = int | Varying | None
# For each value, every shape that it had in the run.
Run: TypeAlias = Mapping[Hashable, Sequence[tuple[int, ...]]]


class Change(NamedTuple):
    value: Hashable
    labels: tuple[Label, ...] | None
    reason: str


@dataclass
class SizeClasses:
    """Labels each axis of each value. Two axes share a label exactly when they were equal in every run."""

    # The entry is None for a value whose rank has varied.
    labels: dict[Hashable, tuple[Label, ...] | None] = field(default_factory=dict)
    _numbers: itertools.count[int] = field(default_factory=itertools.count, repr=False)

    def observe(self, run: Run) -> list[Change]:
        """Refines the classes. A value that the run skips keeps its labels."""
        observed = {value: _common_shape(shapes) for value, shapes in run.items() if shapes}
        fresh: dict[tuple[Label, int], Varying] = {}

        def refined(label: Label, size: int | None) -> Label:
            if label is None or size is None:
                return None
            return label if label == size else fresh.setdefault((label, size), Varying(next(self._numbers)))

        before = dict(self.labels)
        for value, shape in observed.items():
            old = before.get(value, shape)
            is_comparable = old is not None and shape is not None and len(old) == len(shape)
            self.labels[value] = tuple(map(refined, old or (), shape or ())) if is_comparable else None
        self._keep_unsplit_classes(fresh)
        changed = [value for value in observed if value not in before or before[value] != self.labels[value]]
        return [
            Change(value, self.labels[value], _reason(before[value], observed[value]) if value in before else "new")
            for value in changed
        ]

    def accepts(self, run: Run) -> bool:
        """Returns whether the run fits every label, so that observing it would split no class."""
        bound: dict[Varying, int] = {}
        for value, shapes in run.items():
            labels = self.labels.get(value, ())
            for shape in shapes if labels is not None else ():
                if value not in self.labels or len(shape) != len(labels or ()):
                    return False
                for label, size in zip(labels or (), shape, strict=True):
                    wanted = bound.setdefault(label, size) if isinstance(label, Varying) else label
                    if wanted is not None and wanted != size:
                        return False
        return True

    def _keep_unsplit_classes(self, fresh: Mapping[tuple[Label, int], Varying]) -> None:
        """Lets the first part of each class keep its label, so that a run which splits nothing changes nothing."""
        heirs: dict[Label, Label] = {}
        for (old, _), new in fresh.items():
            if isinstance(old, Varying) and old not in heirs.values():
                heirs[new] = old
        for value, labels in self.labels.items():
            self.labels[value] = labels and tuple(heirs.get(label, label) for label in labels)


def _common_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int | None, ...] | None:
    if len(set(map(len, shapes))) > 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))


def _reason(old: tuple[Label, ...] | None, shape: tuple[int | None, ...] | None) -> str:
    if old is None or shape is None or None in shape:
        return "it varied within one call"
    if len(old) != len(shape):
        return f"rank {len(shape)} != {len(old)}"
    pairs = enumerate(zip(old, shape, strict=True))
    differences = [f"size({axis}) {size} != {was}" for axis, (was, size) in pairs if type(was) is int and was != size]
    return ", ".join(differences) or "sizes that were equal differ"
