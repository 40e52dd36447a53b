//! Passes a segment's file descriptor to a receiver on the same host. The receiver keeps the
//! mapping, so this happens once for each segment.
//!
//! The owner listens on an abstract Unix socket, which every process in its network namespace can
//! reach, whatever its user or file system, and no other can. A receiver sends a tensor's id, and
//! gets the segment that holds the tensor.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use despina_tensor::Segment;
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

/// How long one handover may take, on either side.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);
/// The number of receivers that are answered at once. Others wait in the socket's backlog.
const MAX_CONNECTIONS: usize = 64;

/// Returns the name of an owner's socket. The leading NUL puts it in the abstract namespace.
fn socket_name(owner: u128) -> String {
    format!("\0despina-{owner:x}")
}

pub fn listen(owner: u128) -> io::Result<UnixListener> {
    UnixListener::bind(socket_name(owner))
}

/// Answers receivers until the task is aborted. `find_segment` returns the segment that holds the
/// tensor with an id, if that tensor is on offer.
pub async fn serve(
    listener: UnixListener,
    find_segment: impl FnOnce(u128) -> Option<Arc<Segment>> + Clone + Send + 'static,
) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let permit = Arc::clone(&permits).acquire_owned().await;
        match listener.accept().await {
            Ok((stream, _)) => {
                let find_segment = find_segment.clone();
                tokio::spawn(async move {
                    let _ = timeout(HANDOVER_TIMEOUT, answer(stream, find_segment)).await;
                    drop(permit);
                });
            }
            // The likely cause is a lack of file descriptors, so an immediate retry would spin.
            Err(_) => sleep(Duration::from_millis(200)).await,
        }
    }
}

/// Reads a tensor's id and sends its segment. For an unknown id, the socket is simply closed.
async fn answer(
    mut stream: UnixStream,
    find_segment: impl FnOnce(u128) -> Option<Arc<Segment>>,
) -> io::Result<()> {
    let id = stream.read_u128().await?;
    let Some(segment) = find_segment(id) else {
        return Ok(());
    };
    let send = || {
        let mut control_space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let files = [segment.as_fd()];
        let mut control = SendAncillaryBuffer::new(&mut control_space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        // A control message needs at least one byte of data to travel with.
        sendmsg(&stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    };
    stream.async_io(Interest::WRITABLE, send).await
}

/// Asks an owner for the segment that holds the tensor `id`. Returns `None` if the owner is on
/// another host, or no longer has the tensor.
pub async fn request_segment(owner: u128, id: u128) -> Option<OwnedFd> {
    let exchange = async {
        let mut stream = UnixStream::connect(socket_name(owner)).await?;
        stream.write_u128(id).await?;
        let receive = || {
            let mut control_space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut control_space);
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
    timeout(HANDOVER_TIMEOUT, exchange).await.ok()?.ok()?
}
