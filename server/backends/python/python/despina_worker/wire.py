"""Reads and writes the frames that this process exchanges with the server.

The server's `src/wire.rs` describes the format, and names the fields of each array in a header.
This code runs for every request, so it avoids calls and objects that it can do without.
"""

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

# A frame begins with the sizes of its header and its blob.
PREFIX = struct.Struct("<II")
# A tensor of at least this size goes into the arena, and a smaller tensor into the blob.
MIN_ARENA_TENSOR_BYTES = 16 << 10
# Once the blob is this large, small tensors go into the arena too.
MAX_BLOB_BYTES = 1 << 20
BLOB_ALIGNMENT = 16

# A tensor travels as `[name, data_type, shape, is_in_arena, offset, byte_size]`.
WireTensor = list[Any]
IS_IN_ARENA = 3
OFFSET = 4
BYTE_SIZE = 5

# These are the cores of `json.loads` and `json.dumps`, whose wrappers would be most of the cost of
# a small frame. The encoder takes only positional arguments.
scan_json = json.JSONDecoder().scan_once  # type: ignore[attr-defined]
encode_json_chunks = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None,  # markers
    json.JSONEncoder().default,
    json.encoder.encode_basestring_ascii,
    None,  # indent
    ":",  # key_separator
    ",",  # item_separator
    False,  # sort_keys
    False,  # skipkeys
    True,  # allow_nan
)


def to_json(value: Any) -> str:
    return "".join(encode_json_chunks(value, 0))


def exit_without_server() -> NoReturn:
    """Kills this process and all that it has started, because the server has gone."""
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


class FrameChannel:
    """Receives frames from one file descriptor, and sends frames to another or to the same."""

    def __init__(self, read_descriptor: int, write_descriptor: int, arena: Arena) -> None:
        self.read_descriptor = read_descriptor
        self.write_descriptor = write_descriptor
        self.arena = arena
        # These bytes have been read, and belong to the next frame.
        self.unread = b""
        # Successive headers are often equal, so the last header in each direction is cached.
        self.last_received_bytes = b""
        self.last_received_header: Any = None
        self.last_sent_bytes = b""
        self.last_sent_header: Any = None

    def receive(self) -> tuple[str, Any, bytearray]:
        """Returns the next frame's operation, argument and blob.

        The argument may be returned again for a later frame, so the caller must not change it.
        """
        data = self.unread or self.read_some()
        while len(data) < PREFIX.size:
            data += self.read_some()
        header_size, blob_size = PREFIX.unpack_from(data)
        blob_start = PREFIX.size + header_size
        frame_end = blob_start + blob_size
        if len(data) < frame_end:
            buffer = bytearray(data)
            while len(buffer) < frame_end:
                buffer += self.read_some()
            data = bytes(buffer)
        header = data[PREFIX.size : blob_start]
        self.unread = data[frame_end:]
        if header != self.last_received_bytes:
            self.last_received_header = scan_json(header.decode(), 0)[0]
            self.last_received_bytes = header
        operation, argument, released = self.last_received_header
        if released:
            self.arena.free(released)
        return operation, argument, bytearray(data[blob_start:frame_end])

    def read_some(self) -> bytes:
        try:
            return os.read(self.read_descriptor, 64 << 10) or exit_without_server()
        except ConnectionError:
            exit_without_server()

    def decode_tensors(self, wire_tensors: list[WireTensor], blob: bytearray) -> list[Tensor]:
        """Returns a frame's tensors. Apart from strings, they view the blob or the arena."""
        tensors = []
        for name, data_type, shape, is_in_arena, offset, byte_size in wire_tensors:
            memory: Any = blob
            if is_in_arena:
                memory = self.arena.borrow(offset, byte_size)
                offset = 0
            # The constructor's checks are not needed for what the server sends.
            tensor = Tensor.__new__(Tensor)
            tensor._name = name
            tensor._data_type = data_type
            if data_type == STRING:
                strings = deserialize_bytes_tensor(memoryview(memory)[offset : offset + byte_size])
                tensor._array = strings.reshape(shape)
            elif byte_size:
                tensor._array = np.ndarray(shape, DTYPES[data_type], memory, offset)
            else:
                tensor._array = np.empty(shape, DTYPES[data_type])
            tensors.append(tensor)
        return tensors

    def send(self, body: Any, blob: bytes | bytearray, released: list[int]) -> None:
        """Sends a frame. `body` is cached, so the caller must not change it afterwards."""
        cache_key = (body, released, len(blob))
        if cache_key != self.last_sent_header:
            header = to_json((body, released)).encode()
            self.last_sent_bytes = PREFIX.pack(len(header), len(blob)) + header
            self.last_sent_header = cache_key
        frame = self.last_sent_bytes + blob
        written = os.write(self.write_descriptor, frame)
        while written < len(frame):
            written += os.write(self.write_descriptor, memoryview(frame)[written:])


class FrameBuilder:
    """Collects the tensors of one frame for the server, in its blob or in the arena."""

    def __init__(self, arena: Arena, may_alias_inputs: bool = False) -> None:
        """With `may_alias_inputs`, a tensor that views an input's block is left in that block.

        The caller must then call `copy_kept_aliases` before it sends the frame.
        """
        self.arena = arena
        self.may_alias_inputs = may_alias_inputs
        self.blob = bytearray()
        self.tensor_bytes = 0
        self.stored_blocks: list[int] = []
        # Each tensor that was left in an input's block is listed with that block's offset.
        self.aliases: list[tuple[int, WireTensor]] = []

    def add_tensors(
        self, tensors: Iterable[Tensor], wanted_names: Container[str] | None = None
    ) -> list[WireTensor]:
        """Adds the wanted tensors to the frame, and returns their descriptions for its header."""
        wire_tensors = []
        blob = self.blob
        for tensor in tensors:
            if wanted_names is not None and tensor._name not in wanted_names:
                continue
            array = tensor._array
            data = array
            if tensor._data_type == STRING:
                data = np.frombuffer(serialize_byte_tensor(array), np.uint8)
            byte_size = data.nbytes
            offset = len(blob)
            wire_tensor = [tensor._name, tensor._data_type, array.shape, False, offset, byte_size]
            self.tensor_bytes += byte_size
            if (byte_size < MIN_ARENA_TENSOR_BYTES and offset < MAX_BLOB_BYTES) or not byte_size:
                blob += data.tobytes()
                if padding := -byte_size % BLOB_ALIGNMENT:
                    blob += bytes(padding)
            elif self.may_alias_inputs and (borrowed := self.arena.find_borrowed(data)):
                block_offset, array_offset = borrowed
                wire_tensor[IS_IN_ARENA] = True
                wire_tensor[OFFSET] = array_offset
                self.aliases.append((block_offset, wire_tensor))
            else:
                wire_tensor[IS_IN_ARENA] = True
                wire_tensor[OFFSET] = self.store(data)
            wire_tensors.append(wire_tensor)
        return wire_tensors

    def store(self, array: Any) -> int:
        offset = self.arena.store(array)
        self.stored_blocks.append(offset)
        return offset

    def copy_kept_aliases(self, released: list[int]) -> None:
        """Copies each tensor that lies in an input which the model has kept, and may yet change."""
        released_blocks = set(released)
        for block_offset, wire_tensor in self.aliases:
            if block_offset not in released_blocks:
                data = np.frombuffer(
                    self.arena.memory, np.uint8, wire_tensor[BYTE_SIZE], wire_tensor[OFFSET]
                )
                wire_tensor[OFFSET] = self.store(data)

    def discard(self) -> None:
        """Frees the blocks of tensors that will not be sent after all."""
        self.arena.free(self.stored_blocks)
        self.stored_blocks = []
        self.aliases = []
