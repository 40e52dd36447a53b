//! Starts a worker process, hands it its descriptors and its code, and reaps it.
//! `python/boot.py` is the other half of this file.

use std::{
    io::{self, BufReader, IoSlice, PipeWriter},
    mem::MaybeUninit,
    net::Shutdown,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{
            net::UnixStream,
            process::{CommandExt, ExitStatusExt},
        },
    },
    process::{Child, Command, ExitStatus},
    sync::Arc,
    time::Duration,
};

use despina_base::threads;
use despina_core::backend::Cancellation;
use despina_tensor::{Error, Result};
use parking_lot::Mutex;
use rustix::{
    fs::{MemfdFlags, memfd_create},
    net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg},
    process::{Pid, WaitId, WaitIdOptions, waitid},
};

use super::{
    ModelServices, ResultReader, WorkerGuard, WorkerProcess,
    message_socket::MessageSocket,
    stdio::{self, StdioRelay},
};
use crate::arena::{self, Arena};

/// Pairs each path under `python/` with the text of that file.
macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../python/", $name)))),*] };
}

const BOOT_SCRIPT: &str = include_str!("../../python/boot.py");
/// The modules that a worker process can import. A new file in `python/` must be listed here.
const SOURCES: &[(&str, &str)] = &sources![
    "c_python_backend_utils.py",
    "triton_python_backend_utils.py",
    "despina_backends/__init__.py",
    "despina_backends/naming.py",
    "despina_backends/operators.py",
    "despina_backends/pytorch.py",
    "despina_backends/vllm.py",
    "despina_worker/__init__.py",
    "despina_worker/arena.py",
    "despina_worker/backpressure.py",
    "despina_worker/config.py",
    "despina_worker/dlpack.py",
    "despina_worker/errors.py",
    "despina_worker/free_list.py",
    "despina_worker/imports.py",
    "despina_worker/loading.py",
    "despina_worker/logger.py",
    "despina_worker/main.py",
    "despina_worker/messages.py",
    "despina_worker/metrics.py",
    "despina_worker/readiness.py",
    "despina_worker/requests.py",
    "despina_worker/responses.py",
    "despina_worker/tensor.py",
    "despina_worker/wire.py",
    "despina_worker/writes.py"
];
/// The time allowed to start the interpreter and import NumPy, perhaps from a cold network disk.
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);

/// A new child process, with the server's ends of its sockets and pipes.
struct SpawnedChild {
    child: Child,
    command_socket: UnixStream,
    result_socket: UnixStream,
    result_reader: BufReader<UnixStream>,
    message_socket: UnixStream,
    /// Nothing is written to this pipe. When it closes, as it does if the server dies, the kernel
    /// kills the worker's process group.
    kill_pipe: PipeWriter,
    relays: Vec<StdioRelay>,
}

/// Runs `command`, which names an interpreter, as a worker process with its listener and reaper
/// threads. The process is killed if `cancellation` is cancelled.
pub fn spawn(
    command: Command,
    services: Arc<ModelServices>,
    cancellation: &Cancellation,
) -> Result<WorkerGuard> {
    let arena = Arena::new()?;
    let program = command.get_program().display().to_string();
    let SpawnedChild {
        child,
        command_socket,
        result_socket,
        result_reader,
        message_socket,
        kill_pipe,
        relays,
    } = spawn_child(command, &arena, &services.model_name)
        .map_err(|error| Error::unavailable(format!("cannot start {program}: {error}")))?;
    let process = Arc::new(WorkerProcess {
        arena,
        open_requests: Default::default(),
        has_served: Default::default(),
        services,
        bls_requests: Default::default(),
        pid: Pid::from_child(&child),
        command_socket,
        result_socket,
        result_reader: Mutex::new(ResultReader { reader: result_reader, timeout: None }),
        message_socket: MessageSocket::new(message_socket),
        tasks: Default::default(),
        status: Default::default(),
        status_changed: Default::default(),
    });

    let reaper = Arc::clone(&process);
    threads::spawn("python-reaper", move || {
        reaper.reap(child);
        drop(kill_pipe);
    })?;
    let listener = Arc::clone(&process);
    if let Err(error) = threads::spawn("python-listener", move || listener.listen()) {
        process.kill(None);
        return Err(error);
    }
    let cancelled = Arc::clone(&process);
    let kill = move || cancelled.kill(Some("belonged to a load that was cancelled".to_owned()));
    let _kill_on_cancel = cancellation.on_cancel(kill);
    Ok(WorkerGuard { process, relays, scratch: None, _kill_on_cancel })
}

/// Starts the child with the command socket as its standard input. The other descriptors are waiting
/// for it on that socket.
fn spawn_child(mut command: Command, arena: &Arena, model_name: &str) -> io::Result<SpawnedChild> {
    let (command_socket, worker_command_socket) = UnixStream::pair()?;
    let (message_socket, worker_message_socket) = UnixStream::pair()?;
    let (worker_kill_pipe, kill_pipe) = io::pipe()?;
    let modules_zip = memfd_create("despina-python", MemfdFlags::CLOEXEC)?;
    let (result_socket, worker_result_socket) = UnixStream::pair()?;
    let descriptors = [
        worker_kill_pipe.as_fd(),
        worker_result_socket.as_fd(),
        worker_message_socket.as_fd(),
        arena.as_fd(),
        modules_zip.as_fd(),
    ];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(5))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(&command_socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    let result_reader = BufReader::with_capacity(32 << 10, result_socket.try_clone()?);

    // The script's first line shows in `ps` which model the process runs.
    command.args(["-c", &format!("# despina: {model_name}\n{BOOT_SCRIPT}")]);
    let relays = stdio::relay(&mut command)?;
    // In a group of its own, the process is spared a terminal's Ctrl-C, and can be killed together
    // with its children.
    let child = command.stdin(OwnedFd::from(worker_command_socket)).process_group(0).spawn();
    // The command still holds the worker's ends of the command socket and the output pipes.
    drop(command);
    Ok(SpawnedChild {
        child: child?,
        command_socket,
        result_socket,
        result_reader,
        message_socket,
        kill_pipe,
        relays,
    })
}

impl WorkerProcess {
    /// Hands the worker its code, and returns the interpreter's version.
    pub fn boot(&self) -> Result<String> {
        self.run_command("boot", (SOURCES, arena::CAPACITY), Some(BOOT_TIMEOUT))
    }

    /// Waits for the process to end, kills what it has left behind, and records how it ended.
    fn reap(&self, mut child: Child) {
        // This wait leaves a zombie, whose id cannot be reused, so its group can safely be killed.
        let wait_without_reaping =
            || waitid(WaitId::Pid(self.pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        let _ = rustix::io::retry_on_intr(wait_without_reaping);
        self.kill(None);
        let mut status = self.status.lock();
        let exit_status = child.wait().ok();
        status.exit_description = Some(match status.kill_reason.take() {
            Some(reason) => format!("{reason}, and was killed"),
            None => exit_status.and_then(describe_exit).unwrap_or_else(|| "ended".to_owned()),
        });
        drop(status);
        self.status_changed.notify_all();
        // A process that the worker forked may still hold these open, and must not keep us waiting.
        for socket in [&self.command_socket, &self.result_socket, self.message_socket.socket()] {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

fn describe_exit(status: ExitStatus) -> Option<String> {
    if let Some(code) = status.code() {
        return Some(format!("exited with status {code}"));
    }
    Some(match status.signal()? {
        9 => "was killed by signal 9, perhaps for want of memory".to_owned(),
        signal => format!("was killed by signal {signal}"),
    })
}
