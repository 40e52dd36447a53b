"""The code of a worker process, which runs one instance of a Python model for the server.

`boot.py` starts the process and calls `main.serve`, which runs the server's commands on the main
thread. The server's `src/process/mod.rs` describes the two channels between the processes.

- `wire`, `arena` and `free_list` carry frames and tensors.
- `messages` lets any thread talk to the server at any time.
- `loading`, `imports` and `writes` import the model, in a way that a restart can repeat.
- `tensor`, `dlpack`, `requests`, `responses`, `config`, `errors`, `logger` and `metrics` hold the
  classes of `triton_python_backend_utils`. Their public names are Triton's, and must not change.
- `backpressure` and `readiness` decide when a response sender waits, and call `is_ready`.

Everything here must run on Python 3.9, with no package but NumPy.
"""
