//! The limits on the answers that wait for their clients to read them.
//!
//! An answer has been paid for, so none is refused. Instead, the connections that read the least
//! are closed until the rest fit.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::AbortHandle;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::activity::{Activity, PROGRESS_BYTES};

/// Connections that have stopped reading may hold this fraction of the limit.
const STALLED_SHARE: usize = 8;
const IN_TRANSIT_BYTES: usize = 1 << 20;
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// A connection has stopped reading once this many looks in a row have seen no progress.
const STALLED_LOOKS: u32 = 8;

pub struct Outgoing {
    max_bytes: usize,
    bytes: AtomicUsize,
    /// By their addresses in memory.
    readers: Mutex<HashMap<usize, Weak<Reader>>>,
    is_watched: AtomicBool,
}

/// One connection.
pub struct Reader {
    outgoing: Arc<Outgoing>,
    activity: Arc<Activity>,
    remote: SocketAddr,
    bytes: AtomicUsize,
    /// Of those, the bytes that the client could read now.
    sendable_bytes: AtomicUsize,
    /// The most that one answer or one stream has held since the connection last held nothing.
    largest_bytes: AtomicUsize,
    close: AbortHandle,
}

/// Answers' bytes that count against the limit until this is dropped.
pub struct Unread {
    reader: Arc<Reader>,
    byte_size: usize,
    sendable_bytes: usize,
}

/// What the looks at a connection have seen.
#[derive(Clone, Copy)]
struct Progress {
    /// How much it had read when it last made progress.
    taken_bytes: usize,
    stalled_looks: u32,
}

impl Outgoing {
    pub fn new(max_bytes: usize) -> Arc<Self> {
        let readers = Mutex::default();
        Arc::new(Self { max_bytes, bytes: 0.into(), readers, is_watched: false.into() })
    }

    pub fn reader(
        self: &Arc<Self>,
        activity: Arc<Activity>,
        remote: SocketAddr,
        close: AbortHandle,
    ) -> Arc<Reader> {
        let outgoing = Arc::clone(self);
        let reader = Arc::new(Reader {
            outgoing,
            activity,
            remote,
            bytes: 0.into(),
            sendable_bytes: 0.into(),
            largest_bytes: 0.into(),
            close,
        });
        self.readers.lock().insert(Arc::as_ptr(&reader).addr(), Arc::downgrade(&reader));
        reader
    }

    fn needs_watching(&self) -> bool {
        self.bytes.load(Relaxed) > self.max_bytes / STALLED_SHARE
    }

    /// Runs for as long as a limit could be passed.
    async fn watch(self: Arc<Self>) {
        let mut seen = HashMap::new();
        loop {
            seen = self.look(&seen);
            sleep(LOOK_INTERVAL).await;
            if !self.needs_watching() {
                self.is_watched.store(false, Relaxed);
                // Another thread may have added bytes just now, and relied on this watch.
                if !self.needs_watching() || self.is_watched.swap(true, Relaxed) {
                    return;
                }
            }
        }
    }

    fn look(&self, seen: &HashMap<SocketAddr, Progress>) -> HashMap<SocketAddr, Progress> {
        let readers = Vec::from_iter(self.readers.lock().values().filter_map(Weak::upgrade));
        let holders =
            readers.iter().filter(|it| it.bytes.load(Relaxed) > 0 && !it.close.is_aborted());
        let mut holders = Vec::from_iter(holders.map(|reader| {
            let taken_bytes = reader.activity.taken_bytes();
            let progress = match seen.get(&reader.remote) {
                Some(before)
                    if reader.sendable_bytes.load(Relaxed) > 0
                        && taken_bytes.abs_diff(before.taken_bytes) < PROGRESS_BYTES =>
                {
                    Progress { stalled_looks: before.stalled_looks + 1, ..*before }
                }
                _ => Progress { taken_bytes, stalled_looks: 0 },
            };
            (reader, progress, reader.bytes.load(Relaxed))
        }));
        // The best readers come first, and of equal ones those that hold least. They are kept.
        holders.sort_unstable_by_key(|&(_, progress, bytes)| (progress.stalled_looks, bytes));
        let mut kept_bytes = 0;
        let mut kept_stalled_bytes = 0;
        for &(reader, progress, bytes) in &holders {
            let is_stalled = progress.stalled_looks >= STALLED_LOOKS;
            // One answer or one stream may pass a limit by itself, with what is on its way out of it.
            let is_one_call = bytes <= reader.largest_bytes.load(Relaxed) + IN_TRANSIT_BYTES;
            let fits =
                |kept: usize, limit: usize| kept + bytes <= limit || (kept == 0 && is_one_call);
            if fits(kept_bytes, self.max_bytes)
                && (!is_stalled || fits(kept_stalled_bytes, self.max_bytes / STALLED_SHARE))
            {
                kept_bytes += bytes;
                kept_stalled_bytes += if is_stalled { bytes } else { 0 };
            } else {
                tracing::warn!(
                    "closing the connection with {}, which leaves {bytes} bytes of answers unread; it should read sooner, or raise --max-outgoing-bytes",
                    reader.remote
                );
                reader.close.abort();
                crate::allocator::return_memory_soon();
            }
        }
        holders.into_iter().map(|(reader, progress, _)| (reader.remote, progress)).collect()
    }
}

impl Reader {
    pub fn unread(self: &Arc<Self>, byte_size: usize) -> Unread {
        let mut unread = Unread { reader: Arc::clone(self), byte_size: 0, sendable_bytes: 0 };
        unread.resize(byte_size, 0);
        unread
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.outgoing.readers.lock().remove(&std::ptr::from_ref(self).addr());
    }
}

impl Unread {
    /// The client cannot read the withheld bytes yet, so it is not slow for leaving those.
    pub fn resize(&mut self, sendable_bytes: usize, withheld_bytes: usize) {
        let byte_size = sendable_bytes + withheld_bytes;
        let before = std::mem::replace(&mut self.byte_size, byte_size);
        let sendable_before = std::mem::replace(&mut self.sendable_bytes, sendable_bytes);
        if (byte_size, sendable_bytes) == (before, sendable_before) {
            return;
        }
        let reader = &self.reader;
        let outgoing = &reader.outgoing;
        // Wrapping makes these subtractions where a size has fallen.
        let change = byte_size.wrapping_sub(before);
        reader.sendable_bytes.fetch_add(sendable_bytes.wrapping_sub(sendable_before), Relaxed);
        outgoing.bytes.fetch_add(change, Relaxed);
        match reader.bytes.fetch_add(change, Relaxed) {
            0 => reader.largest_bytes.store(byte_size, Relaxed),
            _ if byte_size <= reader.largest_bytes.load(Relaxed) => {}
            _ => _ = reader.largest_bytes.fetch_max(byte_size, Relaxed),
        }
        if byte_size > before
            && outgoing.needs_watching()
            && !outgoing.is_watched.swap(true, Relaxed)
        {
            tokio::spawn(Arc::clone(outgoing).watch());
        }
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        self.resize(0, 0);
    }
}
