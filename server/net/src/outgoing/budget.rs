//! The limit on the memory that unread answers hold together. `--max-outgoing-bytes` sets it.
//!
//! An answer has already been computed, so none is refused. Instead, the connections that read the
//! least are closed until the rest fit.

use std::{
    collections::HashMap,
    mem,
    net::SocketAddr,
    ptr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::AbortHandle;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::activity::{ConnectionActivity, PROGRESS_BYTES};

/// Connections that have stopped reading may together hold the limit divided by this.
const STALLED_DIVISOR: usize = 8;
/// What a stream may have on its way to the socket, besides what the stream itself holds.
const IN_TRANSIT_BYTES: usize = 1 << 20;
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A connection has stopped reading once this many checks in a row have seen no progress.
const CHECKS_UNTIL_STALLED: u32 = 8;

/// The memory that unread answers may hold. All ports share one budget.
pub struct OutgoingBudget {
    max_bytes: usize,
    bytes: AtomicUsize,
    /// The account of each open connection, keyed by the account's address in memory.
    accounts: Mutex<HashMap<usize, Weak<OutgoingAccount>>>,
    /// Whether the task that enforces the limit is running.
    is_watched: AtomicBool,
    after_eviction: fn(),
}

/// The part of the budget that one connection holds.
pub struct OutgoingAccount {
    budget: Arc<OutgoingBudget>,
    activity: Arc<ConnectionActivity>,
    remote: SocketAddr,
    bytes: AtomicUsize,
    /// The part of `bytes` that the client could read now.
    sendable_bytes: AtomicUsize,
    /// The most that one answer or one stream has held since the connection last held nothing.
    largest_bytes: AtomicUsize,
    /// Aborting this closes the connection.
    evict: AbortHandle,
}

/// The bytes of one answer or one stream, which count against the budget until this is dropped.
pub struct OutgoingCharge {
    account: Arc<OutgoingAccount>,
    byte_size: usize,
    sendable_bytes: usize,
}

/// What the checks so far have seen of a connection's reading.
#[derive(Clone, Copy)]
struct ReadProgress {
    /// How much the client had read when it last made progress.
    delivered_bytes: usize,
    stalled_checks: u32,
}

/// A connection that holds unread answers, as one check sees it.
struct EvictionCandidate<'a> {
    account: &'a OutgoingAccount,
    progress: ReadProgress,
    bytes: usize,
}

impl OutgoingBudget {
    /// Makes a budget. `after_eviction` is called whenever a connection is closed to free memory.
    pub fn new(max_bytes: usize, after_eviction: fn()) -> Arc<Self> {
        Arc::new(Self {
            max_bytes,
            bytes: AtomicUsize::new(0),
            accounts: Mutex::default(),
            is_watched: AtomicBool::new(false),
            after_eviction,
        })
    }

    /// Opens the account of a new connection. Aborting `evict` must close that connection.
    pub(crate) fn open_account(
        self: &Arc<Self>,
        activity: Arc<ConnectionActivity>,
        remote: SocketAddr,
        evict: AbortHandle,
    ) -> Arc<OutgoingAccount> {
        let account = Arc::new(OutgoingAccount {
            budget: Arc::clone(self),
            activity,
            remote,
            bytes: AtomicUsize::new(0),
            sendable_bytes: AtomicUsize::new(0),
            largest_bytes: AtomicUsize::new(0),
            evict,
        });
        self.accounts.lock().insert(Arc::as_ptr(&account).addr(), Arc::downgrade(&account));
        account
    }

    fn max_stalled_bytes(&self) -> usize {
        self.max_bytes / STALLED_DIVISOR
    }

    fn needs_watching(&self) -> bool {
        self.bytes.load(Relaxed) > self.max_stalled_bytes()
    }

    /// Enforces the limits for as long as enough is held that one of them could be exceeded.
    async fn watch(self: Arc<Self>) {
        let mut progress = HashMap::new();
        loop {
            progress = self.enforce(&progress);
            sleep(CHECK_INTERVAL).await;
            if !self.needs_watching() {
                self.is_watched.store(false, Relaxed);
                // Another thread may have added bytes just now, and relied on this task to go on.
                if !self.needs_watching() || self.is_watched.swap(true, Relaxed) {
                    return;
                }
            }
        }
    }

    /// Closes the connections that do not fit. Takes what the last check returned, which is the
    /// progress of each connection that holds anything.
    fn enforce(
        &self,
        earlier: &HashMap<SocketAddr, ReadProgress>,
    ) -> HashMap<SocketAddr, ReadProgress> {
        let accounts: Vec<_> = self.accounts.lock().values().filter_map(Weak::upgrade).collect();
        let mut candidates: Vec<_> = accounts
            .iter()
            .filter(|account| account.bytes.load(Relaxed) > 0 && !account.evict.is_aborted())
            .map(|account| EvictionCandidate {
                account,
                progress: account.progress_since(earlier.get(&account.remote)),
                bytes: account.bytes.load(Relaxed),
            })
            .collect();
        // The best readers come first, and among equals those that hold least. The first are kept.
        candidates
            .sort_unstable_by_key(|candidate| (candidate.progress.stalled_checks, candidate.bytes));

        let mut kept_bytes = 0;
        let mut kept_stalled_bytes = 0;
        for &EvictionCandidate { account, progress, bytes } in &candidates {
            let is_stalled = progress.stalled_checks >= CHECKS_UNTIL_STALLED;
            // One answer or one stream may exceed a limit, if nothing else is kept under that limit.
            let is_one_call = bytes <= account.largest_bytes.load(Relaxed) + IN_TRANSIT_BYTES;
            let fits =
                |kept: usize, limit: usize| kept + bytes <= limit || (kept == 0 && is_one_call);
            if fits(kept_bytes, self.max_bytes)
                && (!is_stalled || fits(kept_stalled_bytes, self.max_stalled_bytes()))
            {
                kept_bytes += bytes;
                if is_stalled {
                    kept_stalled_bytes += bytes;
                }
            } else {
                tracing::warn!(
                    "closing the connection with {}, which leaves {bytes} bytes of answers unread; it should read sooner, or raise --max-outgoing-bytes",
                    account.remote
                );
                account.evict.abort();
                (self.after_eviction)();
            }
        }
        candidates.iter().map(|candidate| (candidate.account.remote, candidate.progress)).collect()
    }
}

impl OutgoingAccount {
    /// Counts bytes that the client could read now.
    pub fn charge(self: &Arc<Self>, byte_size: usize) -> OutgoingCharge {
        let mut charge =
            OutgoingCharge { account: Arc::clone(self), byte_size: 0, sendable_bytes: 0 };
        charge.resize(byte_size, 0);
        charge
    }

    fn progress_since(&self, earlier: Option<&ReadProgress>) -> ReadProgress {
        let delivered_bytes = self.activity.delivered_bytes();
        if let Some(earlier) = earlier
            && self.sendable_bytes.load(Relaxed) > 0
            && delivered_bytes.abs_diff(earlier.delivered_bytes) < PROGRESS_BYTES
        {
            return ReadProgress { stalled_checks: earlier.stalled_checks + 1, ..*earlier };
        }
        ReadProgress { delivered_bytes, stalled_checks: 0 }
    }
}

impl Drop for OutgoingAccount {
    fn drop(&mut self) {
        self.budget.accounts.lock().remove(&ptr::from_ref(self).addr());
    }
}

impl OutgoingCharge {
    /// Sets the charge's size. Withheld bytes are answers that a stream has not released yet. They
    /// count as memory, but a client is not slow for leaving them unread.
    pub fn resize(&mut self, sendable_bytes: usize, withheld_bytes: usize) {
        let byte_size = sendable_bytes + withheld_bytes;
        let size_before = mem::replace(&mut self.byte_size, byte_size);
        let sendable_before = mem::replace(&mut self.sendable_bytes, sendable_bytes);
        if byte_size == size_before && sendable_bytes == sendable_before {
            return;
        }
        let account = &self.account;
        let budget = &account.budget;
        // Where a size has fallen, wrapping turns these additions into subtractions.
        let change = byte_size.wrapping_sub(size_before);
        account.sendable_bytes.fetch_add(sendable_bytes.wrapping_sub(sendable_before), Relaxed);
        budget.bytes.fetch_add(change, Relaxed);
        let held_before = account.bytes.fetch_add(change, Relaxed);
        if held_before == 0 {
            account.largest_bytes.store(byte_size, Relaxed);
        } else if byte_size > account.largest_bytes.load(Relaxed) {
            account.largest_bytes.fetch_max(byte_size, Relaxed);
        }
        if byte_size > size_before
            && budget.needs_watching()
            && !budget.is_watched.swap(true, Relaxed)
        {
            tokio::spawn(Arc::clone(budget).watch());
        }
    }
}

impl Drop for OutgoingCharge {
    fn drop(&mut self) {
        self.resize(0, 0);
    }
}
