//! A model's queue and its two threads: one reads and tokenises requests, and one runs the network.

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    thread,
    time::Instant,
};

use despina_core::{
    Named, Reply, Response,
    backend::{Context, Job, Scheduler},
    scheduler::{Backlog, QueuePermit},
    statistics::Phases,
};
use despina_tensor::{DataType, Error, Result, Shape, Tensor};
use despina_text::{Encoding, encoding::Input};

use crate::{
    network::Network,
    order::{self, Reading},
    packer::Packer,
    tensors,
};

pub struct Worker {
    jobs: mpsc::Sender<(Job, QueuePermit)>,
    /// The requests that have not been answered. This is what bounds both channels.
    backlog: Backlog,
    vector_bytes: usize,
    /// The most tokens in an input.
    context: usize,
}

struct Open {
    inputs: Vec<Input>,
    /// The vectors so far.
    vectors: Vec<u8>,
    reply: Reply,
    _place: QueuePermit,
}

impl Worker {
    pub fn start(
        context: &Context<'_>,
        network: Network,
        encoding: Arc<Encoding>,
        step_tokens: usize,
    ) -> Result<Self> {
        let ((jobs, unread), (ready, arrivals)) = (mpsc::channel(), mpsc::channel());
        let (own, alive, vector_bytes) =
            (Arc::clone(&encoding), context.alive.clone(), 4 * encoding.dimensions);
        let context_tokens = encoding.context;
        let named = |name: &str| thread::Builder::new().name(name.to_owned());
        let run = move || {
            let (packer, open) = Default::default();
            Steps { network, encoding, packer, open }.run(&arrivals, step_tokens);
            drop(alive);
        };
        (named("tokenizer").spawn(move || read(&unread, &ready, &own)))
            .and_then(|_| named(context.signature.name()).spawn(run))
            .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
        Ok(Self {
            jobs,
            backlog: Backlog::new(context.limits),
            vector_bytes,
            context: context_tokens,
        })
    }
}

impl Scheduler for Worker {
    fn submit(&self, job: Job) {
        /// A token and its segment.
        const TOKEN_BYTES: usize = 5;
        let count = order::count(&job.request).min(Encoding::MAX_TEXTS);
        // The tokens of one first text are repeated in each of its pairs.
        let is_repeated = |input: &&Named| {
            input.name == "text_input" && input.tensor.shape().element_count() < count
        };
        let repeated = job.request.inputs.iter().find(is_repeated);
        let tokens = repeated.map_or(0, |input| input.tensor.buffer().len().min(self.context));
        let coming_bytes = count * (self.vector_bytes + tokens * TOKEN_BYTES);
        match self.backlog.enter(job.request.byte_size() + coming_bytes) {
            // If the threads have gone, dropping the job answers it.
            Ok(place) => drop(self.jobs.send((job, place))),
            Err(full) => job.reply.finish(Err(full)),
        }
    }

    /// Nothing ever waits for a step to fill.
    fn stop_delaying(&self) {}
}

/// Tokenises a text at a time, of the request that will then have had the least. So a small request
/// waits for one text of a large one, and a request whose caller has gone costs no more.
fn read(
    jobs: &mpsc::Receiver<(Job, QueuePermit)>,
    ready: &mpsc::Sender<Open>,
    encoding: &Encoding,
) {
    // By the bytes that each will have had after its next turn, and then by arrival.
    let mut turns = BTreeMap::<(usize, u64), (Reading<'_>, Reply, QueuePermit)>::new();
    let mut arrivals = 0;
    loop {
        let job = if turns.is_empty() { jobs.recv().ok() } else { jobs.try_recv().ok() };
        let ((had, arrival), outcome, reply, place) = match job {
            Some((Job { request, reply, .. }, place)) => {
                arrivals += 1;
                ((0, arrivals), order::begin(request, encoding), reply, place)
            }
            None => {
                let Some((turn, (mut reading, reply, place))) = turns.pop_first() else { return };
                if reply.is_cancelled() {
                    reply.abandon();
                    continue;
                }
                (turn, reading.read_next().map(|()| reading), reply, place)
            }
        };
        match outcome.map(|reading| (reading.next_bytes(), reading)) {
            Ok((Some(bytes), reading)) => {
                turns.insert((had + bytes, arrival), (reading, reply, place));
            }
            Ok((None, Reading { inputs, .. })) => {
                let _ = ready.send(Open { inputs, vectors: Vec::new(), reply, _place: place });
            }
            Err(error) => {
                drop(place);
                reply.finish(Err(error));
            }
        }
    }
}

pub fn check(vector: &[f32], encoding: &Encoding) -> Result<()> {
    match vector.len() == encoding.dimensions && vector.iter().all(|value| value.is_finite()) {
        true => Ok(()),
        false => Err(Error::internal(
            "the model's output is not finite; its weights may be damaged, so download them again",
        )),
    }
}

struct Steps {
    network: Network,
    encoding: Arc<Encoding>,
    packer: Packer,
    open: BTreeMap<u64, Open>,
}

impl Steps {
    /// Until the model has been dropped and its last request has ended.
    fn run(mut self, arrivals: &mpsc::Receiver<Open>, step_tokens: usize) {
        let mut ids = 0..;
        loop {
            let first = if self.open.is_empty() { arrivals.recv().ok() } else { None };
            if self.open.is_empty() && first.is_none() {
                return;
            }
            for (open, id) in first.into_iter().chain(arrivals.try_iter()).zip(&mut ids) {
                self.packer.add(id, open.inputs.iter().map(|input| input.tokens.len()).collect());
                self.open.insert(id, open);
            }
            for (id, gone) in self.open.extract_if(.., |_, open| open.reply.is_cancelled()) {
                self.packer.remove(id);
                gone.reply.abandon();
            }
            self.packer.defer(|id| self.open[&id].reply.is_likely_abandoned());
            let step = self.packer.next(step_tokens);
            self.step(&step);
        }
    }

    fn step(&mut self, step: &[(u64, usize)]) {
        let Some((first, _)) = step.first() else { return };
        let started = Instant::now();
        for (id, _) in step.iter().filter(|(_, at)| *at == 0) {
            self.open.get_mut(id).into_iter().for_each(|open| open.reply.start(started));
        }
        let inputs = Vec::from_iter(step.iter().map(|(id, at)| &self.open[id].inputs[*at]));
        let vectors = match self.network.run(&inputs) {
            Ok(vectors) => Vec::from_iter(vectors.into_iter().map(Ok)),
            // So that only the text at fault fails.
            Err(_) => {
                inputs.iter().map(|input| Ok(self.network.run(&[input])?.remove(0))).collect()
            }
        };
        let phases = Phases { started, inputs_ready: started, computed: None };
        self.open[first].reply.statistics().record_execution(step.len(), phases);
        for (&(id, at), vector) in step.iter().zip(vectors) {
            let Some(open) = self.open.get_mut(&id) else { continue };
            let outcome = vector.and_then(|vector: Vec<f32>| {
                open.vectors.extend(vector.iter().flat_map(|value| value.to_le_bytes()));
                check(&vector, &self.encoding)
            });
            if outcome.is_err() {
                self.packer.remove(id);
            }
            if (outcome.is_err() || at + 1 == open.inputs.len())
                && let Some(Open { inputs, vectors, reply, _place }) = self.open.remove(&id)
            {
                drop(_place);
                reply.finish(
                    outcome.and_then(|()| response(&inputs, vectors, &self.encoding)).map(Some),
                );
            }
        }
    }
}

fn response(inputs: &[Input], vectors: Vec<u8>, encoding: &Encoding) -> Result<Response> {
    let vectors =
        Tensor::new(DataType::Fp32, Shape::new([inputs.len(), encoding.dimensions])?, vectors)?;
    let counts = inputs.iter().map(|input| (input.tokens.len() as u32).to_le_bytes());
    let outputs = vec![
        Named { name: tensors::output(encoding.purpose).into(), tensor: vectors },
        Named {
            name: tensors::COUNTS.into(),
            tensor: Tensor::of_elements(DataType::Uint32, counts)?,
        },
    ];
    Ok(Response { outputs, ..Response::default() })
}
