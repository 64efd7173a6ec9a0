"""What is known of a tensor without its data."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from anyshape.shapes import Size
from anyshape.tensor.dtype import DType

Array: TypeAlias = np.ndarray[Any, Any]
Sizes: TypeAlias = tuple[Size, ...]


class Typed(Protocol):
    """All that a shape rule may know of a tensor."""

    @property
    def sizes(self) -> Sizes: ...
    @property
    def dtype(self) -> DType: ...


class TensorType(NamedTuple):
    sizes: Sizes
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype.short}[{', '.join(map(str, self.sizes))}]"
