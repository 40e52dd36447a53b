"""A best-fit allocator of offsets in a range of memory. It never walks the blocks in use."""

from __future__ import annotations

import bisect


class FreeList:
    """The free ranges of the memory. Adjacent ranges are always merged."""

    def __init__(self, start: int, size: int) -> None:
        # This holds the size and the start of each free range, in ascending order.
        self.by_size: list[tuple[int, int]] = []
        self.size_by_start: dict[int, int] = {}
        self.start_by_end: dict[int, int] = {}
        self._add(start, size)

    def allocate(self, size: int) -> int | None:
        """Allocates from the smallest range that fits, so the large range at the end is used last.

        Returns the block's offset, or None if no range fits.
        """
        index = bisect.bisect_left(self.by_size, (size, 0))
        if index == len(self.by_size):
            return None
        start = self.by_size[index][1]
        available = self._remove(start)
        self._add(start + size, available - size)
        return start

    def free(self, start: int, size: int) -> None:
        """Frees a block, and merges it with the free ranges on either side."""
        if start + size in self.size_by_start:
            size += self._remove(start + size)
        if start in self.start_by_end:
            start = self.start_by_end[start]
            size += self._remove(start)
        self._add(start, size)

    def _add(self, start: int, size: int) -> None:
        if size:
            bisect.insort(self.by_size, (size, start))
            self.size_by_start[start] = size
            self.start_by_end[start + size] = start

    def _remove(self, start: int) -> int:
        """Removes the free range that begins at `start`, and returns its size."""
        size = self.size_by_start.pop(start)
        del self.start_by_end[start + size]
        del self.by_size[bisect.bisect_left(self.by_size, (size, start))]
        return size
