//! Takes one request through an ensemble.
//!
//! A node fires once each of its inputs has a value. One that reads a stream fires for each of its
//! values, with the same values of its other inputs, and passes its results on in order.

use std::{
    collections::{BTreeSet, VecDeque},
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use despina_tensor::{Device, Error, Lease, Outbox, Result, Shape, Tensor};

use super::Pipeline;
use crate::{
    Event, Name, Named, Reply, Request, RequestedOutput, Response, Responses, Sequence,
    backend::Job, scheduler::Place, sequence::Turn, signature::fits, statistics::Phases,
};

pub async fn run(
    pipeline: Arc<Pipeline>,
    Job { request, rows, mut reply }: Job,
    turns: Vec<Option<Turn>>,
    place: Place,
) {
    let started = Instant::now();
    reply.start(started);
    let mut run = Run::new(&pipeline, request, &mut reply);
    run.nodes
        .iter_mut()
        .zip(turns)
        .for_each(|(node, turn)| (node.must_finish, node.turn) = (turn.is_some(), turn));
    let end = poll_fn(|context| run.poll(context)).await;
    // This cancels the steps that are under way, and ends the sequence at those that were not reached.
    drop((run, place));
    if end.is_ok() {
        let phases = Phases { started, inputs_ready: started, computed: None };
        reply.statistics().record_execution(rows, phases);
    }
    reply.finish(end);
}

#[derive(Clone, Default)]
struct Value {
    /// `None` if it was left out.
    tensor: Option<Tensor>,
    is_batched: bool,
    /// A step's response can move what follows into another sequence.
    sequence: Option<Sequence>,
}

struct Inbox {
    name: Name,
    wire: usize,
    is_stream: bool,
    values: VecDeque<Value>,
}

struct Node {
    /// `None` for one that makes the ensemble's responses.
    step: Option<usize>,
    inboxes: Vec<Inbox>,
    /// Oldest first, each with its sequence. `None` keeps the place of a turn that was skipped.
    calls: VecDeque<(Option<Responses>, Option<Sequence>)>,
    /// It will not fire again.
    is_spent: bool,
    /// Its place among the steps of the request's sequence, until it is spent.
    turn: Option<Turn>,
    /// Its model may keep state for the request's sequence, so it runs even if nothing reads it any more.
    must_finish: bool,
}

struct Run<'a> {
    pipeline: &'a Pipeline,
    /// Without its inputs.
    request: Request,
    reply: &'a mut Reply,
    needed: Vec<bool>,
    /// The steps first, each at its own number.
    nodes: Vec<Node>,
    last: Option<Response>,
}

impl<'a> Run<'a> {
    fn new(pipeline: &'a Pipeline, mut request: Request, reply: &'a mut Reply) -> Self {
        let graph = &pipeline.graph;
        let outputs = reply.outputs().iter().map(|it| (it.name.clone(), graph.by_name[&it.name]));
        let outputs = Vec::from_iter(outputs);
        let owed = pipeline.stateful_wires(reply.signature(), &request);
        let needed = graph.needed(outputs.iter().map(|output| output.1).chain(owed));
        let stream = |wire: usize| graph.wires[wire].stream;
        let node = |step, inputs: &mut dyn Iterator<Item = &(Name, usize)>, is_spent| {
            let inboxes = inputs.map(|(name, wire)| {
                let (is_stream, values) = (stream(*wire).is_some(), VecDeque::new());
                Inbox { name: name.clone(), wire: *wire, is_stream, values }
            });
            Node {
                step,
                inboxes: inboxes.collect(),
                calls: VecDeque::new(),
                is_spent,
                turn: None,
                must_finish: false,
            }
        };
        let mut nodes = Vec::from_iter(graph.steps.iter().enumerate().map(|(at, step)| {
            let is_needed = step.outputs.iter().any(|output| needed[output.1]);
            node(Some(at), &mut step.inputs.iter().filter(|_| is_needed), !is_needed)
        }));
        // Each stream makes responses of its own.
        let mut streams = BTreeSet::from_iter(outputs.iter().map(|output| stream(output.1)));
        if streams.len() > 1 {
            streams.remove(&None);
        }
        nodes.extend(streams.into_iter().map(|own| {
            let is_read = |it: &&(Name, usize)| [None, own].contains(&stream(it.1));
            node(None, &mut outputs.iter().filter(is_read), false)
        }));

        let (mut inputs, is_batched) =
            (std::mem::take(&mut request.inputs), reply.signature().is_batched());
        let mut run = Self { pipeline, request, reply, needed, nodes, last: None };
        for (at, wire) in graph.wires.iter().enumerate().filter(|it| it.1.writer.is_none()) {
            let tensor = take(&mut inputs, &wire.name);
            run.deliver(at, &Value { tensor, is_batched, sequence: None });
        }
        run
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Response>>> {
        loop {
            let mut has_moved = false;
            for at in 0..self.nodes.len() {
                if self.reply.is_cancelled() {
                    return Poll::Ready(Err(crate::reply::cancelled()));
                }
                has_moved |= self.fire(at, context)?;
                let Node { turn, is_spent, .. } = &mut self.nodes[at];
                turn.take_if(|_| *is_spent).into_iter().for_each(Turn::pass);
                has_moved |= self.collect(at, context)?;
            }
            let sinks = &self.nodes[self.pipeline.models.len()..];
            let is_owed =
                |node: &Node| node.must_finish && !(node.is_spent && node.calls.is_empty());
            if sinks.iter().all(|node| node.is_spent) && !self.nodes.iter().any(is_owed) {
                return Poll::Ready(Ok(self.last.take()));
            }
            let needs_room = sinks.iter().any(Node::is_ready);
            if !has_moved && self.reply.poll_change(context, needs_room).is_pending() {
                return Poll::Pending;
            }
        }
    }

    /// Gives whether anything changed.
    fn fire(&mut self, at: usize, context: &Context<'_>) -> Result<bool> {
        let (graph, node) = (&self.pipeline.graph, &self.nodes[at]);
        let is_dry = |inbox: &Inbox| {
            let writer = graph.wires[inbox.wire].writer.map(|step| &self.nodes[step]);
            inbox.values.is_empty() && writer.is_some_and(|it| it.is_spent && it.calls.is_empty())
        };
        if !node.is_spent && node.inboxes.iter().any(is_dry) {
            self.nodes[at].is_spent = true;
            return Ok(true);
        }
        let has_room = match node.step {
            Some(_) => node.calls.len() < graph.max_in_flight,
            None => self.reply.has_room(),
        };
        if !node.is_ready() || !has_room {
            return Ok(false);
        }
        if let Some(turn) = &node.turn
            && turn.poll(context)?.is_pending()
        {
            return Ok(false);
        }

        let node = &mut self.nodes[at];
        let is_repeated = node.inboxes.iter().any(|inbox| inbox.is_stream);
        node.is_spent = !is_repeated;
        let values = Vec::from_iter(node.inboxes.iter_mut().map(|inbox| {
            let is_kept = is_repeated && !inbox.is_stream;
            let value =
                if is_kept { inbox.values.front().cloned() } else { inbox.values.pop_front() };
            value.unwrap_or_default()
        }));
        let mut pairs = node.inboxes.iter().zip(&values);
        // A response of a decoupled step need not have something for each of its readers.
        let is_skipped =
            is_repeated && pairs.all(|(inbox, value)| !inbox.is_stream || value.tensor.is_none());
        let sequence = values.iter().find_map(|value| value.sequence.clone());
        match node.step {
            Some(step) => {
                let call = (!is_skipped).then(|| self.call(step, values, &sequence)).transpose()?;
                self.nodes[at].calls.push_back((call, sequence));
            }
            None if is_skipped => {}
            None if is_repeated => self.reply.send(self.response(at, values, sequence)?)?,
            None => self.last = Some(self.response(at, values, sequence)?),
        }
        Ok(true)
    }

    fn call(
        &self,
        at: usize,
        values: Vec<Value>,
        sequence: &Option<Sequence>,
    ) -> Result<Responses> {
        let (graph, model) = (&self.pipeline.graph, &self.pipeline.models[at]);
        let (signature, mut inputs) = (model.signature(), Vec::with_capacity(values.len()));
        for ((name, wire), value) in graph.steps[at].inputs.iter().zip(values) {
            let (spec, wire) = (signature.input(name)?, &graph.wires[*wire]);
            let (tensor, step) = (value.shaped(&spec.dims, signature.is_batched())?, model.name());
            match (tensor, wire.writer) {
                (Some(tensor), _) => inputs.push(Named { name: name.clone(), tensor }),
                _ if spec.optional => {}
                (_, None) => {
                    let problem =
                        format!("the request lacks '{}', which '{step}' needs", wire.name);
                    return Err(Error::invalid(problem));
                }
                (_, Some(writer)) => {
                    return Err(Error::internal(format!(
                        "step '{}' left out tensor '{}', which '{step}' needs",
                        graph.steps[writer].model, wire.name
                    )));
                }
            }
        }
        signature.sort_inputs(&mut inputs);
        let outputs = graph.steps[at].outputs.iter().filter(|output| self.needed[output.1]);
        let Request { id, tenant, parameters, priority, timeout, trace, .. } = &self.request;
        let mut request = Request {
            id: id.clone(),
            tenant: *tenant,
            inputs,
            outputs: outputs.map(|output| RequestedOutput::named(output.0.clone())).collect(),
            parameters: parameters.clone(),
            priority: *priority,
            timeout: *timeout,
            // What a stream holds unread is measured only in our own memory.
            outbox: (!model.is_decoupled()).then(|| Arc::new(InPlace) as _),
            names_version: graph.steps[at].version > 0,
            trace: trace.clone(),
            ..Request::default()
        };
        if let Some(sequence) = sequence {
            let is_moved = |turn: &&Turn| Some(&turn.sequence().id) != sequence.id.as_ref();
            self.nodes[at].turn.iter().filter(is_moved).for_each(Turn::note_move);
            sequence.write(&mut request.parameters);
        }
        Ok(model.submit(request))
    }

    /// Passes on one result of a step's oldest call, and gives whether there was one.
    fn collect(&mut self, at: usize, context: &mut Context<'_>) -> Result<bool> {
        let graph = &self.pipeline.graph;
        let Some(step) = self.nodes[at].step.filter(|_| !self.nodes[at].calls.is_empty()) else {
            return Ok(false);
        };
        let readers = self.nodes.iter().filter(|it| !it.is_spent).flat_map(|it| &it.inboxes);
        let is_full = |inbox: &Inbox| {
            graph.wires[inbox.wire].writer == Some(step)
                && inbox.values.len() >= graph.max_in_flight
        };
        if readers.into_iter().any(is_full) {
            return Ok(false);
        }
        let (model, calls) = (&self.pipeline.models[step], &mut self.nodes[at].calls);
        let sequence = calls[0].1.clone();
        let response = match calls[0].0.as_mut().map(|call| call.poll_event(context)) {
            Some(Poll::Pending) => return Ok(false),
            Some(Poll::Ready(Event::Response(response))) => Some(response),
            Some(Poll::Ready(Event::End(end))) => calls.pop_front().and(end?),
            None => calls.pop_front().and(None),
        };
        let Response { mut outputs, parameters } = response.unwrap_or_default();
        if model.is_decoupled() && outputs.is_empty() {
            return Ok(true);
        }
        let sequence = Some(Sequence::read(&parameters)?).filter(|it| it.id.is_some()).or(sequence);
        let is_batched = model.signature().is_batched();
        for (name, wire) in &graph.steps[step].outputs {
            let (tensor, sequence) = (take(&mut outputs, name), sequence.clone());
            self.deliver(*wire, &Value { tensor, is_batched, sequence });
        }
        Ok(true)
    }

    fn deliver(&mut self, wire: usize, value: &Value) {
        let inboxes =
            self.nodes.iter_mut().filter(|it| !it.is_spent).flat_map(|it| &mut it.inboxes);
        inboxes.filter(|it| it.wire == wire).for_each(|it| it.values.push_back(value.clone()));
    }

    fn response(
        &self,
        at: usize,
        values: Vec<Value>,
        sequence: Option<Sequence>,
    ) -> Result<Response> {
        let (signature, mut response) = (self.reply.signature(), Response::default());
        for (Inbox { name, .. }, value) in self.nodes[at].inboxes.iter().zip(values) {
            let tensor =
                value.shaped(signature.output(name)?.own_dims(), signature.is_batched())?;
            response.outputs.extend(tensor.map(|tensor| Named { name: name.clone(), tensor }));
        }
        sequence.iter().for_each(|sequence| sequence.write(&mut response.parameters));
        Ok(response)
    }
}

impl Node {
    fn is_ready(&self) -> bool {
        !self.is_spent && self.inboxes.iter().all(|inbox| !inbox.values.is_empty())
    }
}

impl Value {
    /// Between a model that batches and one that does not, a batch of one comes or goes as needed.
    fn shaped(self, dims: &[i64], is_batched: bool) -> Result<Option<Tensor>> {
        let Some(mut tensor) = self.tensor else { return Ok(None) };
        let shape = tensor.shape().clone();
        match (self.is_batched, is_batched, &*shape) {
            (false, true, _) if fits(&shape, &dims[1..]) => {
                tensor.reshape(Shape::new([1].into_iter().chain(shape.iter().copied()))?)?;
            }
            (true, false, [1, rest @ ..]) if !fits(&shape, dims) => {
                tensor.reshape(Shape::new(rest.iter().copied())?)?;
            }
            _ => {}
        }
        Ok(Some(tensor))
    }
}

fn take(tensors: &mut Vec<Named>, name: &str) -> Option<Tensor> {
    tensors.iter().position(|it| it.name == name).map(|at| tensors.swap_remove(at).tensor)
}

/// Has a step leave each output in whatever memory it is in.
#[derive(Debug)]
struct InPlace;

impl Outbox for InPlace {
    fn allocate(&self, _: usize, _: Option<Device>) -> Result<Option<Lease>> {
        Ok(None)
    }

    fn holds(&self, _: &Lease) -> bool {
        true
    }
}
