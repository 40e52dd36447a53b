//! Renders a request's own template in another process, which can run out of memory or time
//! without harm. A count of steps cannot stop a template that doubles a string forty times.

use std::{
    io::{self, Read, Write},
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use despina_tensor::{Error, Result};
use despina_text::template;
use serde_json::{Map, Value};

const MAX_TEMPLATE_BYTES: usize = 1 << 20;

/// Makes a command that limits its own memory to [`Sandbox::MEMORY_BYTES`], and then calls
/// [`render_for_parent`].
pub struct Sandbox(pub fn() -> Command);

impl Sandbox {
    pub const TIME: Duration = Duration::from_secs(3);
    pub const MEMORY_BYTES: u64 = 512 << 20;

    pub(crate) fn render(&self, source: &str, variables: &Map<String, Value>) -> Result<String> {
        if source.len() > MAX_TEMPLATE_BYTES {
            let size = source.len();
            return Err(Error::invalid(format!(
                "the chat template has {size} bytes, over the limit of {MAX_TEMPLATE_BYTES}"
            )));
        }
        let question = serde_json::to_vec(&(source, variables)).expect("it was JSON before");
        let failed = |error: io::Error| {
            Error::unavailable(format!("cannot start a process for the chat template: {error}"))
        };
        let mut child = self.0()
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .map_err(failed)?;
        let (pipes, (done, answer)) =
            (child.stdin.take().zip(child.stdout.take()), mpsc::channel());
        let talk = move || {
            let ((mut input, mut output), mut answer) = (pipes?, Vec::new());
            input.write_all(&question).ok()?;
            drop(input);
            output.read_to_end(&mut answer).ok()?;
            done.send(answer).ok()
        };
        let answer = thread::Builder::new().spawn(talk).map(|_| answer.recv_timeout(Self::TIME));
        let _ = (child.kill(), child.wait());
        let answer = answer.map_err(failed)?.unwrap_or_default();
        match serde_json::from_slice::<Result<String, String>>(&answer) {
            Ok(outcome) => outcome.map_err(Error::invalid),
            Err(_) => Err(Error::invalid(format!(
                "the chat template went over its limit of {:?} or of {} MiB; simplify it",
                Self::TIME,
                Self::MEMORY_BYTES >> 20
            ))),
        }
    }
}

/// The child's side: a template and its variables on standard input, and the text on standard output.
pub fn render_for_parent() -> Result<()> {
    let answer = || {
        let outcome =
            match serde_json::from_str::<(String, Map<_, _>)>(&io::read_to_string(io::stdin())?) {
                Ok((source, variables)) => {
                    template::render(&source, &variables).map_err(|error| error.to_string())
                }
                Err(error) => Err(format!("the chat template's variables cannot be read: {error}")),
            };
        io::stdout().write_all(&serde_json::to_vec(&outcome)?)
    };
    answer().map_err(|error| Error::internal(error.to_string()))
}
