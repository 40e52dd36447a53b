"""What the interpreter is started with. It takes the rest from the server, on its standard input.

Any Python 3 can parse this, so that an old one can say what is wrong.
"""

import sys

# The working directory is not the model's.
sys.path[:] = [entry for entry in sys.path if entry]

import array  # noqa: E402
import fcntl  # noqa: E402
import json  # noqa: E402
import os  # noqa: E402
import signal  # noqa: E402
import socket  # noqa: E402
import struct  # noqa: E402
import zipfile  # noqa: E402

F_SETSIG = 10


def boot() -> None:
    questions = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    passed = questions.recvmsg(1, 256, socket.MSG_CMSG_CLOEXEC)[1]
    lifeline, answers, side, arena, archive = array.array("i", passed[0][2])
    # When the server's end of this pipe closes, for any reason, the kernel kills our whole group.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    with questions.makefile("rb") as stream:
        head = stream.read(struct.unpack("<II", stream.read(8))[0])
    sources, capacity = json.loads(head.decode())[1]
    # As files, they can be imported by the processes that a model starts too.
    with open(archive, "wb", closefd=False) as file, zipfile.ZipFile(file, "w") as modules:
        for name, text in sources:
            modules.writestr(name, text)
    sys.path.insert(0, "/proc/" + str(os.getpid()) + "/fd/" + str(archive))

    problem, version = None, ".".join(map(str, sys.version_info[:2]))
    try:
        if sys.hexversion < 0x030900F0:
            problem = "is Python " + version + ", but 3.9 or later is needed"
        else:
            import numpy  # noqa: F401
    except ImportError as error:
        problem = (
            "lacks NumPy (" + str(error) + "); run: " + sys.executable + " -m pip install numpy"
        )
    answer = json.dumps(
        [[0, problem and [4, sys.executable + " " + problem], version], []]
    ).encode()
    os.write(answers, struct.pack("<II", len(answer), 0) + answer)
    if not problem:
        from despina_worker.main import serve

        serve(questions.detach(), answers, side, arena, capacity)


boot()
