"""Operator schemas: `ns::name.overload(args, *, keyword-only args) -> returns`, parsed into frozen values."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.dispatch.compatibility import backward_faults, forward_faults
from anyshape.dispatch.parser import Parser
from anyshape.dispatch.parts import SchemaParts


@dataclass(frozen=True)
class Schema(SchemaParts):
    @staticmethod
    def parse(text: str) -> Schema:
        return Schema(*Parser(text).schema())

    def __str__(self) -> str:
        arguments = [str(argument) for argument in self.arguments]
        positional = sum(not argument.keyword_only for argument in self.arguments)
        if positional < len(arguments):
            arguments.insert(positional, "*")
        if self.variadic:
            arguments.append("...")
        returns = ", ".join(map(str, self.returns))
        bare = len(self.returns) == 1 and not returns.startswith("(")
        return f"{self.full_name}({', '.join(arguments)}) -> " + (returns if bare else f"({returns})")

    def is_backward_compatible_with(self, old: Schema) -> bool:
        """Returns whether a runtime with this schema loads every program that was written for `old`."""
        return self.why_not_backward_compatible_with(old) is None

    def is_forward_compatible_with(self, old: Schema) -> bool:
        """Returns whether a runtime with the schema `old` loads the programs that are written for this one."""
        return self.why_not_forward_compatible_with(old) is None

    def why_not_backward_compatible_with(self, old: Schema) -> str | None:
        return "; ".join(backward_faults(self, old)) or None

    def why_not_forward_compatible_with(self, old: Schema) -> str | None:
        return "; ".join(forward_faults(self, old)) or None
