//! Runs risky work in a child process that reads one input and writes one output.

use std::{
    io::{self, Read, Write},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

/// A child process that is working on its input. Dropping this kills the child.
pub struct ChildCall {
    child: Child,
    /// Receives all of the child's standard output, once the child has closed it.
    output: mpsc::Receiver<Vec<u8>>,
}

impl ChildCall {
    /// Starts `command`, with `input` on its standard input. Its standard error is discarded.
    pub fn start(command: &mut Command, input: Vec<u8>) -> io::Result<Self> {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        let (sender, receiver) = mpsc::channel();
        // From here on, an early return drops `call` and so kills the child.
        let call = Self { child, output: receiver };
        // A pipe has no timeout, so another thread uses the pipes while the caller keeps the time.
        let exchange = move || {
            let (mut stdin, mut stdout) = pipes?;
            stdin.write_all(&input).ok()?;
            drop(stdin);
            let mut output = Vec::new();
            stdout.read_to_end(&mut output).ok()?;
            sender.send(output).ok()
        };
        thread::Builder::new().name("child-call".to_owned()).spawn(exchange)?;
        Ok(call)
    }

    pub fn process_id(&self) -> u32 {
        self.child.id()
    }

    /// Returns the child's standard output, or `None` if the child still runs after `timeout`. The
    /// output is empty or cut short if the child died.
    pub fn wait(&self, timeout: Duration) -> Option<Vec<u8>> {
        match self.output.recv_timeout(timeout) {
            Ok(output) => Some(output),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Vec::new()),
        }
    }
}

impl Drop for ChildCall {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
