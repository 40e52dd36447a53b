"""Times CUDA IPC against in-band tensors."""

import statistics
import time

from .memory import MEGABYTE, region, same, values


def milliseconds(*arguments, call):
    times = []
    for _ in range(23):
        began = time.perf_counter()
        call(*arguments)
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times[3:])


def print_times(clients, kinds):
    print("\nMedian milliseconds a request, for Y = X + X\n")
    print(
        "| Model | Protocol | Tensor | In-band | CUDA IPC | Ratio |\n|---|---|---|---:|---:|---:|"
    )
    for kind, client, size in ((k, c, s) for k in kinds for c in clients for s in (4, 64)):
        model, x = f"double_{kind}", values(size * MEGABYTE // 4)
        with region(client, 2 * x.nbytes) as memory:
            far = milliseconds(model, {"X": x}, {"Y": None}, call=client.infer)
            outputs = {"Y": (memory.name, x.nbytes, x.nbytes)}
            near = milliseconds(model, {"X": memory.put(x)}, outputs, call=client.infer)
            same(memory.get(x, x.nbytes), 2 * x)
        row = [kind, type(client).__name__, f"{size} MiB", f"{far:.1f}", f"{near:.2f}"]
        print(f"| {' | '.join(row)} | {near / far:.3f} |")
