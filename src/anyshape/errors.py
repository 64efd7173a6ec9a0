"""The errors that anyshape raises. Each is also catchable as what eager PyTorch raises in its place."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.introspect.frames import SourceLine, user_line
from anyshape.introspect.observation import current_observation


class Error(Exception):
    """The base of anyshape's errors. Its message names the user's line, the cause and any fix."""

    def __init__(
        self, cause: str, *, at: SourceLine | None = None, because: Sequence[str] = (), fix: str | None = None
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.at = at or user_line()
        self.because = tuple(because)
        self.fix = fix
        if isinstance(self, DataDependentError | UnsupportedError):  # Eager code would not have raised it.
            current_observation().note_refusal(self)

    def __str__(self) -> str:
        lines = [f"{self.at}: {self.cause}" if self.at else self.cause]
        if self.at and self.at.text:
            lines.append(f"    {self.at.text}")
        lines += [f"  {reason}" for reason in self.because]
        if self.fix:
            lines.append(f"  fix: {self.fix}")
        return "\n".join(lines)


class ShapeError(Error, RuntimeError, ValueError):
    """Sizes or ranks that an operator cannot accept."""


class OutOfRangeError(ShapeError, IndexError):
    """An index or a dimension beyond the end of what it selects from."""


class DTypeError(Error, RuntimeError, TypeError):
    """An element type that an operator cannot accept."""


class ArgumentError(Error, RuntimeError, TypeError, ValueError):
    """A missing, unknown, mistyped or invalid argument."""


class DivisionByZeroError(Error, RuntimeError, ZeroDivisionError):
    """An integer division by zero."""


class NumberError(Error, RuntimeError, ValueError, OverflowError):
    """Arithmetic on a value that was read from a tensor has no result, or none that 64 bits hold."""


class CheckError(ShapeError, AssertionError):
    """A condition that was given to `check` does not hold."""


class ConstraintViolationError(Error, RuntimeError):
    """The code fixes or narrows a size that was marked as free to change."""


class OutOfMemoryError(Error, RuntimeError, MemoryError):
    """A call needs more memory than can be allocated."""


class StorageError(Error, RuntimeError):
    """A tensor whose storage was resized, and no longer holds its elements."""


class SchemaError(Error, RuntimeError, ValueError):
    """A malformed operator schema, or a definition that conflicts with another."""


# The last suggestion in the fix of a DataDependentError.
OR_BY_DYNAMO = 'or use torch.compile(model, backend="anyshape")'


class DataDependentError(Error, RuntimeError):
    """Python asked for a value that only the data of a tensor can give, while it was being traced."""

    is_about_mark = False  # If so, the user has asked that no program depend on the value.


class GradientError(Error, RuntimeError):
    """A gradient that cannot be computed, or a write that would make one wrong."""


class UnsupportedError(Error, NotImplementedError):
    """Valid code that anyshape cannot compile."""


class ArchiveError(Error, RuntimeError, ValueError):
    """A file that is damaged, is not a saved program, or needs a newer release."""


class SettingError(Error, ValueError):
    """An environment variable with a value that makes no sense."""


class DeviceError(Error, RuntimeError):
    """Tensors on different devices, a GPU that is not there, or one that failed."""
