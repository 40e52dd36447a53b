//! Triton's Python backend, and the backends that are written in Python: `pytorch`, `vllm`, and those
//! in `--backend-directory`.
//!
//! Each instance of a model is a *worker process*, which Triton calls a stub process. It is the
//! user's own interpreter, running the code in this crate's `python/` folder. That code is embedded
//! in the binary and has no native part, so any Python from 3.9 with NumPy will do.
//!
//! # How a request travels
//!
//! 1. Core's scheduler queues and batches it, and hands the batch to a `PythonInstance`.
//! 2. The instance's thread encodes the batch as one frame, writes that to the worker process, and
//!    waits for the result. Large tensors go through shared memory.
//! 3. In the worker process, `despina_worker/main.py` calls the model's `execute`.
//! 4. The result holds a response for each request, which the instance's thread delivers. A
//!    decoupled model's requests stay open instead, and their response senders answer them later
//!    over a second channel. BLS requests, logs and metrics use that channel too.
//!
//! # Which file does what
//!
//! | Job | Files |
//! |---|---|
//! | Loading, up to a complete config | `backend`, `options`, `script`, `model_files` |
//! | Choosing the interpreter | `interpreter`, `archives` |
//! | Starting the instances | `plan`, `launcher`, `language`, `callees` |
//! | Executing batches | `scheduler`, `instance` |
//! | Restarting a process, on the files that were loaded | `supervisor`, `snapshot`, `modules` |
//! | Talking to one process | `process/`, `wire`, `arena`, `free_list` |
//!
//! This crate must know no frontend and no other backend. A BLS request reaches another model
//! through the repository, as a client's request does.

mod archives;
mod arena;
mod backend;
mod callees;
mod free_list;
mod instance;
mod interpreter;
mod language;
mod launcher;
mod model_files;
mod modules;
mod options;
mod plan;
mod process;
mod scheduler;
mod script;
mod snapshot;
mod supervisor;
mod wire;

pub use self::{
    backend::backends,
    interpreter::describe_interpreter,
    options::{PythonOptions, RepositoryHandle},
    process::fuzzing,
};
