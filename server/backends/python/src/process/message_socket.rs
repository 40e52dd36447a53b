//! The server's end of a worker's message socket, on which sending never waits.
//!
//! The answer to a BLS request is often sent by the thread of the model that was called. If that
//! thread waited for a worker that is stuck, one model would stop another.

use std::{collections::VecDeque, io::Write, net::Shutdown, os::unix::net::UnixStream, sync::Arc};

use despina_base::threads;
use parking_lot::{Condvar, Mutex};
use rustix::{
    io::Errno,
    net::{SendFlags, send},
};

/// While this much is unsent, the worker's messages are not read, so it can ask for nothing more.
const MAX_UNSENT_BYTES: usize = 4 << 20;

/// A socket with a queue for the frames that the kernel's buffer has no room for.
pub struct MessageSocket {
    socket: UnixStream,
    unsent: Mutex<UnsentFrames>,
    /// This is notified each time that a queued frame has been written.
    frame_written: Condvar,
}

#[derive(Default)]
struct UnsentFrames {
    frames: VecDeque<Vec<u8>>,
    /// The size of the queued frames and of the frame that is being written. A writer thread is
    /// running whenever this is above 0.
    byte_size: usize,
}

impl MessageSocket {
    pub fn new(socket: UnixStream) -> Arc<Self> {
        Arc::new(Self { socket, unsent: Mutex::default(), frame_written: Condvar::new() })
    }

    pub fn socket(&self) -> &UnixStream {
        &self.socket
    }

    /// Sends a frame at once if possible. Otherwise it queues the rest of the frame for a writer
    /// thread.
    pub fn send(self: &Arc<Self>, mut frame: Vec<u8>) {
        let mut unsent = self.unsent.lock();
        if unsent.byte_size == 0 {
            match send(&self.socket, &frame, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(count) if count == frame.len() => return,
                Ok(count) => {
                    frame.drain(..count);
                }
                Err(Errno::AGAIN | Errno::INTR) => {}
                // The worker has gone, which its reaper reports.
                Err(_) => return,
            }
            let this = Arc::clone(self);
            if threads::spawn("python-send", move || this.write_unsent()).is_err() {
                // The worker would wait for this frame for ever. Closing the socket has the worker
                // killed and restarted.
                let _ = self.socket.shutdown(Shutdown::Both);
                return;
            }
        }
        unsent.byte_size += frame.len();
        unsent.frames.push_back(frame);
    }

    /// Waits until less than [`MAX_UNSENT_BYTES`] is queued.
    pub fn wait_for_room(&self) {
        let is_full = |unsent: &mut UnsentFrames| unsent.byte_size >= MAX_UNSENT_BYTES;
        self.frame_written.wait_while(&mut self.unsent.lock(), is_full);
    }

    /// Runs on the writer thread, which ends once the queue is empty.
    fn write_unsent(&self) {
        let mut unsent = self.unsent.lock();
        while let Some(frame) = unsent.frames.pop_front() {
            drop(unsent);
            // Once the worker has gone, this fails at once for each frame.
            let _ = (&self.socket).write_all(&frame);
            unsent = self.unsent.lock();
            unsent.byte_size -= frame.len();
            self.frame_written.notify_all();
        }
    }
}
