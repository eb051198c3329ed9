//! A connection of its own between two nodes, for bulk data.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::link::Link;
use crate::network::Shared;
use crate::tls::Socket;

/// Time for the link to a peer that has only just started to come up.
const GRACE: Duration = Duration::from_secs(1);

/// Reads and writes fail once the peer has been silent for a second. Only a `shutdown` by the other end reads as the
/// end of the data, and writes must be flushed.
pub struct Stream {
    socket: Socket,
    watcher: Option<JoinHandle<()>>,
}

impl Stream {
    /// There is no `link` if the other end is on this node.
    pub(crate) fn new(
        shared: &Shared,
        link: Option<Arc<Link>>,
        socket: Socket,
    ) -> io::Result<Stream> {
        let twin = TcpStream::from(socket.get_ref().0.as_fd().try_clone_to_owned()?);
        let watch = |link: Arc<Link>| async move {
            sleep(GRACE).await;
            link.until_silent().await;
            // This wakes whoever waits on the socket, which may already be closed.
            let _ = twin.shutdown(Shutdown::Both);
        };
        let watcher = link.map(|link| shared.runtime.spawn(watch(link)));
        Ok(Stream { socket, watcher })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.watcher.iter().for_each(JoinHandle::abort);
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
