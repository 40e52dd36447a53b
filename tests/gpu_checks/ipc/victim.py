"""A client that keeps a large region in use until it is killed."""

import sys

from .clients import Grpc, Http
from .memory import MEGABYTE, region, values


def be_the_victim(protocol, address, kind):
    client = {"Http": Http, "Grpc": Grpc}[protocol](address)
    with region(client, 1024 * MEGABYTE) as memory:
        inputs = {"X": memory.put(values(MEGABYTE))}
        outputs = {"Y": (memory.name, 4 * MEGABYTE, 4 * MEGABYTE)}
        for turn in range(10_000):
            client.infer(f"double_{kind}", inputs, outputs)
            if turn == 3:
                print("busy", flush=True)


if __name__ == "__main__":
    be_the_victim(*sys.argv[1:])
