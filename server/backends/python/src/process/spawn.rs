//! Starts a worker, hands it its code and descriptors, and reaps it.

use std::{
    io::{self, BufReader, IoSlice},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{
            net::UnixStream,
            process::{CommandExt, ExitStatusExt},
        },
    },
    process::{self, Command},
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

use super::{Child, Process, Services, output, side::SideSocket};
use crate::arena::{self, Arena};

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../python/", $name)))),*] };
}

const BOOT: &str = include_str!("../../python/boot.py");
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
    "despina_worker/config.py",
    "despina_worker/dlpack.py",
    "despina_worker/errors.py",
    "despina_worker/gaps.py",
    "despina_worker/imports.py",
    "despina_worker/loading.py",
    "despina_worker/main.py",
    "despina_worker/metrics.py",
    "despina_worker/pacing.py",
    "despina_worker/readiness.py",
    "despina_worker/requests.py",
    "despina_worker/responses.py",
    "despina_worker/side.py",
    "despina_worker/tensor.py",
    "despina_worker/wire.py",
    "despina_worker/writes.py"
];
/// For the interpreter and NumPy, perhaps from a cold network disk.
const BOOT_LIMIT: Duration = Duration::from_secs(300);

pub fn spawn(
    mut command: Command,
    services: Arc<Services>,
    cancellation: &Cancellation,
) -> Result<Child> {
    let (arena, program) = (Arena::new()?, command.get_program().display().to_string());
    let start = || {
        let ((questions, its_questions), (side, its_side)) =
            (UnixStream::pair()?, UnixStream::pair()?);
        let ((its_lifeline, lifeline), modules) =
            (io::pipe()?, memfd_create("despina-python", MemfdFlags::CLOEXEC)?);
        let (answers, its_answers) = UnixStream::pair()?;
        let passed = [
            its_lifeline.as_fd(),
            its_answers.as_fd(),
            its_side.as_fd(),
            arena.as_fd(),
            modules.as_fd(),
        ];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(5))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&passed));
        sendmsg(&questions, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
        let reader = BufReader::with_capacity(32 << 10, answers.try_clone()?);
        // In a group of its own, it is spared a terminal's Ctrl-C, and can be killed with its children.
        command.args(["-c", &format!("# despina: {}\n{BOOT}", services.model)]);
        let relays = output::relay(&mut command)?;
        let child = command.stdin(OwnedFd::from(its_questions)).process_group(0).spawn();
        // It holds the worker's ends of the socket and the pipes.
        drop(command);
        io::Result::Ok((child?, questions, answers, reader, side, lifeline, relays))
    };
    let (child, questions, answers, reader, side, lifeline, relays) =
        start().map_err(|error| Error::unavailable(format!("cannot start {program}: {error}")))?;
    let process = Arc::new(Process {
        arena,
        open: Default::default(),
        has_served: Default::default(),
        services,
        calls: Default::default(),
        pid: Pid::from_child(&child),
        questions,
        answers,
        asking: Mutex::new((reader, None)),
        side: SideSocket::new(side),
        tasks: Default::default(),
        life: Default::default(),
        changed: Default::default(),
    });

    let (reaper, listener) = (Arc::clone(&process), Arc::clone(&process));
    threads::spawn("python-reaper", move || {
        reaper.reap(child);
        drop(lifeline);
    })?;
    threads::spawn("python-side", move || listener.listen()).inspect_err(|_| process.kill(None))?;
    let unwanted = Arc::clone(&process);
    let kill = move || unwanted.kill(Some("belonged to a load that was cancelled".to_owned()));
    Ok(Child { process, relays, scratch: None, _kill_on_cancel: cancellation.on_cancel(kill) })
}

impl Process {
    /// Hands the worker its code, and gives the interpreter's version.
    pub fn boot(&self) -> Result<String> {
        self.call("boot", (SOURCES, arena::CAPACITY), Some(BOOT_LIMIT))
    }

    fn reap(&self, mut child: process::Child) {
        // Until it is reaped, its id cannot be reused, so its group can safely be killed.
        let has_ended =
            || waitid(WaitId::Pid(self.pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        let _ = rustix::io::retry_on_intr(has_ended);
        self.kill(None);
        let mut life = self.life.lock();
        let status = child.wait().ok().map(|status| (status.code(), status.signal()));
        life.end = Some(match (life.sentence.take(), status) {
            (Some(why), _) => format!("{why}, and was killed"),
            (_, Some((Some(code), _))) => format!("exited with status {code}"),
            (_, Some((_, Some(9)))) => {
                "was killed by signal 9, perhaps for want of memory".to_owned()
            }
            (_, Some((_, Some(signal)))) => format!("was killed by signal {signal}"),
            _ => "ended".to_owned(),
        });
        drop(life);
        self.changed.notify_all();
        self.hang_up();
    }
}
