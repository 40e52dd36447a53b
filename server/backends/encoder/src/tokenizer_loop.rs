//! The thread that tokenises a model's requests, and passes them on to its instances.
//!
//! It tokenises one input at a time, for the request that will then have had the fewest bytes
//! tokenised. So a small request waits for only one input of a large one, and a request whose
//! caller has gone costs nothing more.

use std::{collections::BTreeMap, sync::mpsc};

use despina_core::{Reply, backend::Job, scheduler::QueuePermit};
use despina_tensor::Result;
use despina_text::Encoding;

use crate::{
    batch_loop::TokenizedRequest,
    instances::{InstanceInbox, send_to_least_loaded},
    request::RequestTokenizer,
};

/// Tokenises requests until the scheduler has been dropped and the last request has been passed on.
pub fn run(
    jobs: &mpsc::Receiver<(Job, QueuePermit)>,
    instances: &[InstanceInbox],
    encoding: &Encoding,
) {
    let mut queue = TokenizerQueue { waiting: BTreeMap::new(), instances };
    let mut arrival = 0;
    loop {
        // A new request goes before any turn, and the thread blocks only if it has nothing to do.
        let job = if queue.waiting.is_empty() { jobs.recv().ok() } else { jobs.try_recv().ok() };
        if let Some((Job { request, reply, .. }, permit)) = job {
            arrival += 1;
            let priority = TurnPriority { tokenized_bytes: 0, arrival };
            queue.advance(priority, RequestTokenizer::new(request, encoding), reply, permit);
        } else if let Some((priority, request)) = queue.waiting.pop_first() {
            queue.take_turn(priority, request);
        } else {
            return;
        }
    }
}

/// The requests that are being tokenised.
struct TokenizerQueue<'a> {
    waiting: BTreeMap<TurnPriority, TokenizingRequest<'a>>,
    instances: &'a [InstanceInbox],
}

/// A request's position in the queue. The fields are compared in order, and the least goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TurnPriority {
    /// The bytes of the request that will have been tokenised after its next turn.
    tokenized_bytes: usize,
    /// The request's number in the order of arrival.
    arrival: u64,
}

/// A request that has inputs left to tokenise.
struct TokenizingRequest<'a> {
    tokenizer: RequestTokenizer<'a>,
    reply: Reply,
    permit: QueuePermit,
}

impl<'a> TokenizerQueue<'a> {
    /// Tokenises a request's next input, unless its caller has gone.
    fn take_turn(&mut self, priority: TurnPriority, request: TokenizingRequest<'a>) {
        let TokenizingRequest { mut tokenizer, reply, permit } = request;
        if reply.is_cancelled() {
            reply.abandon();
            return;
        }
        let outcome = tokenizer.tokenize_next().map(|()| tokenizer);
        self.advance(priority, outcome, reply, permit);
    }

    /// Acts on the outcome of a request's arrival or turn. The request fails, waits for its next
    /// turn, or goes to an instance.
    fn advance(
        &mut self,
        mut priority: TurnPriority,
        outcome: Result<RequestTokenizer<'a>>,
        reply: Reply,
        permit: QueuePermit,
    ) {
        let tokenizer = match outcome {
            Ok(tokenizer) => tokenizer,
            Err(error) => {
                // The permit goes first, so that the caller's next request finds room.
                drop(permit);
                reply.finish(Err(error));
                return;
            }
        };
        if let Some(bytes) = tokenizer.next_input_bytes() {
            priority.tokenized_bytes += bytes;
            self.waiting.insert(priority, TokenizingRequest { tokenizer, reply, permit });
        } else {
            let request = TokenizedRequest::new(tokenizer.inputs, reply, permit);
            send_to_least_loaded(self.instances, request);
        }
    }
}
