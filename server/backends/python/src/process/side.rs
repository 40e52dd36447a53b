//! Our end of a worker's side socket, on which sending never waits.
//!
//! The answer to a call is often sent by the thread of the model that was called. If that thread waited
//! for a worker that is stuck, one model would stop another.

use std::{collections::VecDeque, io::Write, net::Shutdown, os::unix::net::UnixStream, sync::Arc};

use despina_base::threads;
use parking_lot::{Condvar, Mutex};
use rustix::{
    io::Errno,
    net::{SendFlags, send},
};

/// With this much unsent, the worker's messages are not read, so it can ask for nothing more.
const MAX_UNSENT_BYTES: usize = 4 << 20;

pub struct SideSocket {
    socket: UnixStream,
    unsent: Mutex<Unsent>,
    progress: Condvar,
}

#[derive(Default)]
struct Unsent {
    frames: VecDeque<Vec<u8>>,
    /// It includes the frame that is being written. A thread is writing whenever this is above 0.
    byte_size: usize,
}

impl SideSocket {
    pub fn new(socket: UnixStream) -> Arc<Self> {
        Arc::new(Self { socket, unsent: Mutex::default(), progress: Condvar::new() })
    }

    pub fn socket(&self) -> &UnixStream {
        &self.socket
    }

    pub fn send(self: &Arc<Self>, mut frame: Vec<u8>) {
        let mut unsent = self.unsent.lock();
        if unsent.byte_size == 0 {
            match send(&self.socket, &frame, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(count) if count == frame.len() => return,
                Ok(count) => drop(frame.drain(..count)),
                Err(Errno::AGAIN | Errno::INTR) => {}
                // The worker has gone, which its reaper reports.
                Err(_) => return,
            }
            let own = Arc::clone(self);
            if threads::spawn("python-send", move || own.write_unsent()).is_err() {
                // The worker would wait for this frame for ever. This has it replaced.
                let _ = self.socket.shutdown(Shutdown::Both);
                return;
            }
        }
        unsent.byte_size += frame.len();
        unsent.frames.push_back(frame);
    }

    pub fn wait_for_room(&self) {
        let is_full = |unsent: &mut Unsent| unsent.byte_size >= MAX_UNSENT_BYTES;
        self.progress.wait_while(&mut self.unsent.lock(), is_full);
    }

    fn write_unsent(&self) {
        let mut unsent = self.unsent.lock();
        while let Some(frame) = unsent.frames.pop_front() {
            drop(unsent);
            // Once the worker has gone, this fails at once for each frame.
            let _ = (&self.socket).write_all(&frame);
            unsent = self.unsent.lock();
            unsent.byte_size -= frame.len();
            self.progress.notify_all();
        }
    }
}
