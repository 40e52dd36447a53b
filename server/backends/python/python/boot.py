"""The script that the interpreter is started with. It gets all other code from the server.

The server's `src/process/spawn.rs` is the other half of this file. Any Python 3 must be able to
parse it, so that a version that is too old can say what is wrong.
"""

import sys

# `python -c` puts the working directory on the path, but that folder is not the model's.
sys.path[:] = [entry for entry in sys.path if entry]

import array  # noqa: E402
import fcntl  # noqa: E402
import json  # noqa: E402
import os  # noqa: E402
import signal  # noqa: E402
import socket  # noqa: E402
import struct  # noqa: E402
import zipfile  # noqa: E402

# The `fcntl` module has this constant only in recent versions.
F_SETSIG = 10
# This is `TritonError.UNAVAILABLE`.
UNAVAILABLE = 4


def die_with_server(kill_pipe: int) -> None:
    """Has the kernel kill our whole process group when the server's end of the pipe closes."""
    fcntl.fcntl(kill_pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(kill_pipe, F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(kill_pipe, fcntl.F_SETFL, os.O_ASYNC)


def receive_modules(commands: socket.socket, zip_descriptor: int) -> int:
    """Reads the `boot` command, makes its modules importable, and returns the arena's capacity."""
    with commands.makefile("rb") as stream:
        header_size, _blob_size = struct.unpack("<II", stream.read(8))
        header = stream.read(header_size)
    _operation, (sources, arena_capacity), _released = json.loads(header.decode())
    # In a zip file, the modules can also be imported by processes that the model starts.
    with open(zip_descriptor, "wb", closefd=False) as file, zipfile.ZipFile(file, "w") as archive:
        for name, source in sources:
            archive.writestr(name, source)
    sys.path.insert(0, "/proc/" + str(os.getpid()) + "/fd/" + str(zip_descriptor))
    return int(arena_capacity)


def find_problem(version: str) -> str:
    """Returns why this interpreter cannot run a model, or an empty string if it can."""
    if sys.hexversion < 0x030900F0:
        return "is Python " + version + ", but 3.9 or later is needed"
    try:
        import numpy  # noqa: F401
    except ImportError as error:
        return "lacks NumPy (" + str(error) + "); run: " + sys.executable + " -m pip install numpy"
    return ""


def send_result(result_socket: int, version: str, problem: str) -> None:
    """Sends the result of the `boot` command, in a frame with no blob and no released blocks."""
    error = [UNAVAILABLE, sys.executable + " " + problem] if problem else None
    messages_sent = 0
    header = json.dumps([[messages_sent, error, version], []]).encode()
    os.write(result_socket, struct.pack("<II", len(header), 0) + header)


def boot() -> None:
    # Standard input is the command socket. It is moved, so that the model cannot read from it.
    commands = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    ancillary_data = commands.recvmsg(1, 256, socket.MSG_CMSG_CLOEXEC)[1]
    _level, _type, descriptor_bytes = ancillary_data[0]
    descriptors = array.array("i", descriptor_bytes)
    kill_pipe, result_socket, message_socket, arena_descriptor, zip_descriptor = descriptors
    die_with_server(kill_pipe)
    arena_capacity = receive_modules(commands, zip_descriptor)

    version = ".".join(map(str, sys.version_info[:2]))
    problem = find_problem(version)
    send_result(result_socket, version, problem)
    if not problem:
        from despina_worker.main import serve

        serve(commands.detach(), result_socket, message_socket, arena_descriptor, arena_capacity)


boot()
