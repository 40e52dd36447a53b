//! Asks the kernel how much of a socket's output has not yet reached the peer.

use std::os::fd::RawFd;

/// Returns the bytes that have been written to a socket, and that its peer has not acknowledged.
/// Returns 0 where the system cannot tell.
pub fn unsent_bytes(socket: RawFd) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: this request writes one `int` to `count`, or fails if the descriptor is no socket.
    unsafe { libc::ioctl(socket, libc::TIOCOUTQ, &mut count) };
    count.max(0) as usize
}
