//! Relays what worker processes print to the server's standard output and standard error.
//!
//! If a worker wrote to those streams itself and nothing read them, it would block in `print` for
//! ever. So it writes to a pipe that the server always reads. What cannot be passed on is dropped
//! and counted.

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
    fs::{FileType, fstat},
    io::Errno,
};

/// The most that may wait to be written, for one worker and for all workers. A worker that prints
/// too much therefore slows only itself.
const MAX_WORKER_BYTES: usize = 1 << 20;
const MAX_TOTAL_BYTES: usize = 16 << 20;
/// What a queued chunk counts as, beyond its bytes.
const CHUNK_OVERHEAD_BYTES: usize = 64;
/// A stream that has taken nothing for this long has stalled, and nobody waits for it any longer.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
/// Linux keeps a write of up to this size in one piece.
const PIPE_BUF: usize = 4096;

static STDOUT: LazyLock<StdioSink> =
    LazyLock::new(|| StdioSink::new(io::stdout(), "standard output"));
static STDERR: LazyLock<StdioSink> =
    LazyLock::new(|| StdioSink::new(io::stderr(), "standard error"));

/// A handle to one of a worker's output pipes. The thread that reads the pipe ends when the last
/// writer has closed it.
pub struct StdioRelay {
    sink: &'static StdioSink,
    id: u64,
}

/// Gives the command a pipe in place of each of the server's streams that can block. The worker
/// inherits a stream that cannot block, such as a file, and writes to that itself.
pub fn relay(command: &mut Command) -> io::Result<Vec<StdioRelay>> {
    let mut relays = Vec::new();
    let stdout = STDOUT.identity_if_blocking();
    let stderr = STDERR.identity_if_blocking();
    if stderr.is_some() {
        let pipe = STDERR.open_pipe(&mut relays)?;
        // Where both streams lead to one place, one pipe for both keeps the order of their lines.
        if stdout == stderr {
            command.stdout(pipe.try_clone()?);
        }
        command.stderr(pipe);
    }
    if stdout.is_some() && stdout != stderr {
        command.stdout(STDOUT.open_pipe(&mut relays)?);
    }
    Ok(relays)
}

impl StdioRelay {
    /// Waits a moment for the last output of a worker that has ended, since the server may exit
    /// next.
    pub fn flush(&self) {
        let is_pending = |pending: &mut PendingOutput| {
            pending.pipes.contains_key(&self.id) && !pending.has_stalled()
        };
        self.sink.changed.wait_while_for(&mut self.sink.pending.lock(), is_pending, STALL_TIMEOUT);
    }
}

/// One of the server's own streams, with the thread that writes to it for all workers.
struct StdioSink {
    /// Only the stream's descriptor is used, so that a stalled write does not hold the standard
    /// library's lock, which other threads need.
    stream: Box<dyn AsFd + Send + Sync>,
    name: &'static str,
    pending: Mutex<PendingOutput>,
    changed: Condvar,
}

/// The output that waits to be written to one of the server's streams.
#[derive(Default)]
struct PendingOutput {
    /// Each chunk comes with the id of its pipe. An empty chunk marks the end of that pipe.
    chunks: VecDeque<(u64, Vec<u8>)>,
    /// The unwritten bytes of each pipe whose end has not been reached.
    pipes: BTreeMap<u64, usize>,
    total_bytes: usize,
    dropped_bytes: usize,
    /// The id of the newest pipe, or 0 before the first.
    last_pipe_id: u64,
    /// When the write that is under way began.
    writing_since: Option<Instant>,
}

impl PendingOutput {
    fn has_stalled(&self) -> bool {
        self.writing_since.is_some_and(|since| since.elapsed() >= STALL_TIMEOUT)
    }

    fn is_full_for(&self, id: u64) -> bool {
        self.total_bytes >= MAX_TOTAL_BYTES || self.pipes.get(&id) >= Some(&MAX_WORKER_BYTES)
    }
}

impl StdioSink {
    fn new(stream: impl AsFd + Send + Sync + 'static, name: &'static str) -> Self {
        Self { stream: Box::new(stream), name, pending: Mutex::default(), changed: Condvar::new() }
    }

    /// Returns the stream's device and inode, if it is a pipe, a socket or a terminal. A write to any
    /// of those blocks when its reader stops.
    fn identity_if_blocking(&self) -> Option<(u64, u64)> {
        let status = fstat(self.stream.as_fd()).ok()?;
        let file_type = FileType::from_raw_mode(status.st_mode);
        let can_block = matches!(file_type, FileType::Fifo | FileType::Socket)
            || self.stream.as_fd().is_terminal();
        can_block.then_some((status.st_dev, status.st_ino))
    }

    /// Creates a pipe that is relayed to this stream, adds its handle to `relays`, and returns the
    /// worker's end. The first pipe also starts the stream's writer thread.
    fn open_pipe(&'static self, relays: &mut Vec<StdioRelay>) -> io::Result<PipeWriter> {
        let (reader, writer) = io::pipe()?;
        let mut pending = self.pending.lock();
        if pending.last_pipe_id == 0 {
            threads::spawn("python-print", || self.write_chunks()).map_err(io::Error::other)?;
        }
        pending.last_pipe_id += 1;
        let id = pending.last_pipe_id;
        threads::spawn("python-output", move || self.read_pipe(id, reader))
            .map_err(io::Error::other)?;
        pending.pipes.insert(id, 0);
        relays.push(StdioRelay { sink: self, id });
        Ok(writer)
    }

    fn read_pipe(&self, id: u64, mut pipe: PipeReader) {
        // The buffer takes all that a pipe can hold, so that no read ends inside a line that was
        // written at once.
        let mut buffer = vec![0; 64 << 10];
        loop {
            match pipe.read(&mut buffer) {
                Ok(count @ 1..) => self.enqueue(id, &buffer[..count]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => break,
            }
        }
        self.pending.lock().chunks.push_back((id, Vec::new()));
        self.changed.notify_all();
    }

    /// Queues a chunk. If the queue is full, it waits for room, or drops the chunk once the stream
    /// has stalled.
    fn enqueue(&self, id: u64, bytes: &[u8]) {
        let mut pending = self.pending.lock();
        while pending.is_full_for(id) {
            if pending.has_stalled() {
                pending.dropped_bytes += bytes.len();
                return;
            }
            self.changed.wait_for(&mut pending, STALL_TIMEOUT / 10);
        }
        let byte_size = bytes.len() + CHUNK_OVERHEAD_BYTES;
        pending.total_bytes += byte_size;
        *pending.pipes.entry(id).or_default() += byte_size;
        pending.chunks.push_back((id, bytes.to_vec()));
        self.changed.notify_all();
    }

    /// Runs on the stream's writer thread, for as long as the server does.
    fn write_chunks(&self) {
        loop {
            let mut pending = self.pending.lock();
            self.changed.wait_while(&mut pending, |pending| pending.chunks.is_empty());
            let Some((id, chunk)) = pending.chunks.pop_front() else { continue };
            drop(pending);
            self.write_lines(&chunk);
            let mut pending = self.pending.lock();
            pending.writing_since = None;
            if chunk.is_empty() {
                pending.pipes.remove(&id);
            } else {
                let byte_size = chunk.len() + CHUNK_OVERHEAD_BYTES;
                pending.total_bytes -= byte_size;
                pending.pipes.entry(id).and_modify(|unwritten| *unwritten -= byte_size);
            }
            let dropped = std::mem::take(&mut pending.dropped_bytes);
            drop(pending);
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
    fn write_lines(&self, mut bytes: &[u8]) {
        self.pending.lock().writing_since = Some(Instant::now());
        while !bytes.is_empty() {
            let window = &bytes[..bytes.len().min(PIPE_BUF)];
            let last_line_end = window.iter().rposition(|&byte| byte == b'\n');
            let piece = last_line_end.map_or(window, |end| &window[..=end]);
            match rustix::io::write(self.stream.as_fd(), piece) {
                Ok(count @ 1..) => {
                    bytes = &bytes[count..];
                    self.pending.lock().writing_since = Some(Instant::now());
                }
                Err(Errno::AGAIN | Errno::INTR) => thread::sleep(Duration::from_millis(1)),
                // The stream's reader has gone.
                _ => return,
            }
        }
    }
}
