//! The `remote` backend: a model that lives on another KServe v2 server, such as Triton or another
//! Despina, and that is called through the client crate.
//!
//! # How a request travels
//!
//! 1. `Forwarder::submit` takes a permit for the request and starts a task for it on the model's own
//!    thread. Nothing is queued or batched here, since the other server does that.
//! 2. A step of a sequence waits at a gate until it can no longer overtake the step before it.
//! 3. The task converts the request to the client crate's type, and makes a call: a unary call for
//!    an ordinary model, and a stream for a decoupled model. The steps of a decoupled model's
//!    sequence share one stream.
//! 4. Each response is converted back and sent to the caller. If the caller goes, the call is
//!    dropped, which cancels it on the other server.
//!
//! # Which file does what
//!
//! | File | Job |
//! |---|---|
//! | `backend` | Checks a config and loads the model |
//! | `target` | Reads the other server's address and credentials from the config |
//! | `remote_config` | Completes the config from the other server's, or checks it against that |
//! | `forward` | Forwards requests and responses |
//! | `convert` | Converts requests, responses and errors between core's types and the client's |
//! | `sequence_stream` | Carries a decoupled model's sequence on one stream |
//! | `runtime` | Runs the model's thread |
//!
//! This crate must know no frontend, and nothing of the other server beyond its protocol.

mod backend;
mod convert;
mod forward;
mod remote_config;
mod runtime;
mod sequence_stream;
mod target;

pub use self::backend::RemoteBackend;

const BACKEND_NAME: &str = "remote";
