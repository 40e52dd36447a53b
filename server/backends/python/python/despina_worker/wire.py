"""Frames to and from the server. Its `wire.rs` describes them."""

from __future__ import annotations

import json
import os
import signal
import struct
from collections.abc import Container, Iterable
from typing import Any, NoReturn

import numpy as np

from .arena import Arena
from .tensor import DTYPES, STRING, Tensor, deserialize_bytes_tensor, serialize_byte_tensor

SIZES = struct.Struct("<II")
# A smaller tensor goes in the frame, until that is this large.
SHARED_FROM, MAX_BLOB = 16 << 10, 1 << 20

# The parts inside json.dumps and json.loads, whose wrapping is most of a small message's cost.
scan = json.JSONDecoder().scan_once  # type: ignore[attr-defined]
pieces = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None,
    json.JSONEncoder().default,
    json.encoder.encode_basestring_ascii,
    None,
    ":",
    ",",
    False,
    False,
    True,
)


def encode(value: Any) -> str:
    return "".join(pieces(value, 0))


def server_has_gone() -> NoReturn:
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


class Link:
    def __init__(self, source: int, target: int, arena: Arena) -> None:
        self.source, self.target, self.arena, self.unread = source, target, arena, b""
        # The last head each way. What repeats is not parsed or encoded again.
        self.head = self.lead = b""
        self.parsed: Any = None
        self.said: Any = None

    def receive(self) -> tuple[str, Any, bytearray]:
        """The operation, its argument, which must not be changed, and the blob."""
        data = self.unread or self.read()
        while len(data) < SIZES.size:
            data += self.read()
        head_size, blob_size = SIZES.unpack_from(data)
        start = SIZES.size + head_size
        end = start + blob_size
        if len(data) < end:
            parts = bytearray(data)
            while len(parts) < end:
                parts += self.read()
            data = bytes(parts)
        head, self.unread = data[SIZES.size : start], data[end:]
        if head != self.head:
            self.head, self.parsed = head, scan(head.decode(), 0)[0]
        operation, argument, returned = self.parsed
        if returned:
            self.arena.free(returned)
        return operation, argument, bytearray(data[start:end])

    def read(self) -> bytes:
        try:
            return os.read(self.source, 64 << 10) or server_has_gone()
        except ConnectionError:
            server_has_gone()

    def unpack(self, packed: list[list[Any]], blob: bytearray) -> list[Tensor]:
        tensors = []
        for name, code, shape, is_shared, offset, size in packed:
            memory: Any = blob
            if is_shared:
                memory, offset = self.arena.borrow(offset, size), 0
            tensor = Tensor.__new__(Tensor)
            tensor._name, tensor._code = name, code
            if code == STRING:
                strings = deserialize_bytes_tensor(memoryview(memory)[offset : offset + size])
                tensor._array = strings.reshape(shape)
            elif size:
                tensor._array = np.ndarray(shape, DTYPES[code], memory, offset)
            else:
                tensor._array = np.empty(shape, DTYPES[code])
            tensors.append(tensor)
        return tensors

    def send(self, body: Any, blob: bytes | bytearray, unneeded: list[int]) -> None:
        """`body` must not be changed afterwards."""
        if (body, unneeded, len(blob)) != self.said:
            head = encode((body, unneeded)).encode()
            self.said, self.lead = (
                (body, unneeded, len(blob)),
                SIZES.pack(len(head), len(blob)) + head,
            )
        frame = self.lead + blob
        sent = os.write(self.target, frame)
        while sent < len(frame):
            sent += os.write(self.target, memoryview(frame)[sent:])


class Parcel:
    """The tensors of one frame."""

    def __init__(self, arena: Arena, may_refer: bool = False) -> None:
        self.arena, self.may_refer, self.blob, self.size = arena, may_refer, bytearray(), 0
        self.stored: list[int] = []
        # Those that are still where the server put them, each with its block.
        self.referred: list[tuple[int, list[Any]]] = []

    def pack(
        self, tensors: Iterable[Tensor], wanted: Container[str] | None = None
    ) -> list[list[Any]]:
        packed, blob = [], self.blob
        for tensor in tensors:
            if wanted is not None and tensor._name not in wanted:
                continue
            array = data = tensor._array
            if tensor._code == STRING:
                data = np.frombuffer(serialize_byte_tensor(array), np.uint8)
            size, offset = data.nbytes, len(blob)
            entry = [tensor._name, tensor._code, array.shape, False, offset, size]
            self.size += size
            if (size < SHARED_FROM and offset < MAX_BLOB) or not size:
                blob += data.tobytes()
                if size & 15:
                    blob += bytes(-size & 15)
            elif self.may_refer and (found := self.arena.find(data)):
                entry[3:5] = True, found[1]
                self.referred.append((found[0], entry))
            else:
                entry[3:5] = True, self.store(data)
            packed.append(entry)
        return packed

    def store(self, array: Any) -> int:
        self.stored.append(self.arena.store(array))
        return self.stored[-1]

    def settle(self, unneeded: list[int]) -> None:
        """Copies what is in a block that the model has kept, and so may yet change."""
        released = set(unneeded)
        for block, entry in self.referred:
            if block not in released:
                entry[4] = self.store(
                    np.frombuffer(self.arena.memory, np.uint8, entry[5], entry[4])
                )

    def discard(self) -> None:
        self.arena.free(self.stored)
        self.stored, self.referred = [], []
