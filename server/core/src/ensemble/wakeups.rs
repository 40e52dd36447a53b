//! Which of a run's nodes need a look, so that an event costs the same however many nodes there are.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Wake, Waker},
};

use parking_lot::Mutex;

/// A look at each of this many nodes costs less than a waker for each.
const FEW_NODES: usize = 16;

pub struct Wakeups {
    due: VecDeque<usize>,
    is_due: Vec<bool>,
    /// `None` if there are few nodes, which all get a look whenever the run is woken.
    wakers: Option<(Arc<Mutex<Woken>>, Vec<Waker>)>,
}

struct Woken {
    nodes: Vec<usize>,
    run: Waker,
}

struct NodeWaker {
    woken: Arc<Mutex<Woken>>,
    node: usize,
}

impl Wakeups {
    /// Every node is due at first.
    pub fn new(count: usize) -> Self {
        let wakers = (count > FEW_NODES).then(|| {
            let woken = Woken { nodes: Vec::new(), run: Waker::noop().clone() };
            let woken = Arc::new(Mutex::new(woken));
            let waker = |node| Waker::from(Arc::new(NodeWaker { woken: Arc::clone(&woken), node }));
            let wakers = (0..count).map(waker).collect();
            (woken, wakers)
        });
        Self { due: (0..count).collect(), is_due: vec![true; count], wakers }
    }

    /// Marks the nodes that may have woken the run, which `run` wakes again.
    pub fn gather(&mut self, run: &Waker) {
        let Some((woken, _)) = &self.wakers else {
            return (0..self.is_due.len()).for_each(|node| self.mark(node));
        };
        let mut woken = woken.lock();
        woken.run.clone_from(run);
        let nodes = std::mem::take(&mut woken.nodes);
        drop(woken);
        nodes.into_iter().for_each(|node| self.mark(node));
    }

    pub fn mark(&mut self, node: usize) {
        if !std::mem::replace(&mut self.is_due[node], true) {
            self.due.push_back(node);
        }
    }

    pub fn next(&mut self) -> Option<usize> {
        self.due.pop_front().inspect(|&node| self.is_due[node] = false)
    }

    /// The node's own waker, if it has one.
    pub fn waker(&self, node: usize) -> Option<Waker> {
        self.wakers.as_ref().map(|(_, wakers)| wakers[node].clone())
    }
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        // A step that outlasts the run must not keep the run's task in memory.
        if let Some((woken, _)) = &self.wakers {
            let _run = std::mem::replace(&mut woken.lock().run, Waker::noop().clone());
        }
    }
}

impl Wake for NodeWaker {
    fn wake(self: Arc<Self>) {
        let mut woken = self.woken.lock();
        woken.nodes.push(self.node);
        let run = woken.run.clone();
        drop(woken);
        run.wake();
    }
}
