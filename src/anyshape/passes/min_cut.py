"""The cheapest way to part a network's source from its sink, by Dinic's method."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from itertools import pairwise

SOURCE, SINK = "source", "sink"


class Network:
    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)  # From each vertex, to its neighbours.

    def connect(self, start: Hashable, end: Hashable, capacity: float) -> None:
        self._room[start][end] = self._room[start].get(end, 0) + capacity
        self._room[end].setdefault(start, 0)

    def sink_side(self) -> set[Hashable]:
        """Of the cheapest cuts, that which lies nearest to the sink. Some cut must be finite."""
        while SOURCE in (distances := self._distances_to_sink()):
            self._fill_shortest_paths(distances)
        return set(distances)

    def _distances_to_sink(self) -> dict[Hashable, int]:
        distances: dict[Hashable, int] = {SINK: 0}
        found: list[Hashable] = [SINK]
        for vertex in found:
            for earlier in self._room[vertex]:
                if earlier not in distances and self._room[earlier][vertex] > 0:
                    distances[earlier] = distances[vertex] + 1
                    found.append(earlier)
        return distances

    def _fill_shortest_paths(self, distances: dict[Hashable, int]) -> None:
        room = self._room
        ways = {at: [to for to in room[at] if distances.get(to) == far - 1] for at, far in distances.items()}
        path: list[Hashable] = [SOURCE]
        while path:
            here = path[-1]
            if here == SINK:
                edges = list(pairwise(path))
                amount = min(room[start][end] for start, end in edges)
                for start, end in edges:
                    room[start][end] -= amount
                    room[end][start] += amount
                del path[1:]
            elif not ways[here]:
                path.pop()
                if path:
                    ways[path[-1]].pop()
            elif room[here][ways[here][-1]] > 0:
                path.append(ways[here][-1])
            else:
                ways[here].pop()
