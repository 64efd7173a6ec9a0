"""A process's own memory, without the files that it maps, such as libraries. It needs Linux."""

from __future__ import annotations

import ctypes
import gc
from pathlib import Path
from typing import Any

import torch


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def restart_peak() -> int:
    """Gives the bytes in use now."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _status("RssAnon")


def peak() -> int:
    return _status("VmHWM") - _status("RssFile")


def weight_bytes(model: Any) -> tuple[int, int]:
    """Of all of its weights, and of those that products read, which a contender may copy into a layout of its own."""
    if not isinstance(model, torch.nn.Module):
        return 0, 0
    layers = (layer for layer in model.modules() if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d))
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers())), sum(layer.weight.nbytes for layer in layers)
