//! Takes one request through an ensemble.
//!
//! A run is a future, and a small data-flow machine. It has a [node](RunNode) for each step, and
//! one or more sinks, which make the responses. A node fires once each of its inputs has a value. A
//! node that reads the stream of a decoupled step fires for each value of that stream, with the
//! same values at its other inputs, and passes its results on in order.
//!
//! Streams have back-pressure. A sink fires only while the caller has room for a response, a step
//! only while it has few enough requests in flight, and a step's responses are read only while its
//! readers have few enough values waiting.

use std::{
    collections::BTreeSet,
    future::poll_fn,
    mem,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use despina_tensor::{Device, Error, Lease, OutputAllocator, Result, Tensor};

use super::{
    graph::{EnsembleGraph, TensorMapping},
    node::{RunNode, StepRequest, TensorValue},
    pipeline::Pipeline,
    wakeups::Wakeups,
};
use crate::{
    Event, Name, NamedTensor, Reply, Request, RequestedOutput, Response, Responses, Sequence,
    backend::Job, reply::cancelled, scheduler::ProxyPermit, sequence::GateTurn, statistics::Phases,
};

/// Runs a job through the pipeline, and answers it. `turns` are the job's turns at the steps'
/// gates.
pub(super) async fn run_request(
    pipeline: Arc<Pipeline>,
    Job { request, rows, mut reply }: Job,
    turns: Vec<Option<GateTurn>>,
    permit: ProxyPermit,
) {
    let started = Instant::now();
    reply.start(started);
    let mut run = EnsembleRun::new(&pipeline, request, &mut reply, turns);
    let end = poll_fn(|context| run.poll(context)).await;
    // Dropping the run cancels the steps that are in flight, and ends the sequence at those that
    // were not reached. Both that and the permit's release happen before the caller learns of the
    // end.
    drop(run);
    drop(permit);
    if end.is_ok() {
        let phases = Phases { started, inputs_ready: started, computed: None };
        reply.statistics().record_execution(rows, phases);
    }
    reply.finish(end);
}

/// The state of one request in an ensemble.
struct EnsembleRun<'a> {
    pipeline: &'a Pipeline,
    /// The caller's request. Its inputs have moved to the nodes that read them.
    request: Request,
    reply: &'a mut Reply,
    /// For each of the graph's tensors, whether this request needs it.
    needed: Vec<bool>,
    /// The steps, each at its index in the graph, and then the sinks.
    nodes: Vec<RunNode>,
    readers: TensorReaders,
    wakeups: Wakeups,
    /// How many of the nodes that must finish have not. The run ends when there are none.
    unfinished: usize,
    /// The response of a sink that reads no stream, which is sent together with the end.
    final_response: Option<Response>,
}

impl<'a> EnsembleRun<'a> {
    fn new(
        pipeline: &'a Pipeline,
        mut request: Request,
        reply: &'a mut Reply,
        turns: Vec<Option<GateTurn>>,
    ) -> Self {
        let graph = &pipeline.graph;
        let outputs: Vec<TensorMapping> = reply
            .outputs()
            .iter()
            .map(|output| TensorMapping {
                name: output.name.clone(),
                tensor: graph.tensors_by_name[&output.name],
            })
            .collect();
        let stateful_tensors = pipeline.tensors_of_stateful_steps(reply.signature(), &request);
        let needed =
            graph.needed_for(outputs.iter().map(|output| output.tensor).chain(stateful_tensors));

        let mut nodes = make_nodes(graph, &needed, &outputs);
        for (node, turn) in nodes.iter_mut().zip(turns) {
            node.must_finish = turn.is_some();
            node.turn = turn;
        }
        let inputs = SortedTensors::new(mem::take(&mut request.inputs));
        let has_batch_dimension = reply.signature().is_batched();
        let mut run = Self {
            pipeline,
            request,
            reply,
            needed,
            readers: TensorReaders::new(&nodes),
            wakeups: Wakeups::new(nodes.len()),
            unfinished: nodes.iter().filter(|node| node.must_finish).count(),
            nodes,
            final_response: None,
        };
        for (index, tensor) in graph.tensors.iter().enumerate() {
            if tensor.writer.is_none() {
                let tensor = inputs.get(&tensor.name);
                run.deliver(index, &TensorValue { tensor, has_batch_dimension, sequence: None });
            }
        }
        run
    }

    /// Advances the nodes until none can move. When ready, it returns how the request ends.
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Response>>> {
        let sinks = self.pipeline.models.len()..self.nodes.len();
        loop {
            self.wakeups.schedule_woken(context.waker());
            // The caller may have made room for the sinks' responses.
            for sink in sinks.clone() {
                self.wakeups.schedule(sink);
            }
            while let Some(index) = self.wakeups.next_due() {
                if self.reply.is_cancelled() {
                    return Poll::Ready(Err(cancelled()));
                }
                match self.wakeups.waker(index) {
                    Some(waker) => self.advance(index, &mut Context::from_waker(&waker))?,
                    None => self.advance(index, context)?,
                }
                if self.unfinished == 0 {
                    return Poll::Ready(Ok(self.final_response.take()));
                }
            }
            let waits_for_room = self.nodes[sinks.clone()].iter().any(RunNode::is_ready);
            if self.reply.poll_change(context, waits_for_room).is_pending() {
                return Poll::Pending;
            }
        }
    }

    /// Lets a node fire at most once and pass on at most one result. It schedules each node that
    /// may be able to move as a result, including this one.
    fn advance(&mut self, index: usize, context: &mut Context<'_>) -> Result<()> {
        let graph = &self.pipeline.graph;
        if self.try_fire(index, context)? {
            // A writer may have been waiting for room at this node's inputs.
            for input in &self.nodes[index].inputs {
                if let Some(writer) = graph.tensors[input.tensor].writer {
                    self.wakeups.schedule(writer);
                }
            }
            self.wakeups.schedule(index);
        }
        let node = &mut self.nodes[index];
        // The node has submitted all that it will, so the sequence's next request cannot overtake
        // it.
        if node.is_done_firing
            && let Some(turn) = node.turn.take()
        {
            turn.pass();
        }
        if self.try_forward_result(index, context)? {
            self.wakeups.schedule(index);
        }
        let node = &self.nodes[index];
        if !node.is_finished && node.is_done_firing && node.in_flight.is_empty() {
            self.finish_node(index);
        }
        Ok(())
    }

    /// Marks a node as finished, and tells its readers that no more values will come.
    fn finish_node(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        node.is_finished = true;
        if node.must_finish {
            self.unfinished -= 1;
        }
        let Some(step) = node.step else { return };
        for tensor in self.pipeline.graph.steps[step].output_tensors() {
            for reader in self.readers.of(tensor) {
                self.nodes[reader.node].close_input(reader.input);
                self.wakeups.schedule(reader.node);
            }
        }
    }

    /// Fires a node if it can fire, or notes that it never will. Returns whether it did either.
    fn try_fire(&mut self, index: usize, context: &Context<'_>) -> Result<bool> {
        let node = &mut self.nodes[index];
        if !node.is_done_firing && node.is_starved {
            node.is_done_firing = true;
            return Ok(true);
        }
        let has_room = match node.step {
            Some(_) => node.in_flight.len() < self.pipeline.graph.max_in_flight,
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

        let values = node.take_values();
        let reads_stream = node.reads_stream();
        // A response of a decoupled step need not have a tensor for each of the step's readers.
        let is_skipped = reads_stream && !node.has_streamed_tensor(&values);
        let sequence = values.iter().find_map(|value| value.sequence.clone());
        match node.step {
            Some(step) => {
                let responses = if is_skipped {
                    None
                } else {
                    Some(self.submit_step(step, values, sequence.as_ref())?)
                };
                self.nodes[index].in_flight.push_back(StepRequest { responses, sequence });
            }
            None if is_skipped => {}
            None if reads_stream => {
                self.reply.send(self.make_response(index, values, sequence)?)?
            }
            None => self.final_response = Some(self.make_response(index, values, sequence)?),
        }
        Ok(true)
    }

    /// Submits a request to a step's model. `sequence` replaces the caller's sequence parameters.
    fn submit_step(
        &self,
        index: usize,
        values: Vec<TensorValue>,
        sequence: Option<&Sequence>,
    ) -> Result<Responses> {
        let step = &self.pipeline.graph.steps[index];
        let model = &self.pipeline.models[index];
        let inputs = self.step_inputs(index, values)?;
        let outputs = step.outputs.iter().filter(|output| self.needed[output.tensor]);
        let Request { id, tenant, parameters, priority, timeout, trace, .. } = &self.request;
        let mut request = Request {
            id: id.clone(),
            tenant: *tenant,
            inputs,
            outputs: outputs.map(|output| RequestedOutput::named(output.name.clone())).collect(),
            parameters: parameters.clone(),
            priority: *priority,
            timeout: *timeout,
            // The outputs of a decoupled step must come into our own memory, because the limit on a
            // stream's unread responses counts only that.
            output_allocator: (!model.is_decoupled()).then(|| Arc::new(InPlaceOutbox) as _),
            names_version: step.version > 0,
            is_step: true,
            trace: trace.clone(),
            ..Request::default()
        };
        if let Some(sequence) = sequence {
            if let Some(turn) = &self.nodes[index].turn
                && sequence.id.as_ref() != Some(&turn.sequence().id)
            {
                turn.note_id_change();
            }
            sequence.write(&mut request.parameters);
        }
        Ok(model.submit(request))
    }

    /// Makes the inputs for a step's model from a value for each entry of the step's `input_map`.
    fn step_inputs(&self, index: usize, values: Vec<TensorValue>) -> Result<Vec<NamedTensor>> {
        let graph = &self.pipeline.graph;
        let model = &self.pipeline.models[index];
        let signature = model.signature();
        let mut inputs = Vec::with_capacity(values.len());
        for (mapping, value) in graph.steps[index].inputs.iter().zip(values) {
            let spec = signature.input(&mapping.name)?;
            match value.into_tensor_for(&spec.dims, signature.is_batched())? {
                Some(tensor) => inputs.push(NamedTensor { name: mapping.name.clone(), tensor }),
                None if spec.optional => {}
                None => return Err(missing_input(graph, mapping.tensor, model.name())),
            }
        }
        signature.sort_inputs(&mut inputs);
        Ok(inputs)
    }

    /// Delivers one result of a step's oldest request to the readers of the step's outputs. Returns
    /// whether there was a result, and room for it.
    fn try_forward_result(&mut self, index: usize, context: &mut Context<'_>) -> Result<bool> {
        let node = &self.nodes[index];
        let Some(step) = node.step else { return Ok(false) };
        if node.in_flight.is_empty() || self.has_full_reader(step) {
            return Ok(false);
        }
        let in_flight = &mut self.nodes[index].in_flight;
        let oldest = &mut in_flight[0];
        let inherited_sequence = oldest.sequence.clone();
        let event = match &mut oldest.responses {
            Some(responses) => responses.poll_event(context),
            // A skipped firing ends at once, with no response.
            None => Poll::Ready(Event::End(Ok(None))),
        };
        let response = match event {
            Poll::Pending => return Ok(false),
            Poll::Ready(Event::Response(response)) => Some(response),
            Poll::Ready(Event::End(end)) => {
                in_flight.pop_front();
                end?
            }
        };

        let model = &self.pipeline.models[step];
        let Response { outputs, parameters, .. } = response.unwrap_or_default();
        // An empty response or a bare end adds nothing to a stream that begins at this step.
        if model.is_decoupled() && outputs.is_empty() {
            return Ok(true);
        }
        let own_sequence = Sequence::read(&parameters)?;
        let sequence =
            if own_sequence.id.is_some() { Some(own_sequence) } else { inherited_sequence };
        let has_batch_dimension = model.signature().is_batched();
        let outputs = SortedTensors::new(outputs);
        for mapping in &self.pipeline.graph.steps[step].outputs {
            let tensor = outputs.get(&mapping.name);
            let value = TensorValue { tensor, has_batch_dimension, sequence: sequence.clone() };
            self.deliver(mapping.tensor, &value);
        }
        Ok(true)
    }

    /// Returns whether any reader of a step's outputs has as many values waiting as it may have.
    fn has_full_reader(&self, step: usize) -> bool {
        let graph = &self.pipeline.graph;
        let mut readers =
            graph.steps[step].output_tensors().flat_map(|tensor| self.readers.of(tensor));
        readers.any(|reader| {
            let node = &self.nodes[reader.node];
            !node.is_done_firing && node.inputs[reader.input].values.len() >= graph.max_in_flight
        })
    }

    /// Gives a tensor's new value to each of its readers that may still fire.
    fn deliver(&mut self, tensor: usize, value: &TensorValue) {
        for reader in self.readers.of(tensor) {
            let node = &mut self.nodes[reader.node];
            if !node.is_done_firing {
                node.push_value(reader.input, value.clone());
                self.wakeups.schedule(reader.node);
            }
        }
    }

    /// Makes one of the ensemble's responses from a value for each of a sink's inputs.
    fn make_response(
        &self,
        sink: usize,
        values: Vec<TensorValue>,
        sequence: Option<Sequence>,
    ) -> Result<Response> {
        let signature = self.reply.signature();
        let mut response = Response::default();
        for (input, value) in self.nodes[sink].inputs.iter().zip(values) {
            let dims = signature.output(&input.name)?.own_dims();
            if let Some(tensor) = value.into_tensor_for(dims, signature.is_batched())? {
                response.outputs.push(NamedTensor { name: input.name.clone(), tensor });
            }
        }
        if let Some(sequence) = sequence {
            sequence.write(&mut response.parameters);
        }
        Ok(response)
    }
}

/// Returns a node for each of the graph's steps, and then the sinks for the requested `outputs`.
fn make_nodes(graph: &EnsembleGraph, needed: &[bool], outputs: &[TensorMapping]) -> Vec<RunNode> {
    let steps = graph.steps.iter().enumerate();
    let mut nodes: Vec<RunNode> = steps
        .map(|(index, step)| RunNode::for_step(graph, index, step.writes_any(needed)))
        .collect();

    // Each stream among the outputs has a sink, and so responses, of its own. An output that is in
    // no stream goes into every response. Such outputs get their own sink only if there is no
    // stream.
    let stream_of = |output: &TensorMapping| graph.tensors[output.tensor].stream;
    let mut streams: BTreeSet<Option<usize>> = outputs.iter().map(stream_of).collect();
    if streams.len() > 1 {
        streams.remove(&None);
    }
    nodes.extend(streams.into_iter().map(|stream| {
        let belongs = |output: &&TensorMapping| [None, stream].contains(&stream_of(output));
        RunNode::sink(graph, outputs.iter().filter(belongs))
    }));
    nodes
}

/// Returns the error for a tensor that has no value, although the model `reader` needs it.
fn missing_input(graph: &EnsembleGraph, tensor: usize, reader: &str) -> Error {
    let tensor = &graph.tensors[tensor];
    match tensor.writer {
        None => {
            Error::invalid(format!("the request lacks '{}', which '{reader}' needs", tensor.name))
        }
        Some(writer) => Error::internal(format!(
            "step '{}' left out tensor '{}', which '{reader}' needs",
            graph.steps[writer].model, tensor.name
        )),
    }
}

/// The inputs of all of a run's nodes, sorted by the tensor that they read. One flat list costs a
/// request a single allocation, however many tensors there are.
struct TensorReaders(Vec<TensorReader>);

/// An input of a node, and the tensor that it reads. All three fields are indices.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TensorReader {
    tensor: usize,
    node: usize,
    input: usize,
}

impl TensorReaders {
    fn new(nodes: &[RunNode]) -> Self {
        let mut readers = Vec::with_capacity(nodes.iter().map(|node| node.inputs.len()).sum());
        for (node_index, node) in nodes.iter().enumerate() {
            for (input_index, input) in node.inputs.iter().enumerate() {
                readers.push(TensorReader {
                    tensor: input.tensor,
                    node: node_index,
                    input: input_index,
                });
            }
        }
        readers.sort_unstable();
        Self(readers)
    }

    fn of(&self, tensor: usize) -> &[TensorReader] {
        let from_first = &self.0[self.0.partition_point(|reader| reader.tensor < tensor)..];
        &from_first[..from_first.partition_point(|reader| reader.tensor == tensor)]
    }
}

/// Tensors in the order of their names, so that each can be found by a binary search.
struct SortedTensors(Vec<NamedTensor>);

impl SortedTensors {
    fn new(mut tensors: Vec<NamedTensor>) -> Self {
        tensors.sort_unstable_by(|left, right| left.name.cmp(&right.name));
        Self(tensors)
    }

    fn get(&self, name: &Name) -> Option<Tensor> {
        let index = self.0.binary_search_by(|named| named.name.cmp(name)).ok()?;
        Some(self.0[index].tensor.clone())
    }
}

/// An outbox that lets a step leave each output in whatever memory it is in, such as a GPU's.
#[derive(Debug)]
struct InPlaceOutbox;

impl OutputAllocator for InPlaceOutbox {
    fn allocate(&self, _: usize, _: Option<Device>) -> Result<Option<Lease>> {
        Ok(None)
    }

    fn holds(&self, _: &Lease) -> bool {
        true
    }
}
