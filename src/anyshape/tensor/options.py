"""The dtype, layout and device options that every factory takes."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.errors import UnsupportedError
from anyshape.tensor.dtype import DType

OPTIONS_SCHEMA = "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None"
CPU, CUDA, META = "cpu", "cuda", "meta"
STRIDED = "strided"


@dataclass(frozen=True)
class TensorOptions:
    """Packed options. None means the default for a factory, and the input's own for `to` and `*_like`."""

    dtype: DType | None
    layout: str | None
    device: str | None
    pin_memory: bool | None

    def __post_init__(self) -> None:
        if self.layout not in (None, STRIDED):
            raise UnsupportedError(f"the layout {self.layout} is not supported: tensors are {STRIDED}")
        if self.device is not None and self.device.partition(":")[0] not in (CPU, CUDA, META):
            raise UnsupportedError(f"the device {self.device} is not supported: tensors live on the {CPU} or on {CUDA}")
        if self.pin_memory:
            raise UnsupportedError("pinned memory is not supported")
