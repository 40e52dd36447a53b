//! A connection's byte stream, with or without TLS.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::{activity::ConnectionActivity, tls::TlsIdentity};

/// The first byte that a TLS client sends.
const TLS_HANDSHAKE_RECORD: u8 = 0x16;
/// The answer to a client that speaks plain HTTP to a port with TLS.
const USE_TLS_RESPONSE: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n\
    {\"error\":\"this port takes TLS; use https://\"}";

/// A client's socket, whose reads and writes are noted in its [`ConnectionActivity`].
pub struct ClientStream {
    socket: ClientSocket,
    activity: Arc<ConnectionActivity>,
}

enum ClientSocket {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

/// Calls a method on whichever kind of socket a stream has.
macro_rules! delegate {
    ($stream:expr, $method:ident $arguments:tt) => {
        match &mut $stream.socket {
            ClientSocket::Plain(socket) => Pin::new(socket).$method $arguments,
            ClientSocket::Tls(socket) => Pin::new(socket).$method $arguments,
        }
    };
}

impl ClientStream {
    /// Does the TLS handshake if the port has an identity, and returns the stream.
    pub async fn accept(
        mut socket: TcpStream,
        identity: Option<TlsIdentity>,
        activity: Arc<ConnectionActivity>,
    ) -> io::Result<Self> {
        let Some(identity) = identity else {
            return Ok(Self { socket: ClientSocket::Plain(socket), activity });
        };
        let mut first_byte = [TLS_HANDSHAKE_RECORD];
        socket.peek(&mut first_byte).await?;
        if first_byte != [TLS_HANDSHAKE_RECORD] {
            socket.write_all(USE_TLS_RESPONSE).await?;
            return fail_after_draining(socket, io::Error::other("it did not begin with TLS"))
                .await;
        }
        match TlsAcceptor::from(identity.config).accept(socket).into_fallible().await {
            Ok(stream) => Ok(Self { socket: ClientSocket::Tls(Box::new(stream)), activity }),
            Err((error, socket)) => fail_after_draining(socket, error).await,
        }
    }
}

/// Reads until the client closes, and then returns `error`. Closing with bytes unread would reset
/// the connection, and the client would not learn why it was refused.
async fn fail_after_draining(mut socket: TcpStream, error: io::Error) -> io::Result<ClientStream> {
    let _ = socket.shutdown().await;
    let _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
    Err(error)
}

impl AsyncRead for ClientStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let outcome = delegate!(self, poll_read(context, buffer));
        if outcome.is_ready() {
            self.activity.note_read();
        }
        outcome
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = delegate!(self, poll_write_vectored(context, parts));
        let written_bytes = match outcome {
            Poll::Ready(Ok(count)) => Some(count),
            _ => None,
        };
        self.activity.note_write(written_bytes);
        outcome
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outcome = delegate!(self, poll_flush(context));
        self.activity.note_write(outcome.is_ready().then_some(0));
        outcome
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        delegate!(self, poll_shutdown(context))
    }
}
