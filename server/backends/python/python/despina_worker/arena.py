"""The memory that we share with the server. It writes in the first half, and we in the second."""

from __future__ import annotations

import collections
import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np

from .errors import TritonModelException
from .gaps import Gaps

PAGE = 4096


class Arena:
    def __init__(self, descriptor: int, capacity: int) -> None:
        whole = mmap.mmap(descriptor, 0)
        os.close(descriptor)
        # A core dump would give every hole a page.
        whole.madvise(mmap.MADV_DONTDUMP)
        self.memory = memoryview(whole)[len(whole) - capacity :]
        self.address = np.frombuffer(self.memory, np.uint8, 1).ctypes.data
        self.half = capacity // 2
        self.gaps = Gaps(self.half, self.half)
        # The size of each block of ours that the server has not given back, by its start.
        self.used: dict[int, int] = {}
        self.allocating = threading.Lock()
        # The server's blocks that some array still views, and those that none does any more.
        self.borrowed: dict[int, weakref.ref[Any]] = {}
        self.unneeded: collections.deque[int] = collections.deque()
        # Held while the server is told of those.
        self.telling = threading.Lock()

    def borrow(self, offset: int, size: int) -> Any:
        """An array of bytes. Its block stays ours for as long as any view of it lives."""

        def release(_: object) -> None:
            del self.borrowed[offset]
            self.unneeded.append(offset)

        block = np.frombuffer(self.memory, np.uint8, size, offset)
        self.borrowed[offset] = weakref.ref(block, release)
        return block

    def find(self, array: Any) -> tuple[int, int] | None:
        """If an array is one piece of a borrowed block, that block's offset and its own."""
        block = array.base
        if type(block) is not np.ndarray or not array.flags.c_contiguous:
            return None
        start = block.ctypes.data - self.address
        return (start, array.ctypes.data - self.address) if start in self.borrowed else None

    def take_unneeded(self) -> list[int]:
        return [self.unneeded.popleft() for _ in range(len(self.unneeded))]

    def store(self, array: Any) -> int:
        """Copies an array into a block of ours."""
        size = array.nbytes + -array.nbytes % PAGE
        with self.allocating:
            start = self.gaps.take(size)
            if start is None:
                raise TritonModelException(
                    f"a tensor of {array.nbytes} bytes does not fit in the {self.half} that an "
                    "instance may have under way"
                )
            self.used[start] = size
        np.ndarray(array.shape, array.dtype, self.memory, start)[...] = array
        return start

    def free(self, offsets: list[int]) -> None:
        with self.allocating:
            for offset in offsets:
                self.gaps.give_back(offset, self.used.pop(offset))
