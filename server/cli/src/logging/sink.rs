//! Output that never makes its writer wait for its reader.

use std::{
    fs::File,
    io::Write,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

/// Beyond this many bytes that the reader has not taken, entries are dropped and counted.
const MAX_QUEUED_BYTES: usize = 4 << 20;
/// How long an exiting process waits for the reader.
const FLUSH_TIME: Duration = Duration::from_secs(1);

/// Makes the entry which says that so many were dropped.
pub type GapNotice = Box<dyn Fn(usize) -> String + Send>;

#[derive(Clone)]
pub enum Sink {
    Direct(Arc<File>),
    /// A pipe, a socket or a terminal, which a thread of its own writes to.
    Queued(Arc<Queue>),
}

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    entries: Vec<String>,
    /// With the entries that are being written.
    byte_size: usize,
    dropped: usize,
}

impl Sink {
    pub fn direct(file: File) -> Self {
        Self::Direct(Arc::new(file))
    }

    /// A regular file has no reader to wait for. Written in place, it has every entry up to a crash.
    pub fn unblocking(file: File, notice: GapNotice) -> std::io::Result<Self> {
        if file.metadata()?.is_file() {
            return Ok(Self::direct(file));
        }
        let queue = Arc::<Queue>::default();
        let own = Arc::clone(&queue);
        thread::Builder::new().name("log".to_owned()).spawn(move || own.drain(&file, &notice))?;
        Ok(Self::Queued(queue))
    }

    pub fn write(&self, entry: String) {
        match self {
            Self::Direct(file) => _ = (&**file).write_all(entry.as_bytes()),
            Self::Queued(queue) => queue.push(entry),
        }
    }

    pub fn flush(&self) {
        if let Self::Queued(queue) = self {
            let deadline = Instant::now() + FLUSH_TIME;
            let is_behind = |state: &mut State| state.byte_size > 0 || state.dropped > 0;
            queue.changed.wait_while_until(&mut queue.state.lock(), is_behind, deadline);
        }
    }
}

impl Queue {
    fn push(&self, entry: String) {
        let mut state = self.state.lock();
        // Once one is dropped, so are all up to the notice, which then stands where the gap is.
        if state.dropped > 0 || state.byte_size >= MAX_QUEUED_BYTES {
            state.dropped += 1;
        } else {
            state.byte_size += entry.len();
            state.entries.push(entry);
        }
        self.changed.notify_all();
    }

    fn drain(&self, mut file: &File, notice: &GapNotice) {
        loop {
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, |it| it.entries.is_empty() && it.dropped == 0);
            let mut entries = std::mem::take(&mut state.entries);
            if let dropped @ 1.. = std::mem::take(&mut state.dropped) {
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
