//! The Responses API, without stored state: a request becomes a chat, and its answer a list of items.

mod answer;
mod request;

pub use self::{answer::answer, request::read};
