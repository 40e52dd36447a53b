//! The KServe v2 protocol with Triton's extensions, over gRPC and HTTP, and Triton's metrics.
//!
//! Each frontend (`grpc`, `http` and `metrics`) is a function from an HTTP request to a response.
//! `despina-net` finds the request's endpoint and checks its key first. The other modules hold what
//! means the same in both protocols, most of it as methods of [`Server`].
//!
//! This crate must never know a backend or a socket.

mod describe;
mod grpc;
mod http;
mod load;
mod metrics;
mod parameters;
mod principal;
mod references;
mod regions;
mod sequence_abort;
mod server;

pub use self::{
    grpc::{GrpcCall, GrpcEndpoint, GrpcFrontend, GrpcOptions, StreamFlowState},
    http::{
        AdminEndpoint, HttpCall, HttpEndpoint, HttpFrontend, fuzzing, tensor_from_json,
        tensor_to_json,
    },
    metrics::MetricsFrontend,
    principal::{CallerPolicy, Principal},
    references::{ReferenceSource, References},
    server::Server,
};
