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

use super::{Pipeline, wakeups::Wakeups};
use crate::{
    Event, Name, Named, Reply, Request, RequestedOutput, Response, Responses, Sequence,
    backend::Job, scheduler::ProxyPermit, sequence::Turn, signature::fits, statistics::Phases,
};

pub async fn run(
    pipeline: Arc<Pipeline>,
    Job { request, rows, mut reply }: Job,
    turns: Vec<Option<Turn>>,
    place: ProxyPermit,
) {
    let started = Instant::now();
    reply.start(started);
    let mut run = Run::new(&pipeline, request, &mut reply);
    for (node, turn) in run.nodes.iter_mut().zip(turns) {
        node.must_finish = turn.is_some();
        node.turn = turn;
    }
    run.owed = run.nodes.iter().filter(|node| node.must_finish).count();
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
    /// Its writer has finished.
    is_closed: bool,
}

struct Node {
    /// `None` for one that makes the ensemble's responses.
    step: Option<usize>,
    inboxes: Vec<Inbox>,
    /// Oldest first, each with its sequence. `None` keeps the place of a turn that was skipped.
    calls: VecDeque<(Option<Responses>, Option<Sequence>)>,
    /// How many of its inboxes have no value.
    empty: usize,
    /// One of those will never have one.
    is_dry: bool,
    /// It will not fire again.
    is_spent: bool,
    /// Its calls have ended too, and its readers have been told.
    is_finished: bool,
    /// Its place among the steps of the request's sequence, until it is spent.
    turn: Option<Turn>,
    /// It makes responses. Or its model may keep state for the request's sequence, so it runs even if
    /// nothing reads it any more.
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
    /// Each inbox as its wire, its node and its place there, in rising order.
    readers: Vec<(usize, usize, usize)>,
    wakeups: Wakeups,
    /// How many nodes must finish, and have not.
    owed: usize,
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
        let node =
            |step: Option<usize>, inputs: &mut dyn Iterator<Item = &(Name, usize)>, is_spent| {
                let inboxes = inputs.map(|(name, wire)| {
                    let is_stream = stream(*wire).is_some();
                    let values = VecDeque::new();
                    Inbox { name: name.clone(), wire: *wire, is_stream, values, is_closed: false }
                });
                let inboxes = Vec::from_iter(inboxes);
                Node {
                    step,
                    empty: inboxes.len(),
                    inboxes,
                    is_dry: false,
                    is_finished: false,
                    calls: VecDeque::new(),
                    is_spent,
                    turn: None,
                    must_finish: step.is_none(),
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

        let inboxes = nodes.iter().enumerate().flat_map(|(at, node)| {
            node.inboxes.iter().enumerate().map(move |(place, inbox)| (inbox.wire, at, place))
        });
        let mut readers = Vec::from_iter(inboxes);
        readers.sort_unstable();

        let inputs = ByName::new(std::mem::take(&mut request.inputs));
        let is_batched = reply.signature().is_batched();
        let wakeups = Wakeups::new(nodes.len());
        let mut run =
            Self { pipeline, request, reply, needed, nodes, readers, wakeups, owed: 0, last: None };
        for (at, wire) in graph.wires.iter().enumerate().filter(|it| it.1.writer.is_none()) {
            run.deliver(at, &Value { tensor: inputs.get(&wire.name), is_batched, sequence: None });
        }
        run
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Response>>> {
        let sinks = self.pipeline.models.len()..self.nodes.len();
        loop {
            self.wakeups.gather(context.waker());
            // The caller may have made room for their responses.
            sinks.clone().for_each(|at| self.wakeups.mark(at));
            while let Some(at) = self.wakeups.next() {
                if self.reply.is_cancelled() {
                    return Poll::Ready(Err(crate::reply::cancelled()));
                }
                match self.wakeups.waker(at) {
                    Some(waker) => self.advance(at, &mut Context::from_waker(&waker))?,
                    None => self.advance(at, context)?,
                }
                if self.owed == 0 {
                    return Poll::Ready(Ok(self.last.take()));
                }
            }
            let needs_room = self.nodes[sinks.clone()].iter().any(Node::is_ready);
            if self.reply.poll_change(context, needs_room).is_pending() {
                return Poll::Pending;
            }
        }
    }

    /// Takes one node a step further, and marks those that may then be able to move.
    fn advance(&mut self, at: usize, context: &mut Context<'_>) -> Result<()> {
        let graph = &self.pipeline.graph;
        if self.fire(at, context)? {
            // A writer may have waited for room in this node's inboxes.
            let writers =
                self.nodes[at].inboxes.iter().filter_map(|it| graph.wires[it.wire].writer);
            writers.chain([at]).for_each(|node| self.wakeups.mark(node));
        }
        let Node { turn, is_spent, .. } = &mut self.nodes[at];
        turn.take_if(|_| *is_spent).into_iter().for_each(Turn::pass);
        if self.collect(at, context)? {
            self.wakeups.mark(at);
        }
        let node = &mut self.nodes[at];
        if node.is_finished || !node.is_spent || !node.calls.is_empty() {
            return Ok(());
        }
        node.is_finished = true;
        self.owed -= usize::from(node.must_finish);
        let outputs = node.step.into_iter().flat_map(|step| &graph.steps[step].outputs);
        for &(_, reader, place) in outputs.flat_map(|output| readers_of(&self.readers, output.1)) {
            let node = &mut self.nodes[reader];
            node.inboxes[place].is_closed = true;
            node.is_dry |= node.inboxes[place].values.is_empty();
            self.wakeups.mark(reader);
        }
        Ok(())
    }

    /// Gives whether anything changed.
    fn fire(&mut self, at: usize, context: &Context<'_>) -> Result<bool> {
        let graph = &self.pipeline.graph;
        let node = &self.nodes[at];
        if !node.is_spent && node.is_dry {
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
        let empty = node.inboxes.iter().filter(|inbox| inbox.values.is_empty());
        node.is_dry = empty.clone().any(|inbox| inbox.is_closed);
        node.empty = empty.count();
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
            is_step: true,
            trace: trace.clone(),
            ..Request::default()
        };
        if let Some(sequence) = sequence {
            let is_moved = |turn: &&Turn| Some(&turn.sequence().id) != sequence.id.as_ref();
            self.nodes[at].turn.iter().filter(is_moved).for_each(Turn::note_id_change);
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
        let wires = graph.steps[step].outputs.iter().map(|output| output.1);
        let is_full = |&(_, reader, place): &(usize, usize, usize)| {
            let node = &self.nodes[reader];
            !node.is_spent && node.inboxes[place].values.len() >= graph.max_in_flight
        };
        if wires.flat_map(|wire| readers_of(&self.readers, wire)).any(is_full) {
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
        let Response { outputs, parameters, .. } = response.unwrap_or_default();
        if model.is_decoupled() && outputs.is_empty() {
            return Ok(true);
        }
        let sequence = Some(Sequence::read(&parameters)?).filter(|it| it.id.is_some()).or(sequence);
        let is_batched = model.signature().is_batched();
        let outputs = ByName::new(outputs);
        for (name, wire) in &graph.steps[step].outputs {
            let value = Value { tensor: outputs.get(name), is_batched, sequence: sequence.clone() };
            self.deliver(*wire, &value);
        }
        Ok(true)
    }

    fn deliver(&mut self, wire: usize, value: &Value) {
        for &(_, reader, place) in readers_of(&self.readers, wire) {
            let node = &mut self.nodes[reader];
            if !node.is_spent {
                let values = &mut node.inboxes[place].values;
                node.empty -= usize::from(values.is_empty());
                values.push_back(value.clone());
                self.wakeups.mark(reader);
            }
        }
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
        !self.is_spent && self.empty == 0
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

fn readers_of(readers: &[(usize, usize, usize)], wire: usize) -> &[(usize, usize, usize)] {
    let readers = &readers[readers.partition_point(|reader| reader.0 < wire)..];
    &readers[..readers.partition_point(|reader| reader.0 == wire)]
}

/// Tensors in the order of their names.
struct ByName(Vec<Named>);

impl ByName {
    fn new(mut tensors: Vec<Named>) -> Self {
        tensors.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        Self(tensors)
    }

    fn get(&self, name: &Name) -> Option<Tensor> {
        let at = self.0.binary_search_by(|named| named.name.cmp(name)).ok()?;
        Some(self.0[at].tensor.clone())
    }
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
