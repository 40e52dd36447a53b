//! Asks the kernel whether any process has a file open for writing.

#![allow(unsafe_code)]

use std::{fs::File, io, os::fd::AsRawFd};

/// The `libc` crate lacks this constant on some targets.
const F_SETSIG: libc::c_int = 10;

/// The magic numbers of ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS and F2FS. A network file system also
/// refuses a lease when its server has granted none, which says nothing about writers.
const LOCAL_FILE_SYSTEMS: [u32; 7] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0x794c_7630, 0x2fc1_2fc1, 0xf2f5_2010];

/// Returns whether any process has the file open for writing, or `None` where the kernel does not tell,
/// as for another user's file. `file` itself must be open for reading only.
pub fn has_writer(file: &File) -> Option<bool> {
    let file_system = rustix::fs::fstatfs(file).ok()?.f_type;
    if !LOCAL_FILE_SYSTEMS.contains(&(file_system as u32)) {
        return None;
    }
    let fcntl = |command: libc::c_int, argument: libc::c_int| {
        // SAFETY: the descriptor is open, and both commands take an integer and no pointer.
        match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    };
    // The kernel signals us if a writer opens the file while we hold the lease. The usual SIGIO would
    // end the process, whereas SIGURG is ignored by default.
    fcntl(F_SETSIG, libc::SIGURG).ok()?;
    // A read lease is granted only while nobody has the file open for writing.
    match fcntl(libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(()) => fcntl(libc::F_SETLEASE, libc::F_UNLCK).ok().map(|()| false),
        Err(error) => (error.kind() == io::ErrorKind::WouldBlock).then_some(true),
    }
}
