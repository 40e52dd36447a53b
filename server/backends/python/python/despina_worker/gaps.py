"""Finds places for blocks in a range of memory, without a walk over the blocks in use."""

from __future__ import annotations

import bisect


class Gaps:
    """The stretches that are free. No two of them touch."""

    def __init__(self, start: int, size: int) -> None:
        self.by_size: list[tuple[int, int]] = []
        self.size_by_start: dict[int, int] = {}
        self.start_by_end: dict[int, int] = {}
        self.add(start, size)

    def take(self, size: int) -> int | None:
        """Gives the start of the smallest gap that fits, so the large one at the end comes last."""
        at = bisect.bisect_left(self.by_size, (size, 0))
        if at == len(self.by_size):
            return None
        start = self.by_size[at][1]
        self.add(start + size, self.remove(start) - size)
        return start

    def give_back(self, start: int, size: int) -> None:
        if start + size in self.size_by_start:
            size += self.remove(start + size)
        if start in self.start_by_end:
            start = self.start_by_end[start]
            size += self.remove(start)
        self.add(start, size)

    def add(self, start: int, size: int) -> None:
        if size:
            bisect.insort(self.by_size, (size, start))
            self.size_by_start[start] = size
            self.start_by_end[start + size] = start

    def remove(self, start: int) -> int:
        size = self.size_by_start.pop(start)
        del self.start_by_end[start + size]
        del self.by_size[bisect.bisect_left(self.by_size, (size, start))]
        return size
