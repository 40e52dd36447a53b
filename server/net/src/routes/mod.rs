//! The route tables, which are the only places that say what a path means.
//!
//! [`http`] has a row for each route of the HTTP port, and [`grpc`] one for each gRPC method. A row
//! names the endpoint that answers, the rule from [`rules`] that a caller must meet, and whether the
//! request log has a line for it. [`lookup`] finds an HTTP request's row, and [`openapi`] describes
//! the rows.

pub mod grpc;
pub mod http;
pub mod lookup;
pub mod openapi;
mod pattern;
mod rules;
