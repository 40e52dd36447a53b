//! The network server, which takes a call from a socket to the frontend that answers it.
//!
//! 1. `listener` accepts a connection, and gives it to one of the network `threads`.
//! 2. `connection` does the TLS handshake and runs HTTP/1.1 or HTTP/2. It closes a connection that
//!    is idle or slow (`activity`), or that leaves too many answers unread (`outgoing`).
//! 3. `http_service` or `grpc_service` finds each call's row in the tables in `routes`, checks the
//!    caller against that row's rule (`access` and `cors`), and calls the row's frontend.
//! 4. `observer` gives the call its request id, its span and its line in the request log.
//!
//! To add a route, add a row to `routes/http.rs` or `routes/grpc.rs`, and handle the row's endpoint
//! in its frontend.
//!
//! This crate takes plain settings. It must never know a flag's parser, a backend, or what the body
//! of a request means.

mod access;
mod activity;
mod connection;
mod cors;
mod descriptors;
mod grpc_service;
mod http_service;
mod listener;
mod observer;
mod outgoing;
mod routes;
#[allow(unsafe_code)]
mod send_queue;
mod stream;
pub mod threads;
mod tls;
mod worker_header;

pub use self::{
    access::AccessControl,
    activity::ConnectionTimeouts,
    connection::{ConnectionSettings, Http2Keepalive, PortService},
    cors::Cors,
    grpc_service::GrpcService,
    http_service::HttpService,
    listener::{BoundSocket, Port, PortKind, listen},
    observer::CallObserver,
    outgoing::OutgoingBudget,
    routes::openapi::describe as describe_api,
    tls::{Alpn, ServerTls, TlsFiles},
};
