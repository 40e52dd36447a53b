//! Graphs of kernels, which are built node by node. Streams cannot be captured.

use std::sync::Arc;

use super::{Handle, Out, give, kernels::LaunchRequest, streams::Work, with_context};
use crate::status::Status;

/// A node depends only on nodes before it.
pub type Graph = Vec<Node>;

pub struct Node {
    handle: Handle,
    dependencies: Vec<Handle>,
    work: Work,
}

/// Always takes the newest node that may run, so that a missing dependency shows.
fn in_running_order(graph: &Graph) -> Arc<[Work]> {
    let mut waiting = Vec::from_iter(graph);
    let mut order = Vec::new();
    let mut done = std::collections::HashSet::new();
    while let Some(index) =
        waiting.iter().rposition(|node| node.dependencies.iter().all(|other| done.contains(other)))
    {
        let node = waiting.remove(index);
        done.insert(node.handle);
        order.push(node.work.clone());
    }
    order.into()
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphCreate(graph: Out<Handle>, flags: u32) -> u32 {
    with_context(|driver, device| {
        if flags != 0 {
            return Err(Status::InvalidValue);
        }
        let handle = driver.new_handle();
        driver.contexts[device].graphs.insert(handle, Graph::new());
        give(graph, handle)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphAddKernelNode(
    node: Out<Handle>,
    graph: Handle,
    dependencies: *const Handle,
    dependency_count: usize,
    request: Option<&LaunchRequest>,
) -> u32 {
    with_context(|driver, device| {
        let handle = driver.new_handle();
        let context = &mut driver.contexts[device];
        // SAFETY: the caller's arguments fit the kernel.
        let work = unsafe { request.ok_or(Status::InvalidValue)?.prepare(context) }?;
        // SAFETY: the caller passes that many nodes.
        let dependencies =
            Vec::from_iter((0..dependency_count).map(|index| unsafe { *dependencies.add(index) }));
        let graph = context.graphs.get_mut(&graph).ok_or(Status::InvalidValue)?;
        if !dependencies.iter().all(|&other| graph.iter().rev().any(|node| node.handle == other)) {
            return Err(Status::InvalidValue.because("a dependency is no node of the graph"));
        }
        graph.push(Node { handle, dependencies, work });
        give(node, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(
    executable: Out<Handle>,
    graph: Handle,
    _flags: u64,
) -> u32 {
    with_context(|driver, device| {
        let handle = driver.new_handle();
        let context = &mut driver.contexts[device];
        let graph = context.graphs.get(&graph).ok_or(Status::InvalidValue)?;
        context.executable_graphs.insert(handle, in_running_order(graph));
        driver.settings.count("graph", 1);
        give(executable, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> u32 {
    with_context(|driver, device| {
        let graphs = &driver.contexts[device].executable_graphs;
        let work = Work::Graph(Arc::clone(graphs.get(&executable).ok_or(Status::InvalidValue)?));
        driver.settings.count("graph_launch", 1);
        driver.contexts[device].enqueue(stream, work)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> u32 {
    with_context(|driver, device| {
        driver.contexts[device].graphs.remove(&graph).map(drop).ok_or(Status::InvalidValue)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> u32 {
    with_context(|driver, device| {
        let graphs = &mut driver.contexts[device].executable_graphs;
        graphs.remove(&executable).map(drop).ok_or(Status::InvalidValue)
    })
}
