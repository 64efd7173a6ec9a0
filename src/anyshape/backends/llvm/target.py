"""The processors that code can be generated for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from anyshape import settings
from anyshape.errors import SettingError, UnsupportedError
from anyshape.shapes import Size
from anyshape.tensor import DType


class TileShape(NamedTuple):
    """The shape of a register tile. Its sums, a row of the right side and one broadcast must fit in the registers."""

    rows: int
    vectors: int
    cost: float = 1  # The cost of each product, relative to the best shape's.


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: str
    lanes: int  # How many float32 one register holds.
    tiles: tuple[TileShape, ...]  # The first serves when the number of columns is not known.

    @property
    def is_x86(self) -> bool:
        return self.name != "neon"

    @property
    def has_masks(self) -> bool:
        """Whether masked stores and gathers are about as quick as plain code."""
        return self.name == "avx512"

    @property
    def converts_float16(self) -> bool:
        return self.name != "sse2"

    def lanes_of(self, dtype: DType) -> int:
        return self.lanes * 4 // dtype.itemsize

    def tile_for(self, dtype: DType, columns: Size) -> TileShape:
        if not isinstance(columns, int):
            return self.tiles[0]
        lanes = self.lanes_of(dtype.arithmetic)
        # Of equals, the narrowest gives the threads most panels to share.
        return min(
            self.tiles, key=lambda tile: ((columns + -columns % (tile.vectors * lanes)) * tile.cost, tile.vectors)
        )

    def panel_width(self, dtype: DType, columns: Size) -> int:
        return self.tile_for(dtype, columns).vectors * self.lanes_of(dtype.arithmetic)


# Best first. Each is the least processor of its kind, with the features that it needs.
_AVX2 = "+avx2,+fma,+f16c"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
_AVX512_TILES = TileShape(6, 4), TileShape(8, 3), TileShape(8, 2, 1.25), TileShape(8, 1, 2)
_AVX2_TILES = TileShape(6, 2), TileShape(4, 3, 1.06), TileShape(8, 1, 1.7)
BASELINES = {
    "avx512": Target("avx512", "x86_64-linux-gnu", "x86-64", _AVX512, 16, _AVX512_TILES),
    "avx2": Target("avx2", "x86_64-linux-gnu", "x86-64", _AVX2, 8, _AVX2_TILES),
    "sse2": Target("sse2", "x86_64-linux-gnu", "x86-64", "+sse2", 4, (TileShape(4, 2),)),
    "neon": Target("neon", "aarch64-linux-gnu", "generic", "", 4, (TileShape(5, 4), TileShape(8, 2, 1.25))),
}


@cache
def runnable_targets() -> dict[str, Target]:
    """Returns the targets that this processor runs, best first. Only the best is tuned beyond its named features."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    architecture = triple.partition("-")[0].replace("arm64", "aarch64")
    targets: dict[str, Target] = {}
    for name, baseline in BASELINES.items():
        needed = [feature[1:] for feature in baseline.features.split(",") if feature]
        if baseline.triple.startswith(architecture) and all(features.get(feature) for feature in needed):
            tuning = {} if targets else {"cpu": llvm.get_host_cpu_name(), "features": features.flatten()}
            targets[name] = replace(baseline, triple=triple, **tuning)
    if not targets or "windows" in triple:
        raise UnsupportedError(f"cannot generate code for {triple}: only x86-64 and aarch64 with POSIX threads")
    return targets


def current_target() -> Target:
    targets = runnable_targets()
    name = settings.cpu_target() or next(iter(targets))
    if name not in targets:
        raise SettingError(f"ANYSHAPE_CPU_TARGET is {name!r}, but this processor runs only {', '.join(targets)}")
    return targets[name]
