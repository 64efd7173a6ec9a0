"""The processors that code can be generated for."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from anyshape import settings
from anyshape.errors import SettingError, UnsupportedError
from anyshape.ops.quantization import IntegerLayout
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
    extensions: tuple[str, ...] = ()  # Those of `_EXTENSIONS` that tiles may use.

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

    @property
    def has_vnni(self) -> bool:
        return not {"avxvnni", "avx512vnni"}.isdisjoint(self.extensions)

    @property
    def multiplies_bfloat16(self) -> bool:
        return "amx-bf16" in self.extensions

    @property
    def integer_layout(self) -> IntegerLayout:
        width, has_amx = self.tiles[0].vectors * self.lanes, "amx-int8" in self.extensions
        return IntegerLayout(width, 64 if has_amx else 16, self.is_x86, self.name != "sse2", not self.has_dot_product)

    @property
    def has_dot_product(self) -> bool:
        return self.has_vnni or "dotprod" in self.extensions

    def extended(self, extensions: Sequence[str]) -> Target:
        # Without this hint, LLVM splits VNNI's 16-bit instruction in two, to shorten a chain that a tile hides anyway.
        names = [*extensions, "fast-dpwssd"] if extensions and self.is_x86 else extensions
        features = ",".join(filter(None, [self.features, *(f"+{name}" for name in names)]))
        return replace(self, features=features, extensions=tuple(extensions))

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
_AVX512_TILES = TileShape(6, 4), TileShape(8, 3), TileShape(5, 5, 1.02), TileShape(8, 2, 1.25), TileShape(8, 1, 2)
_AVX2_TILES = TileShape(6, 2), TileShape(4, 3, 1.06), TileShape(8, 1, 1.7)
BASELINES = {
    "avx512": Target("avx512", "x86_64-linux-gnu", "x86-64", _AVX512, 16, _AVX512_TILES),
    "avx2": Target("avx2", "x86_64-linux-gnu", "x86-64", _AVX2, 8, _AVX2_TILES),
    "sse2": Target("sse2", "x86_64-linux-gnu", "x86-64", "+sse2", 4, (TileShape(4, 2),)),
    "neon": Target("neon", "aarch64-linux-gnu", "generic", "", 4, (TileShape(5, 4), TileShape(8, 2, 1.25))),
}
# Each needs those before it.
_EXTENSIONS = {"avx512": ("avx512vnni", "amx-int8", "amx-bf16"), "avx2": ("avxvnni",), "sse2": (), "neon": ("dotprod",)}
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


def _host_features() -> Any:
    """LLVM does not list Arm's dot product. Linux has a bit for it, and every Mac with an Arm processor has it."""
    features = llvm.get_host_cpu_features()
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        is_listed = sys.platform == "linux" and bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)
        features["dotprod"] = is_listed or sys.platform == "darwin"
    return features


@cache
def runnable_targets() -> dict[str, Target]:
    """Returns the targets that this processor runs, best first. Only the best is tuned beyond its named features."""
    triple, features = llvm.get_process_triple(), _host_features()
    architecture = triple.partition("-")[0].replace("arm64", "aarch64")
    targets: dict[str, Target] = {}
    for name, baseline in BASELINES.items():
        needed = [feature[1:] for feature in baseline.features.split(",") if feature]
        if baseline.triple.startswith(architecture) and all(features.get(feature) for feature in needed):
            tuning = {} if targets else {"cpu": llvm.get_host_cpu_name(), "features": features.flatten()}
            extensions = () if targets else host_extensions(name)
            targets[name] = replace(baseline, triple=triple, **tuning).extended(extensions)
    if not targets or "windows" in triple:
        raise UnsupportedError(f"cannot generate code for {triple}: only x86-64 and aarch64 with POSIX threads")
    return targets


@cache
def host_extensions(name: str) -> tuple[str, ...]:
    """Returns the extensions of a target that this processor has. Only Linux is asked for the use of AMX."""
    features = _host_features()
    return tuple(
        takewhile(lambda x: features.get(x) and ("amx" not in x or sys.platform == "linux"), _EXTENSIONS[name])
    )


def current_target() -> Target:
    """`avx2+avxvnni` names a target with its extensions up to that one, and `avx512+none` one with none."""
    targets = runnable_targets()
    name, _, last = (setting := settings.cpu_target() or next(iter(targets))).partition("+")
    if name not in targets:
        raise SettingError(f"ANYSHAPE_CPU_TARGET is {setting!r}, but this processor runs only {', '.join(targets)}")
    if not last:
        return targets[name]
    if last not in (choices := ("none", *host_extensions(name))):
        raise SettingError(f"ANYSHAPE_CPU_TARGET is {setting!r}, but {name} can only have {', '.join(choices)} here")
    return replace(BASELINES[name], triple=targets[name].triple).extended(choices[1 : choices.index(last) + 1])
