//! A destination for output, which need not make the writing thread wait for the reader.

use std::{
    fs::File,
    io::Write,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

/// Once this many bytes wait for the reader, further entries are dropped and counted.
const MAX_QUEUED_BYTES: usize = 4 << 20;
/// How long an exiting process waits for the reader.
const FLUSH_TIME: Duration = Duration::from_secs(1);

/// A function that makes the entry which says how many entries were dropped.
pub type GapNotice = Box<dyn Fn(usize) -> String + Send>;

/// An open file, pipe or terminal that entries are written to.
#[derive(Clone)]
pub enum LogSink {
    /// The thread that makes an entry writes it.
    Direct(Arc<File>),
    /// Entries are queued, and a thread of the sink's own writes them.
    Queued(Arc<EntryQueue>),
}

/// The entries that wait for a sink's thread.
#[derive(Default)]
pub struct EntryQueue {
    state: Mutex<QueueState>,
    changed: Condvar,
}

#[derive(Default)]
struct QueueState {
    entries: Vec<String>,
    /// The size of `entries`, and of the entries that are being written.
    byte_size: usize,
    /// The number of entries that have been dropped since the last notice.
    dropped: usize,
}

impl LogSink {
    pub fn direct(file: File) -> Self {
        Self::Direct(Arc::new(file))
    }

    /// Makes a sink whose writes never wait for a reader. A regular file has no reader, so it is
    /// written directly, and then holds every entry up to a crash.
    pub fn non_blocking(file: File, notice: GapNotice) -> std::io::Result<Self> {
        if file.metadata()?.is_file() {
            return Ok(Self::direct(file));
        }
        let queue = Arc::<EntryQueue>::default();
        let thread_queue = Arc::clone(&queue);
        thread::Builder::new()
            .name("log".to_owned())
            .spawn(move || thread_queue.drain(&file, &notice))?;
        Ok(Self::Queued(queue))
    }

    pub fn write(&self, entry: String) {
        match self {
            Self::Direct(file) => _ = (&**file).write_all(entry.as_bytes()),
            Self::Queued(queue) => queue.push(entry),
        }
    }

    /// Waits until the queued entries are written, for at most [`FLUSH_TIME`].
    pub fn flush(&self) {
        if let Self::Queued(queue) = self {
            let deadline = Instant::now() + FLUSH_TIME;
            let is_behind = |state: &mut QueueState| state.byte_size > 0 || state.dropped > 0;
            queue.changed.wait_while_until(&mut queue.state.lock(), is_behind, deadline);
        }
    }
}

impl EntryQueue {
    fn push(&self, entry: String) {
        let mut state = self.state.lock();
        // Once an entry is dropped, so are all until the notice, which then stands where the gap is.
        if state.dropped > 0 || state.byte_size >= MAX_QUEUED_BYTES {
            state.dropped += 1;
        } else {
            state.byte_size += entry.len();
            state.entries.push(entry);
        }
        self.changed.notify_all();
    }

    /// Writes the entries as they come, for as long as the process runs.
    fn drain(&self, mut file: &File, notice: &GapNotice) {
        loop {
            let mut state = self.state.lock();
            let is_idle = |state: &mut QueueState| state.entries.is_empty() && state.dropped == 0;
            self.changed.wait_while(&mut state, is_idle);
            let mut entries = std::mem::take(&mut state.entries);
            let dropped = std::mem::take(&mut state.dropped);
            if dropped > 0 {
                let notice = notice(dropped);
                state.byte_size += notice.len();
                entries.push(notice);
            }
            drop(state);
            // One write for each entry keeps it whole beside other processes' output.
            for entry in entries {
                let _ = file.write_all(entry.as_bytes());
                self.state.lock().byte_size -= entry.len();
            }
            self.changed.notify_all();
        }
    }
}
