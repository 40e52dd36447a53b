//! Passes what workers print on to the server's standard output and error.
//!
//! If nothing reads those, a worker that wrote to them itself would stop in `print` for good. So it
//! writes to a pipe that we always read, and what cannot be passed on is dropped and counted.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, IsTerminal, PipeReader, PipeWriter, Read},
    os::fd::AsFd,
    process::Command,
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use despina_base::threads;
use parking_lot::{Condvar, Mutex};
use rustix::{
    fs::{FileType, Stat, fstat},
    io::Errno,
};

/// What may wait to be written, for one worker and for all. A worker that floods slows only itself.
const MAX_WORKER_BYTES: usize = 1 << 20;
const MAX_TOTAL_BYTES: usize = 16 << 20;
/// What a chunk's place in the queue counts as, beyond its bytes.
const CHUNK_OVERHEAD_BYTES: usize = 64;
/// A stream that has taken nothing for this long has stalled, and nobody waits for it.
const PATIENCE: Duration = Duration::from_secs(1);
/// Linux keeps a write of up to this size in one piece.
const PIPE_BUF: usize = 4096;

static STDOUT: LazyLock<Sink> = LazyLock::new(|| Sink::new(io::stdout(), "standard output"));
static STDERR: LazyLock<Sink> = LazyLock::new(|| Sink::new(io::stderr(), "standard error"));

/// One pipe of one worker's. Its thread ends when the last writer has closed the pipe.
pub struct Relay {
    sink: &'static Sink,
    id: u64,
}

/// Gives the command a pipe in place of each of our streams that has a reader. A file has none, and
/// the worker writes to that itself.
pub fn relay(command: &mut Command) -> io::Result<Vec<Relay>> {
    let mut relays = Vec::new();
    let identity = |sink: &Sink| sink.status_if_read().map(|it| (it.st_dev, it.st_ino));
    let [output, error] = [&*STDOUT, &*STDERR].map(identity);
    if error.is_some() {
        let pipe = STDERR.open(&mut relays)?;
        // One pipe for both keeps the order of their lines.
        if output == error {
            command.stdout(pipe.try_clone()?);
        }
        command.stderr(pipe);
    }
    if output.is_some() && output != error {
        command.stdout(STDOUT.open(&mut relays)?);
    }
    Ok(relays)
}

impl Relay {
    /// Waits a moment for the last words of a worker that has ended, since the server may exit next.
    pub fn flush(&self) {
        let is_pending =
            |backlog: &mut Backlog| backlog.pipes.contains_key(&self.id) && !backlog.has_stalled();
        self.sink.changed.wait_while_for(&mut self.sink.backlog.lock(), is_pending, PATIENCE);
    }
}

/// One of the server's own streams, with the thread that writes to it for all workers.
struct Sink {
    /// Only its descriptor is used, so that a stalled write holds no lock that others need.
    stream: Box<dyn AsFd + Send + Sync>,
    name: &'static str,
    backlog: Mutex<Backlog>,
    changed: Condvar,
}

#[derive(Default)]
struct Backlog {
    /// Each has the id of its pipe. One that is empty stands for the pipe's end.
    chunks: VecDeque<(u64, Vec<u8>)>,
    /// The unwritten bytes of each pipe whose end has not been reached.
    pipes: BTreeMap<u64, usize>,
    total_bytes: usize,
    dropped_bytes: usize,
    /// How many pipes there have been.
    serial: u64,
    /// When the write that is under way began.
    writing_since: Option<Instant>,
}

impl Backlog {
    fn has_stalled(&self) -> bool {
        self.writing_since.is_some_and(|since| since.elapsed() >= PATIENCE)
    }

    fn is_full_for(&self, id: u64) -> bool {
        self.total_bytes >= MAX_TOTAL_BYTES || self.pipes.get(&id) >= Some(&MAX_WORKER_BYTES)
    }
}

impl Sink {
    fn new(stream: impl AsFd + Send + Sync + 'static, name: &'static str) -> Self {
        Self { stream: Box::new(stream), name, backlog: Mutex::default(), changed: Condvar::new() }
    }

    fn status_if_read(&self) -> Option<Stat> {
        fstat(self.stream.as_fd()).ok().filter(|status| {
            let kind = FileType::from_raw_mode(status.st_mode);
            matches!(kind, FileType::Fifo | FileType::Socket) || self.stream.as_fd().is_terminal()
        })
    }

    fn open(&'static self, relays: &mut Vec<Relay>) -> io::Result<PipeWriter> {
        let (reader, writer) = io::pipe()?;
        let mut backlog = self.backlog.lock();
        if backlog.serial == 0 {
            threads::spawn("python-print", || self.write_chunks()).map_err(io::Error::other)?;
        }
        backlog.serial += 1;
        let id = backlog.serial;
        threads::spawn("python-output", move || self.read_pipe(id, reader))
            .map_err(io::Error::other)?;
        backlog.pipes.insert(id, 0);
        relays.push(Relay { sink: self, id });
        Ok(writer)
    }

    fn read_pipe(&self, id: u64, mut pipe: PipeReader) {
        // All that a pipe holds, so that no read ends within a line that was written at once.
        let mut buffer = vec![0; 64 << 10];
        loop {
            match pipe.read(&mut buffer) {
                Ok(count @ 1..) => self.enqueue(id, &buffer[..count]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => break,
            }
        }
        self.backlog.lock().chunks.push_back((id, Vec::new()));
        self.changed.notify_all();
    }

    fn enqueue(&self, id: u64, bytes: &[u8]) {
        let mut backlog = self.backlog.lock();
        while backlog.is_full_for(id) {
            if backlog.has_stalled() {
                backlog.dropped_bytes += bytes.len();
                return;
            }
            self.changed.wait_for(&mut backlog, PATIENCE / 10);
        }
        let byte_size = bytes.len() + CHUNK_OVERHEAD_BYTES;
        backlog.total_bytes += byte_size;
        *backlog.pipes.entry(id).or_default() += byte_size;
        backlog.chunks.push_back((id, bytes.to_vec()));
        self.changed.notify_all();
    }

    fn write_chunks(&self) {
        loop {
            let mut backlog = self.backlog.lock();
            self.changed.wait_while(&mut backlog, |backlog| backlog.chunks.is_empty());
            let Some((id, chunk)) = backlog.chunks.pop_front() else { continue };
            drop(backlog);
            self.write(&chunk);
            let mut backlog = self.backlog.lock();
            backlog.writing_since = None;
            if chunk.is_empty() {
                backlog.pipes.remove(&id);
            } else {
                let byte_size = chunk.len() + CHUNK_OVERHEAD_BYTES;
                backlog.total_bytes -= byte_size;
                backlog.pipes.entry(id).and_modify(|unwritten| *unwritten -= byte_size);
            }
            let dropped = std::mem::take(&mut backlog.dropped_bytes);
            drop(backlog);
            self.changed.notify_all();
            if dropped > 0 {
                let name = self.name;
                tracing::warn!(
                    "dropped {dropped} bytes that Python models printed while nothing read our {name}"
                );
            }
        }
    }

    /// Writes whole lines in pieces that the system keeps together, so that the server's own log cannot
    /// come between the parts of a line.
    fn write(&self, mut bytes: &[u8]) {
        self.backlog.lock().writing_since = Some(Instant::now());
        while !bytes.is_empty() {
            let most = &bytes[..bytes.len().min(PIPE_BUF)];
            let last_line_end = most.iter().rposition(|&byte| byte == b'\n');
            let piece = last_line_end.map_or(most, |at| &most[..=at]);
            match rustix::io::write(self.stream.as_fd(), piece) {
                Ok(count @ 1..) => {
                    bytes = &bytes[count..];
                    self.backlog.lock().writing_since = Some(Instant::now());
                }
                Err(Errno::AGAIN | Errno::INTR) => thread::sleep(Duration::from_millis(1)),
                // Its reader has gone.
                _ => return,
            }
        }
    }
}
