"""HTTP/2 frames, for tests that must choose what a gRPC client sends, and when."""

DATA, HEADERS, RESET, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
END_STREAM = ACK = 1
END_HEADERS = 4


def frame(kind, flags, stream, payload):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


OPENING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0, b"")


def grpc_call(stream, method):
    path = f"/inference.GRPCInferenceService/{method}".encode()
    # In HPACK: POST, http, and that path.
    return frame(HEADERS, END_HEADERS, stream, b"\x83\x86\x04" + bytes([len(path)]) + path)


def window_update(stream, byte_count):
    return frame(WINDOW_UPDATE, 0, stream, byte_count.to_bytes(4))


def frames(reader):
    """The kind, flags, stream and payload of each frame, until the connection closes."""
    while head := reader.read(9):
        yield head[3], head[4], int.from_bytes(head[5:]), reader.read(int.from_bytes(head[:3]))


def handshake(client):
    """Waits for the server's settings and its window, and gives the frames after them."""
    client.sendall(OPENING)
    incoming = frames(client.makefile("rb"))
    next(kind for kind, flags, _, _ in incoming if (kind, flags) == (SETTINGS, 0))
    client.sendall(frame(SETTINGS, ACK, 0, b""))
    next(kind for kind, *_ in incoming if kind == WINDOW_UPDATE)
    return incoming
