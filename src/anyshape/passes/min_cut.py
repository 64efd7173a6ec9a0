"""Finds a min-cut of a flow network, by Dinic's algorithm."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from itertools import pairwise

SOURCE, SINK = "source", "sink"


class Network:
    def __init__(self) -> None:
        self._residual: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)  # Each edge's unused capacity.

    def connect(self, start: Hashable, end: Hashable, capacity: float) -> None:
        self._residual[start][end] = self._residual[start].get(end, 0) + capacity
        self._residual[end].setdefault(start, 0)

    def sink_side(self) -> set[Hashable]:
        """Returns the vertices on the sink's side of the min-cut nearest to the sink. Some cut must be finite."""
        while SOURCE in (distances := self._distances_to_sink()):
            self._fill_shortest_paths(distances)
        return set(distances)

    def _distances_to_sink(self) -> dict[Hashable, int]:
        distances: dict[Hashable, int] = {SINK: 0}
        found: list[Hashable] = [SINK]
        for vertex in found:
            for earlier in self._residual[vertex]:
                if earlier not in distances and self._residual[earlier][vertex] > 0:
                    distances[earlier] = distances[vertex] + 1
                    found.append(earlier)
        return distances

    def _fill_shortest_paths(self, distances: dict[Hashable, int]) -> None:
        residual = self._residual
        ways = {at: [to for to in residual[at] if distances.get(to) == far - 1] for at, far in distances.items()}
        path: list[Hashable] = [SOURCE]
        while path:
            here = path[-1]
            if here == SINK:
                edges = list(pairwise(path))
                amount = min(residual[start][end] for start, end in edges)
                for start, end in edges:
                    residual[start][end] -= amount
                    residual[end][start] += amount
                del path[1:]
            elif not ways[here]:
                path.pop()
                if path:
                    ways[path[-1]].pop()
            elif residual[here][ways[here][-1]] > 0:
                path.append(ways[here][-1])
            else:
                ways[here].pop()
