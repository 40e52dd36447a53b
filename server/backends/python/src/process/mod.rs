//! One worker process, from its start until it has been reaped.
//!
//! The server and the worker talk over two channels, both of which carry the frames of `wire.rs`.
//!
//! - **Commands** go from the server to the worker's main thread, one at a time: `boot`, `load`,
//!   `initialize`, `execute` and so on. The thread that sends a command reads its **result** itself,
//!   so an ordinary request needs no hand-off between the server's threads.
//! - **Messages** come from any of the worker's threads at any time: a response sender's responses,
//!   BLS requests, log lines and metrics. A listener thread handles them in order. A message with an
//!   id gets an **answer** on the same socket.
//!
//! Each result says how many messages the worker sent before it, and the result is held until those
//! have been handled. That puts both channels in one order.
//!
//! | File | Job |
//! |---|---|
//! | `spawn` | Starts the process, hands it its code, and reaps it |
//! | `messages` | Lists the messages, and dispatches each |
//! | `message_socket` | Sends answers without ever waiting for the worker |
//! | `open_requests` | Holds the replies of requests that the model has not ended |
//! | `backpressure`, `stall` | Bound what a decoupled model may send to a slow caller |
//! | `bls`, `tenants` | Run the model's requests to other models |
//! | `services`, `metrics` | Hold what all of a model's processes share |
//! | `readiness` | Remembers what the model's `is_ready` returned |
//! | `stdio` | Relays what the process prints |

mod backpressure;
mod bls;
#[doc(hidden)]
pub mod fuzzing;
mod message_socket;
mod messages;
mod metrics;
mod open_requests;
mod readiness;
mod services;
mod spawn;
mod stall;
mod stdio;
mod tenants;

use std::{
    io::{self, BufReader, Write},
    ops::Deref,
    os::unix::net::UnixStream,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use despina_core::{backend::OnCancel, scratch::Scratch, tasks::Tasks};
use despina_tensor::{Error, Result};
use parking_lot::{Condvar, Mutex};
use procfs_core::{FromRead, process::StatM};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use self::{
    bls::BlsRequests, message_socket::MessageSocket, open_requests::OpenRequests,
    readiness::Readiness, stdio::StdioRelay,
};
pub use self::{
    open_requests::RequestKey, services::ModelServices, spawn::spawn, tenants::SeenTenants,
};
use crate::{
    arena::Arena,
    wire::{FrameBuilder, ReceivedFrame, WireError},
};

/// The number that the worker gives a message which it wants answered. Other messages have 0.
type MessageId = u64;

/// The server's side of one worker process. It is shared by the instance's thread, the listener
/// thread and the reaper thread, and may outlive the process itself.
pub struct WorkerProcess {
    pub arena: Arena,
    pub open_requests: OpenRequests,
    has_served: AtomicBool,
    pub services: Arc<ModelServices>,
    bls_requests: BlsRequests,
    pid: Pid,
    /// Commands and results have a socket each. On a single socket, the thread that waits for a
    /// result would also be woken when the worker read the command.
    command_socket: UnixStream,
    result_socket: UnixStream,
    /// This lock is held from a command until its result.
    result_reader: Mutex<ResultReader>,
    message_socket: Arc<MessageSocket>,
    /// The executor that waits for BLS responses and for callers. Most workers never start it.
    tasks: OnceLock<Result<Tasks>>,
    status: Mutex<WorkerStatus>,
    status_changed: Condvar,
}

struct ResultReader {
    reader: BufReader<UnixStream>,
    /// The timeout that the two sockets have now, which is set again only when it changes.
    timeout: Option<Duration>,
}

#[derive(Default)]
struct WorkerStatus {
    messages_handled: u64,
    /// Whether the listener thread has stopped, so that no further message will be handled.
    has_stopped_listening: bool,
    /// Why the server killed the process, worded to follow "its Python process".
    kill_reason: Option<String>,
    /// How the process ended, worded likewise. Once this is set, its id may be another process's.
    exit_description: Option<String>,
    readiness: Readiness,
}

/// The header of a command's result, which arrives as an array of these fields.
#[derive(Deserialize)]
struct CommandResult<T> {
    /// The number of messages that the worker had sent when it sent this result.
    messages_sent: u64,
    error: Option<WireError>,
    value: Option<T>,
}

/// Why a command has no value.
pub struct CommandFailure {
    pub error: Error,
    /// Whether the process died without having read the command, which another may therefore run.
    pub can_resend: bool,
}

/// Owns a worker process. Dropping it kills the process, and waits until the process has gone.
pub struct WorkerGuard {
    process: Arc<WorkerProcess>,
    relays: Vec<StdioRelay>,
    /// The process's own temporary folder, which is deleted once the process has ended.
    pub scratch: Option<Scratch>,
    _kill_on_cancel: OnCancel,
}

impl WorkerProcess {
    /// Sends a command's frame, and waits for the result.
    ///
    /// The inner error is an exception that the worker reports. The outer error means that the
    /// process has ended, or has been killed for taking longer than `timeout`.
    pub fn exchange<T: DeserializeOwned>(
        &self,
        command: &[u8],
        timeout: Option<Duration>,
    ) -> Result<(Result<T>, ReceivedFrame<'_>), CommandFailure> {
        let mut results = self.result_reader.lock();
        if results.timeout != timeout {
            results.timeout = timeout;
            let _ = self.result_socket.set_read_timeout(timeout);
            let _ = self.command_socket.set_write_timeout(timeout);
        }
        let (result, frame): (CommandResult<T>, _) = (&self.command_socket)
            .write_all(command)
            .and_then(|()| ReceivedFrame::read(&mut results.reader, &self.arena))
            .map_err(|error| self.kill_after_failed_command(&error, timeout))?;
        self.status_changed.wait_while(&mut self.status.lock(), |status| {
            status.messages_handled < result.messages_sent && !status.has_stopped_listening
        });
        let value = match (result.error, result.value) {
            (Some(error), _) => Err(error.into()),
            (None, Some(value)) => Ok(value),
            // Python's `None` is a valid value only if `T` can be read from `null`.
            (None, None) => serde_json::from_value(serde_json::Value::Null)
                .map_err(|error| Error::internal(error.to_string())),
        };
        Ok((value, frame))
    }

    fn kill_after_failed_command(
        &self,
        error: &io::Error,
        timeout: Option<Duration>,
    ) -> CommandFailure {
        use io::ErrorKind::*;
        let reason = match (error.kind(), timeout) {
            (WouldBlock | TimedOut, Some(timeout)) => {
                Some(format!("took longer than its limit of {timeout:?}"))
            }
            _ => protocol_violation(error),
        };
        self.kill(reason);
        let exit_error = self.wait_for_exit();
        // A socket that is closed with unread bytes resets its peer, so a reset shows that the
        // worker never read the command.
        let was_reset = self.command_socket.take_error().is_ok_and(|pending| pending.is_some());
        let can_resend = was_reset || matches!(error.kind(), BrokenPipe | ConnectionReset);
        CommandFailure { error: exit_error, can_resend }
    }

    /// Runs a command that has no tensors in either direction, and returns its value.
    pub fn run_command<T: DeserializeOwned>(
        &self,
        operation: &str,
        arguments: impl Serialize,
        timeout: Option<Duration>,
    ) -> Result<T> {
        let command = FrameBuilder::new(&self.arena).finish(operation, &arguments);
        let (value, _frame) = self.exchange(&command, timeout).map_err(|failure| failure.error)?;
        value
    }

    /// Kills the process and all that it has started. The first `reason` given is the one reported.
    pub fn kill(&self, reason: Option<String>) {
        let mut status = self.status.lock();
        if status.exit_description.is_none() {
            status.kill_reason = status.kill_reason.take().or(reason);
            let _ = kill_process_group(self.pid, Signal::KILL);
        }
    }

    /// Waits until the process has ended and all its messages have been handled. Returns the error
    /// for the requests that it still held.
    pub fn wait_for_exit(&self) -> Error {
        let mut status = self.status.lock();
        self.status_changed.wait_while(&mut status, |status| {
            status.exit_description.is_none() || !status.has_stopped_listening
        });
        let description = status.exit_description.as_deref().unwrap_or_default();
        Error::internal(format!("its Python process {description}"))
    }

    /// Waits until the process has ended, or until `timeout` has passed.
    pub fn wait_for_exit_within(&self, timeout: Duration) {
        let is_alive = |status: &mut WorkerStatus| status.exit_description.is_none();
        self.status_changed.wait_while_for(&mut self.status.lock(), is_alive, timeout);
    }

    pub fn is_alive(&self) -> bool {
        self.status.lock().exit_description.is_none()
    }

    /// Returns the size of the process's resident memory that is neither a file's nor shared, which
    /// Linux calls `RssAnon`. Returns 0 if that cannot be read.
    pub fn anonymous_bytes(&self) -> usize {
        let Ok(pages) = StatM::from_file(format!("/proc/{}/statm", self.pid.as_raw_pid())) else {
            return 0;
        };
        pages.resident.saturating_sub(pages.shared) as usize * rustix::param::page_size()
    }

    /// Returns why the process is not ready, or `None` if it is ready.
    pub fn problem(&self) -> Option<String> {
        let status = self.status.lock();
        match &status.exit_description {
            Some(description) => Some(format!("its Python process {description}")),
            None => status.readiness.problem(Instant::now()),
        }
    }

    /// Gives a quick `is_ready` the time to answer, so that its model is ready once it is loaded.
    pub fn wait_for_first_readiness(&self) {
        let is_pending = |status: &mut WorkerStatus| {
            status.exit_description.is_none() && matches!(status.readiness, Readiness::Pending)
        };
        let timeout = readiness::FIRST_REPORT_TIMEOUT;
        self.status_changed.wait_while_for(&mut self.status.lock(), is_pending, timeout);
    }

    /// Records that the process has returned the result of a batch, which resets its back-off.
    pub fn mark_served(&self) {
        self.has_served.store(true, Relaxed);
    }

    pub fn has_served(&self) -> bool {
        self.has_served.load(Relaxed)
    }

    /// Answers a message with what `build` returns. `build` may add tensors to the answer's frame.
    fn answer<T: Serialize>(
        &self,
        id: MessageId,
        build: impl FnOnce(&mut FrameBuilder<'_>) -> Result<T>,
    ) {
        let mut builder = FrameBuilder::new(&self.arena);
        let answer = match build(&mut builder) {
            Ok(value) => (id, None, Some(value)),
            Err(error) => (id, Some(WireError::from(error)), None),
        };
        self.message_socket.send(builder.finish("answer", &answer));
    }

    fn answer_with_error(&self, id: MessageId, error: Error) {
        self.answer::<()>(id, |_| Err(error));
    }

    /// Returns the process's executor, whose thread is started by the first call.
    fn tasks(&self) -> Result<&Tasks> {
        self.tasks.get_or_init(|| Tasks::start("python-calls")).as_ref().map_err(Error::clone)
    }

    /// Handles the worker's messages until its socket closes, and then fails its open requests.
    fn listen(self: &Arc<Self>) {
        let mut reader = BufReader::with_capacity(16 << 10, self.message_socket.socket());
        let error = loop {
            match ReceivedFrame::read(&mut reader, &self.arena) {
                Ok(((id, message), frame)) => self.handle_message(id, message, &frame),
                Err(error) => break error,
            }
            self.status.lock().messages_handled += 1;
            self.status_changed.notify_all();
            self.message_socket.wait_for_room();
        };
        self.kill(protocol_violation(&error));
        self.status.lock().has_stopped_listening = true;
        self.status_changed.notify_all();
        self.bls_requests.cancel_all();
        self.open_requests.fail_all(&self.wait_for_exit());
    }
}

/// Returns the reason to kill a process, if reading failed because the process sent a bad frame.
fn protocol_violation(error: &io::Error) -> Option<String> {
    let is_bad_frame = error.kind() == io::ErrorKind::InvalidData;
    is_bad_frame.then(|| format!("sent what we cannot read ({error})"))
}

impl Deref for WorkerGuard {
    type Target = Arc<WorkerProcess>;

    fn deref(&self) -> &Self::Target {
        &self.process
    }
}

impl Drop for WorkerGuard {
    fn drop(&mut self) {
        self.kill(None);
        self.wait_for_exit();
        for relay in &self.relays {
            relay.flush();
        }
    }
}
