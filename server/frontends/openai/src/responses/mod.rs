//! The codec of `/v1/responses`, without stored state. A request's `input` is a list of items, and so
//! is the answer's `output`.

mod input;
mod request;
mod response;

pub use self::{request::read, response::ResponseWriter};

/// The advice for each feature that needs stored state.
const STATELESS: &str = "nothing is stored, so send the whole conversation as 'input'";
