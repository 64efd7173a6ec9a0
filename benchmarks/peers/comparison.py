"""One stream: sets its contenders up one by one, checks every result against eager, and times alternating rounds."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
from contenders import CONTENDERS
from processes import Failure, Remote
from runner import Demands, Runner
from streams import STREAMS, Inputs

_LEAST_ROUNDS = 3
_SETTLING = 0.2  # Seconds, until the last contender's threads have stopped spinning.


@dataclass
class Figures:
    first_call: float
    used_kept_files: bool
    unseen: float | None
    error: float = 0
    peak: int = 0
    rounds: list[np.ndarray] = field(default_factory=list)

    @property
    def seconds(self) -> np.ndarray:
        """Of each call."""
        return np.median(self.rounds, axis=0)


class Comparison:
    def __init__(self, name: str, kept: Path, oldest: float) -> None:
        """What a peer kept before the time `oldest` is made again."""
        self.name, self.stream, self._kept, self._oldest = name, STREAMS[name], kept, oldest
        self.inputs: list[Inputs] = self.stream.calls()
        self.figures: dict[str, Figures] = {}
        self.failures: dict[str, str] = {}
        self._remotes: dict[str, Remote] = {}

    def run(self, contenders: Sequence[str], rounds: int, seconds: float) -> None:
        """Eager comes first, since it judges the others."""
        with ExitStack() as self._processes:
            self._add("eager")
            self.demands: Demands = self._remotes["eager"].ask("demands")
            for contender in (name for name in contenders if name != "eager"):
                try:
                    self._add(contender)
                except (Failure, PackageNotFoundError) as failure:
                    self.failures[contender] = str(failure)
            for remote in self._remotes.values():
                remote.ask("restart_peak")
            end = time.perf_counter() + seconds
            for number in range(rounds):
                if number >= _LEAST_ROUNDS and time.perf_counter() > end:
                    break
                for contender, remote in self._remotes.items():
                    time.sleep(_SETTLING)
                    self.figures[contender].rounds.append(remote.ask("round"))
            for contender, remote in self._remotes.items():
                self.figures[contender].peak = remote.ask("peak")

    def _add(self, contender: str) -> None:
        print(f"{self.name}: setting up {contender}", file=sys.stderr, flush=True)
        own, first_call = CONTENDERS[contender], 0.0
        folder = self._kept / self.stream.subject / f"{contender}-{own.package and version(own.package)}"
        is_kept = bool(own.package) and (mark := folder / "finished").exists() and mark.stat().st_mtime > self._oldest
        if own.package and not is_kept:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        arguments = Runner, self.name, contender, folder, self.inputs
        if own.export and not is_kept:
            with Remote(*arguments) as exporter:
                first_call = exporter.ask("export")
        remote = self._processes.enter_context(Remote(*arguments))
        figures = Figures(first_call + remote.ask("start"), is_kept, remote.ask("unseen_over_repeat"))
        if contender != "eager":
            judge, numbers = self._remotes["eager"], range(len(self.inputs))
            figures.error = np.max([judge.ask("error", number, remote.ask("result", number)) for number in numbers])
        if not figures.error <= self.stream.tolerance:
            raise Failure(f"it differs from eager by {figures.error:.1e}, and {self.stream.tolerance:.1e} is allowed")
        if own.package:
            mark.touch()
        self.figures[contender], self._remotes[contender] = figures, remote
