//! Many processes as one server. A [`Member`] is a worker, which offers its models, or a gateway, whose
//! models stand in for the workers'. This crate knows no frontend, and owns no listening socket.
//!
//! NATS says who the members are. All else goes over one gRPC connection from a gateway to a worker,
//! so that it goes on without NATS: requests, loads, the pages that a worker has, and signs of life.

#[doc(hidden)]
pub mod fuzzing;
mod gateway;
mod link;
mod member;
pub mod router;
mod secret;
mod wire;
mod wire_resume;
mod worker;

pub use despina_bus::{Bus, Card, DEFAULT_NAMESPACE, Options, Role};

pub use self::{
    gateway::WORKER_HEADER,
    member::{Changes, Member, Settings},
};
