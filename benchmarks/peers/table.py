"""A comparison as text."""

from __future__ import annotations

import numpy as np
from comparison import Comparison

LEGEND = """\
call        the mean over the shapes of each one's median over the rounds
speed       the best peer's time over this one's; `least` is that ratio at the shape where it is lowest
of peak     the share of the measured peak. Arithmetic is counted with the padding, and bytes as if nothing were cached
first call  from the loaded model, with the export or the compilation. In brackets, a peer had its files from before
unseen      the first call at each other shape, over a repeat
memory      the peak during the rounds, with the weights and without mapped libraries"""
_ROW = "{:22}{:>15}{:>7}{:>7}{:>9}{:>12}{:>9}{:>9}{:>9}"


def print_table(comparison: Comparison, peaks: dict[str, float]) -> None:
    stream, figures, demands = comparison.stream, comparison.figures, comparison.demands
    peers = [name for name in figures if name not in stream.targets]
    best = min(peers, key=lambda name: figures[name].seconds.sum())
    print(f"\n{comparison.name}: {stream.title}; calls: {len(comparison.inputs)}, rounds: {len(figures[best].rounds)}")
    print(_ROW.format("", "call", "speed", "least", "of peak", "first call", "unseen", "memory", "error"))
    speeds = {name: figures[best].seconds.sum() / own.seconds.sum() for name, own in figures.items()}
    for name, own in figures.items():
        row = _ROW.format(
            name,
            stream.describe(own.seconds.mean()),
            f"{speeds[name]:.2f}",
            f"{np.min(figures[best].seconds / own.seconds):.2f}",
            f"{demands.work / own.seconds.sum() / peaks[stream.limit]:.0%}" if stream.limit else "",
            f"({own.first_call:.2f} s)" if own.used_kept_files else f"{own.first_call:.2f} s",
            f"{own.unseen:.2f}" if own.unseen else "",
            f"{own.peak / 1e6:.0f} MB",
            f"{own.error:.1e}" if name != "eager" else "",
        )
        print(row)
    for name, cause in comparison.failures.items():
        print(f"{name:22}failed: {cause}")
    if stream.limit:
        parts = " + ".join(f"{count / 1e6:.0f}" for count in demands[1:])
        print(f"Weights, a packed copy and eager's live buffers: {parts} = {sum(demands[1:]) / 1e6:.0f} MB")
    for name in (name for name in stream.targets if name in figures):
        by_round = np.sum(figures[best].rounds, axis=1) / np.sum(figures[name].rounds, axis=1)
        spread = f"{min(by_round):.2f} to {max(by_round):.2f} by round"
        print(f"{name}: {speeds[name]:.2f} times as fast as {best} ({spread}); the target is {stream.targets[name]}")
    if stream.first_call_target and "anyshape" in figures:
        print(
            f"anyshape: first call {figures['anyshape'].first_call:.2f} s; the target is {stream.first_call_target} s"
        )
