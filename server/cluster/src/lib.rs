//! Runs many processes as one server. A [`ClusterMember`] is either a worker, which runs models, or a
//! gateway, whose proxy models forward requests to workers. This crate knows no frontend and no
//! backend, and owns no listening socket.
//!
//! NATS only says who the members are. Everything else goes over one gRPC connection from each
//! gateway to each worker, so that traffic goes on without NATS: requests, loads, KV events and
//! heartbeats.
//!
//! A request travels like this:
//! 1. A frontend submits it to a proxy model in `gateway`, as it would to any model.
//! 2. The [`router`] picks a worker by its prefix cache and its load. A long prompt may first go to
//!    a prefill worker, from which the decode worker then pulls the KV pages.
//! 3. `wire` encodes the request, and `link` carries it, with a token from `secret`.
//! 4. `worker` submits it to the real model, and streams the responses back.
//! 5. If that worker is lost, the gateway migrates the request to another. A generation resumes
//!    from the tokens that it has.
//!
//! `member` joins and leaves the cluster, and routes the calls on the data plane's port.

mod changes;
#[doc(hidden)]
pub mod fuzzing;
mod gateway;
mod link;
mod member;
pub mod router;
mod secret;
mod settings;
mod wire;
mod worker;

pub use despina_bus::{Bus, Card, DEFAULT_NAMESPACE, NatsOptions, Role};

pub use self::{
    changes::ChangeNotifier, gateway::WORKER_HEADER, member::ClusterMember,
    settings::MemberSettings,
};
