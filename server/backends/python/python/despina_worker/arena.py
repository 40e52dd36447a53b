"""The shared memory through which large tensors pass between the server and this process.

The server allocates in the first half, and this process in the second. Each side tells the other,
in its next frame, which of the other's blocks it has released.
"""

from __future__ import annotations

import collections
import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np

from .errors import TritonModelException
from .free_list import FreeList

PAGE_BYTES = 4096


class Arena:
    """This process's side of the shared memory."""

    def __init__(self, descriptor: int, capacity: int) -> None:
        mapping = mmap.mmap(descriptor, 0)
        os.close(descriptor)
        # A core dump would allocate a page for every hole in the file.
        mapping.madvise(mmap.MADV_DONTDUMP)
        # The file begins with a header that only the server uses.
        self.memory = memoryview(mapping)[len(mapping) - capacity :]
        self.address = np.frombuffer(self.memory, np.uint8, 1).ctypes.data
        self.half_bytes = capacity // 2

        self.free_list = FreeList(self.half_bytes, self.half_bytes)
        # This maps the offset of each of our blocks that the server still uses to its size.
        self.allocated: dict[int, int] = {}
        self.allocation_lock = threading.Lock()

        # These are the server's blocks that some array still views, by their offsets.
        self.borrowed: dict[int, weakref.ref[Any]] = {}
        # These are the server's blocks that no array views any more, until the server is told.
        self.released: collections.deque[int] = collections.deque()
        # Only the thread that holds this lock may take blocks out of `released`.
        self.release_lock = threading.Lock()

    def borrow(self, offset: int, size: int) -> Any:
        """Returns a server's block as an array of bytes. It is released when its last view goes."""

        def release(_: object) -> None:
            del self.borrowed[offset]
            self.released.append(offset)

        block = np.frombuffer(self.memory, np.uint8, size, offset)
        self.borrowed[offset] = weakref.ref(block, release)
        return block

    def find_borrowed(self, array: Any) -> tuple[int, int] | None:
        """Returns the offsets of the borrowed block that an array lies in, and of the array itself.

        Returns None unless the array is a contiguous view of such a block.
        """
        block = array.base
        if type(block) is not np.ndarray or not array.flags.c_contiguous:
            return None
        block_offset = block.ctypes.data - self.address
        if block_offset not in self.borrowed:
            return None
        return block_offset, array.ctypes.data - self.address

    def take_released(self) -> list[int]:
        """Returns the blocks released so far. Another thread may be adding to them meanwhile."""
        return [self.released.popleft() for _ in range(len(self.released))]

    def store(self, array: Any) -> int:
        """Copies an array into a new block in our half, and returns the block's offset."""
        padding = -array.nbytes % PAGE_BYTES
        size = array.nbytes + padding
        with self.allocation_lock:
            offset = self.free_list.allocate(size)
            if offset is None:
                raise TritonModelException(
                    f"a tensor of {array.nbytes} bytes does not fit in the {self.half_bytes} that "
                    "an instance may have under way"
                )
            self.allocated[offset] = size
        np.ndarray(array.shape, array.dtype, self.memory, offset)[...] = array
        return offset

    def free(self, offsets: list[int]) -> None:
        """Frees blocks in our half."""
        with self.allocation_lock:
            for offset in offsets:
                self.free_list.free(offset, self.allocated.pop(offset))
