//! Tracks which of a run's nodes are due to be polled.
//!
//! A run has a single waker, which does not say which step has responded. In a small ensemble, the
//! run simply polls every node. In a large one, each node gets a waker of its own, so that an event
//! costs the same however many nodes there are.

use std::{
    collections::VecDeque,
    mem,
    sync::Arc,
    task::{Wake, Waker},
};

use parking_lot::Mutex;

/// Up to this many nodes, polling all of them costs less than making a waker for each.
const MAX_NODES_WITHOUT_WAKERS: usize = 16;

/// The queue of the nodes that a run must poll. Nodes are known by their indices.
pub(super) struct Wakeups {
    due: VecDeque<usize>,
    /// For each node, whether it is in `due`.
    is_due: Vec<bool>,
    /// The nodes' own wakers, or `None` if there are few nodes.
    node_wakers: Option<NodeWakers>,
}

struct NodeWakers {
    woken: Arc<Mutex<WokenNodes>>,
    wakers: Vec<Waker>,
}

/// The nodes that have been woken since the run last looked, and the waker of the run itself.
struct WokenNodes {
    nodes: Vec<usize>,
    run_waker: Waker,
}

/// Notes its node as woken, and then wakes the run.
struct NodeWaker {
    woken: Arc<Mutex<WokenNodes>>,
    node: usize,
}

impl Wakeups {
    /// Makes a queue in which each of the nodes is due.
    pub fn new(node_count: usize) -> Self {
        Self {
            due: (0..node_count).collect(),
            is_due: vec![true; node_count],
            node_wakers: (node_count > MAX_NODES_WITHOUT_WAKERS)
                .then(|| NodeWakers::new(node_count)),
        }
    }

    /// Schedules the nodes that may have woken the run. From now on, they wake it through
    /// `run_waker`.
    pub fn schedule_woken(&mut self, run_waker: &Waker) {
        let Some(node_wakers) = &self.node_wakers else {
            for node in 0..self.is_due.len() {
                self.schedule(node);
            }
            return;
        };
        let mut woken = node_wakers.woken.lock();
        woken.run_waker.clone_from(run_waker);
        let nodes = mem::take(&mut woken.nodes);
        drop(woken);
        for node in nodes {
            self.schedule(node);
        }
    }

    /// Makes a node due, unless it is due already.
    pub fn schedule(&mut self, node: usize) {
        if !self.is_due[node] {
            self.is_due[node] = true;
            self.due.push_back(node);
        }
    }

    /// Takes out the node that has been due longest.
    pub fn next_due(&mut self) -> Option<usize> {
        let node = self.due.pop_front()?;
        self.is_due[node] = false;
        Some(node)
    }

    /// Returns the node's own waker, or `None` if it is to be polled with the run's.
    pub fn waker(&self, node: usize) -> Option<Waker> {
        Some(self.node_wakers.as_ref()?.wakers[node].clone())
    }
}

impl NodeWakers {
    fn new(node_count: usize) -> Self {
        let woken = WokenNodes { nodes: Vec::new(), run_waker: Waker::noop().clone() };
        let woken = Arc::new(Mutex::new(woken));
        let make_waker =
            |node| Waker::from(Arc::new(NodeWaker { woken: Arc::clone(&woken), node }));
        let wakers = (0..node_count).map(make_waker).collect();
        Self { woken, wakers }
    }
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        // A step that outlasts the run still holds its node's waker, which must not keep the run's
        // task in memory. The old waker is dropped after the lock has been released.
        if let Some(NodeWakers { woken, .. }) = &self.node_wakers {
            let run_waker = mem::replace(&mut woken.lock().run_waker, Waker::noop().clone());
            drop(run_waker);
        }
    }
}

impl Wake for NodeWaker {
    fn wake(self: Arc<Self>) {
        let mut woken = self.woken.lock();
        woken.nodes.push(self.node);
        let run_waker = woken.run_waker.clone();
        drop(woken);
        run_waker.wake();
    }
}
