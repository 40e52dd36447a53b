//! Renders a request's own template in a child process, which can run out of memory or time without
//! harm. A limit on steps is not enough: it cannot stop a template that doubles a string forty times.

use std::{
    io::{self, Write},
    process::Command,
    time::Duration,
};

use despina_base::child_call::ChildCall;
use despina_tensor::{Error, Result};
use despina_text::template;

use super::variables::Variables;

const MAX_TEMPLATE_BYTES: usize = 1 << 20;

/// The way to start a child process for a template. The function returns a command that limits its
/// own memory to [`Sandbox::MEMORY_BYTES`], and then calls [`render_for_parent`].
#[derive(Clone, Copy)]
pub struct Sandbox(pub fn() -> Command);

impl Sandbox {
    /// The longest that one rendering may take.
    pub const TIME: Duration = Duration::from_secs(3);
    /// The most memory that the child process may use.
    pub const MEMORY_BYTES: u64 = 512 << 20;

    pub(crate) fn render(&self, source: &str, variables: &Variables) -> Result<String> {
        if source.len() > MAX_TEMPLATE_BYTES {
            let size = source.len();
            return Err(Error::invalid(format!(
                "the chat template has {size} bytes, over the limit of {MAX_TEMPLATE_BYTES}"
            )));
        }
        let input = serde_json::to_vec(&(source, variables)).expect("the variables are JSON");
        let child = ChildCall::start(&mut self.0(), input).map_err(|error| {
            Error::unavailable(format!("cannot start a process for the chat template: {error}"))
        })?;
        let output = child.wait(Self::TIME).unwrap_or_default();
        match serde_json::from_slice::<Result<String, String>>(&output) {
            Ok(outcome) => outcome.map_err(Error::invalid),
            Err(_) => Err(Error::invalid(format!(
                "the chat template went over its limit of {:?} or of {} MiB; simplify it",
                Self::TIME,
                Self::MEMORY_BYTES >> 20
            ))),
        }
    }
}

/// Runs the child's side of a [`Sandbox`]. It reads a template and its variables from standard input,
/// and writes the prompt or an error to standard output, all as JSON.
pub fn render_for_parent() -> Result<()> {
    render_standard_input().map_err(|error| Error::internal(error.to_string()))
}

fn render_standard_input() -> io::Result<()> {
    let parsed = serde_json::from_str::<(String, Variables)>(&io::read_to_string(io::stdin())?);
    let outcome = match parsed {
        Ok((source, variables)) => {
            template::render(&source, &variables).map_err(|error| error.to_string())
        }
        Err(error) => Err(format!("the chat template's variables cannot be read: {error}")),
    };
    io::stdout().write_all(&serde_json::to_vec(&outcome)?)
}
