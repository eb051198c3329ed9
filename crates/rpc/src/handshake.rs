//! The first message in each direction of a connection: who dials, whom it wants, and whether it is let in.

use std::io;
use std::time::Duration;

use albireo_types::{Error, NodeId, Result, SqlState};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::call::CallError;
use crate::frame;
use crate::network::Shared;
use crate::tls::{End, Socket};

/// Covers every message between nodes. Nodes whose versions differ do not talk.
const PROTOCOL_VERSION: u16 = 1;

const PATIENCE: Duration = Duration::from_secs(5);

/// A member of a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub cluster: u128,
    pub node: NodeId,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    proof: Vec<u8>,
    /// `None` from a node that has yet to join.
    pub from: Option<Identity>,
    to: Option<NodeId>,
    pub advertised: Option<String>,
    /// The service of a stream, or `None` for calls.
    pub service: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Welcome {
    /// Empty if the dialer's proof was wrong.
    proof: Vec<u8>,
    verdict: Result<()>,
}

/// Fails with [`CallError::Failed`] if the other end will never let this node in.
pub(crate) async fn dial(
    shared: &Shared,
    address: &str,
    to: Option<NodeId>,
    service: Option<&str>,
) -> Result<Socket, CallError> {
    let exchange = async {
        let mut socket = shared.tls.connect(address).await?;
        let hello = Hello {
            proof: shared.tls.prove(&socket, End::Dialer)?,
            from: shared.identity.get().copied(),
            to,
            advertised: shared.advertised.lock().clone(),
            service: service.map(str::to_owned),
        };
        write(&mut socket, &hello).await?;
        let welcome: Welcome = read(&mut socket).await?;
        let has_key = shared
            .tls
            .is_proof(&socket, End::Listener, &welcome.proof)?;
        Ok((socket, has_key, welcome.verdict))
    };
    let (socket, has_key, verdict) = within_patience(exchange).await.map_err(|error| {
        CallError::not_sent(format!(
            "could not connect to the node at {address}: {error}"
        ))
    })?;
    if !has_key {
        return Err(CallError::Failed(wrong_key(address)));
    }
    match verdict {
        Ok(()) => Ok(socket),
        Err(error) if error.state == SqlState::CANNOT_CONNECT_NOW => Err(CallError::NotSent(error)),
        Err(error) => Err(CallError::Failed(
            error.with_context(format!("said by the node at {address}")),
        )),
    }
}

pub(crate) async fn admit(shared: &Shared, socket: TcpStream) -> Result<(Socket, Hello)> {
    let address = socket.peer_addr()?.ip().to_string();
    let exchange = async {
        let mut socket = shared.tls.accept(socket).await?;
        let hello = read::<Hello>(&mut socket).await;
        let welcome = match &hello {
            Ok(hello) if shared.tls.is_proof(&socket, End::Dialer, &hello.proof)? => Welcome {
                proof: shared.tls.prove(&socket, End::Listener)?,
                verdict: judge(shared, hello),
            },
            _ => Welcome {
                proof: Vec::new(),
                verdict: Err(wrong_key(&address)),
            },
        };
        if let Ok(Hello {
            from: Some(from), ..
        }) = &hello
        {
            shared.faults.may_answer(from.node).await;
        }
        // Even a dialer of another version is answered, so that it learns this one.
        write(&mut socket, &welcome).await?;
        Ok((socket, hello?, welcome.verdict))
    };
    let (socket, hello, verdict) = within_patience(exchange).await?;
    verdict.map(|()| (socket, hello))
}

fn judge(shared: &Shared, hello: &Hello) -> Result<()> {
    let not_now = |message: String| Err(Error::new(SqlState::CANNOT_CONNECT_NOW, message));
    let Some(own) = shared.identity.get() else {
        return not_now("the node has not joined a cluster yet".to_owned());
    };
    match hello.from {
        Some(from) if from.cluster != own.cluster => {
            let message = format!("node {} has data from another cluster", from.node);
            let detail = format!(
                "Its data belongs to cluster {:032x}, and that of node {} to cluster {:032x}.",
                from.cluster, own.node, own.cluster
            );
            return Err(
                Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                    .with_detail(detail)
                    .with_hint("A node joins another cluster only with empty data directories."),
            );
        }
        Some(from) if shared.is_banned(from.node) => {
            let message = format!("node {} was removed from the cluster", from.node);
            return Err(
                Error::new(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message)
                    .with_hint("To add it again, empty its data directories."),
            );
        }
        _ => {}
    }
    if let Some(wanted) = hello.to.filter(|&wanted| wanted != own.node) {
        return not_now(format!(
            "node {} now has the address of node {wanted}",
            own.node
        ));
    }
    match &hello.service {
        Some(service)
            if hello.from.is_none() || !shared.services.lock().contains_key(&service[..]) =>
        {
            not_now(format!("node {} does not serve {service} yet", own.node))
        }
        _ => Ok(()),
    }
}

fn wrong_key(address: &str) -> Error {
    let message = format!("the node at {address} has a different cluster key");
    Error::new(SqlState::INVALID_PASSWORD, message).with_hint(
        "Give every node the same ALBIREO_CLUSTER_KEY. A generated key is in the file cluster-key in the first \
         node's data directory.",
    )
}

async fn within_patience<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(PATIENCE, work).await?
}

async fn write(socket: &mut Socket, message: &impl Serialize) -> io::Result<()> {
    let body = frame::encode(message).map_err(io::Error::other)?;
    let length = u16::try_from(body.len()).map_err(io::Error::other)?;
    let bytes = [
        &PROTOCOL_VERSION.to_be_bytes(),
        &length.to_be_bytes(),
        &body[..],
    ]
    .concat();
    socket.write_all(&bytes).await?;
    socket.flush().await
}

async fn read<T: DeserializeOwned>(socket: &mut Socket) -> io::Result<T> {
    let version = socket.read_u16().await?;
    if version != PROTOCOL_VERSION {
        return Err(io::Error::other(format!(
            "it speaks version {version} of the peer protocol, and this release speaks {PROTOCOL_VERSION}"
        )));
    }
    let mut body = vec![0; socket.read_u16().await?.into()];
    socket.read_exact(&mut body).await?;
    frame::decode(&body).map_err(io::Error::other)
}
