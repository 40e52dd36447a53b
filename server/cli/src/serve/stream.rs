//! A connection's bytes, with or without TLS.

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

use super::{activity::Activity, tls::Identity};

const HANDSHAKE: u8 = 0x16;
const USE_TLS: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n\
    {\"error\":\"this port takes TLS; use https://\"}";

pub struct Stream {
    inner: Inner,
    activity: Arc<Activity>,
}

enum Inner {
    Plain(TcpStream),
    Secure(Box<TlsStream<TcpStream>>),
}

macro_rules! either {
    ($stream:expr, $method:ident $arguments:tt) => {
        match &mut $stream.inner {
            Inner::Plain(inner) => Pin::new(inner).$method $arguments,
            Inner::Secure(inner) => Pin::new(inner).$method $arguments,
        }
    };
}

impl Stream {
    pub async fn open(
        mut socket: TcpStream,
        identity: Option<Identity>,
        activity: Arc<Activity>,
    ) -> io::Result<Self> {
        let Some(identity) = identity else {
            return Ok(Self { inner: Inner::Plain(socket), activity });
        };
        let mut first = [HANDSHAKE];
        socket.peek(&mut first).await?;
        if first != [HANDSHAKE] {
            socket.write_all(USE_TLS).await?;
            return linger(socket, io::Error::other("it did not begin with TLS")).await;
        }
        match TlsAcceptor::from(identity.config).accept(socket).into_fallible().await {
            Ok(stream) => Ok(Self { inner: Inner::Secure(Box::new(stream)), activity }),
            Err((error, socket)) => linger(socket, error).await,
        }
    }
}

/// Closing with bytes unread would reset the connection, and the client would not learn why.
async fn linger(mut socket: TcpStream, error: io::Error) -> io::Result<Stream> {
    let _ = socket.shutdown().await;
    let _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
    Err(error)
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let outcome = either!(self, poll_read(context, buffer));
        if outcome.is_ready() {
            self.activity.note_read();
        }
        outcome
    }
}

impl AsyncWrite for Stream {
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
        let outcome = either!(self, poll_write_vectored(context, parts));
        self.activity.note_write(if let Poll::Ready(Ok(count)) = outcome {
            Some(count)
        } else {
            None
        });
        outcome
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outcome = either!(self, poll_flush(context));
        self.activity.note_write(outcome.is_ready().then_some(0));
        outcome
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self, poll_shutdown(context))
    }
}
