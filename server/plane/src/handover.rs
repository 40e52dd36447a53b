//! Passes a segment to a receiver on the same host, once.
//!
//! The owner listens on an abstract socket, which only processes in its network namespace can
//! reach, whatever their user or file system. A receiver sends a tensor's id, and gets the segment
//! that holds it.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Weak},
    time::Duration,
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    time::{sleep, timeout},
};

use crate::Owner;

const PATIENCE: Duration = Duration::from_secs(2);
const MAX_CALLERS: usize = 64;

fn name(owner: u128) -> String {
    format!("\0despina-{owner:x}")
}

pub fn listen(owner: u128) -> io::Result<UnixListener> {
    UnixListener::bind(name(owner))
}

pub async fn serve(listener: UnixListener, owner: Weak<Owner>) {
    let places = Arc::new(Semaphore::new(MAX_CALLERS));
    loop {
        let (place, owner) = (Arc::clone(&places).acquire_owned().await, owner.clone());
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(async move {
                let _ = timeout(PATIENCE, answer(stream, owner)).await;
                drop(place);
            })),
            // Out of descriptors, most likely.
            Err(_) => sleep(Duration::from_millis(200)).await,
        }
    }
}

async fn answer(mut stream: UnixStream, owner: Weak<Owner>) -> io::Result<()> {
    let id = stream.read_u128().await?;
    let Some(segment) = owner.upgrade().and_then(|owner| owner.segment_of(id)) else {
        return Ok(());
    };
    let send = || {
        let (mut room, files) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [segment.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut room);
        control.push(SendAncillaryMessage::ScmRights(&files));
        Ok(sendmsg(&stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL).map(drop)?)
    };
    stream.async_io(Interest::WRITABLE, send).await
}

/// `None` if the owner is on another host, or no longer has the tensor.
pub async fn ask(owner: u128, id: u128) -> Option<OwnedFd> {
    let ask = async {
        let mut stream = UnixStream::connect(name(owner)).await?;
        stream.write_u128(id).await?;
        let receive = || {
            let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut room);
            recvmsg(
                &stream,
                &mut [IoSliceMut::new(&mut [0])],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )?;
            Ok(control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            }))
        };
        stream.async_io(Interest::READABLE, receive).await
    };
    timeout(PATIENCE, ask).await.ok()?.ok()?
}
