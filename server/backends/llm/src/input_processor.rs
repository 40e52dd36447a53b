//! Checks and tokenises requests, on threads that do not run the engine.

use std::{
    hash::RandomState,
    sync::{Arc, mpsc},
};

use despina_core::{Reply, Request, resume::ResumeRequest, scheduler::QueuePermit};
use despina_generation::GenerateRequest;
use despina_tensor::Result;
use despina_text::Language;

use crate::{engine_core::WaitingRequest, instances::Instances, threads::ModelThreads};

/// Turns what callers submit into requests for the engine loops.
#[derive(Clone)]
pub struct InputProcessor {
    language: Arc<Language>,
    instances: Arc<Instances>,
    /// Hashes a request's id to its group. All of a model's processors have the same hasher.
    group_hasher: RandomState,
    /// Whether requests may reuse each other's pages (`enable_prefix_caching`).
    shares_prefixes: bool,
}

/// A request that is counted in the backlog, and that no input processor has looked at yet.
pub struct UnreadRequest {
    pub submission: Submission,
    pub reply: Reply,
    pub permit: QueuePermit,
}

/// The two forms in which a request arrives.
pub enum Submission {
    /// A caller's input tensors.
    Inputs(Request),
    /// A generation that a gateway hands over.
    Resumed(Box<ResumeRequest>),
}

impl InputProcessor {
    pub fn new(language: Arc<Language>, instances: Arc<Instances>, shares_prefixes: bool) -> Self {
        Self { language, instances, group_hasher: RandomState::new(), shares_prefixes }
    }

    /// Starts a thread that processes requests in turn, until the returned sender is dropped.
    pub fn start(self, threads: &ModelThreads) -> Result<mpsc::Sender<UnreadRequest>> {
        let (sender, requests) = mpsc::channel();
        threads.spawn("tokenizer", move || {
            for request in requests {
                self.process(request);
            }
        })?;
        Ok(sender)
    }

    fn process(&self, UnreadRequest { submission, reply, permit }: UnreadRequest) {
        if reply.is_cancelled() {
            return reply.abandon();
        }
        let request = match submission {
            Submission::Resumed(request) => GenerateRequest::resume(*request, &self.language),
            Submission::Inputs(request) => {
                GenerateRequest::read(request, reply.outputs(), &self.language)
            }
        };
        match request.and_then(|request| request.begin(&self.language, &self.group_hasher)) {
            Ok(request) => {
                let salt = self.cache_salt(&request);
                let waiting = WaitingRequest { request, salt, reply, permit, load: None };
                self.instances.send_request(waiting, self.language.long_rope_after);
            }
            Err(error) => {
                // The permit goes first, so that a caller who retries at once finds room.
                drop(permit);
                reply.finish(Err(error));
            }
        }
    }

    /// Returns the salt that decides with whom a request shares pages of the prefix cache.
    fn cache_salt(&self, request: &GenerateRequest) -> Arc<[u8]> {
        if self.shares_prefixes {
            request.prefix_salt().into()
        } else {
            // With a salt of its own, a request's choices still share their prompt, and a
            // pre-empted sequence still finds its own pages.
            fastrand::u128(..).to_le_bytes().into()
        }
    }
}
