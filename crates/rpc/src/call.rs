//! Requests, and waiting for their replies.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use albireo_types::{Error, Result, SqlState};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::frame::{self, Frame, Kind};
use crate::link::Link;

/// A message with a reply. Its handler must be safe if it comes late, out of order or twice.
pub trait Request: Serialize + DeserializeOwned + Clone + Send + Sync + 'static {
    /// Unique, such as "raft.append".
    const NAME: &'static str;

    /// Whether a node that holds the cluster key, but is no member yet, may send it.
    const OPEN_TO_STRANGERS: bool = false;

    type Reply: Serialize + DeserializeOwned + Send + 'static;
}

/// What stands for a request's name on the wire: its FNV-1a hash.
pub(crate) const fn method_of(name: &str) -> u32 {
    let mut hash = 0x811c_9dc5_u32;
    let mut index = 0;
    while index < name.len() {
        hash = (hash ^ name.as_bytes()[index] as u32).wrapping_mul(0x0100_0193);
        index += 1;
    }
    hash
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CallError {
    /// The handler did not run.
    NotSent(Error),
    /// The handler may have run, in whole or in part.
    Unanswered(Error),
    /// The handler's own error, or a refusal that trying again will not change.
    Failed(Error),
}

impl CallError {
    pub(crate) fn not_sent(message: impl Into<String>) -> CallError {
        CallError::NotSent(Error::new(SqlState::CONNECTION_FAILURE, message))
    }

    pub(crate) fn unanswered(message: impl Into<String>) -> CallError {
        CallError::Unanswered(Error::new(SqlState::CONNECTION_FAILURE, message))
    }

    pub(crate) fn not_served() -> CallError {
        CallError::not_sent("the node does not serve this request yet")
    }

    pub(crate) fn stopped() -> CallError {
        CallError::unanswered("the node stopped before a peer answered")
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Error {
        let (CallError::NotSent(error) | CallError::Unanswered(error) | CallError::Failed(error)) =
            error;
        error
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (CallError::NotSent(error) | CallError::Unanswered(error) | CallError::Failed(error)) =
            self;
        error.fmt(formatter)
    }
}

impl std::error::Error for CallError {}

pub(crate) fn decode_answer<T: DeserializeOwned>(answer: &Frame) -> Result<T, CallError> {
    match answer.kind {
        Kind::Reply => frame::decode(&answer.body).map_err(CallError::Unanswered),
        Kind::Failure => {
            Err(frame::decode(&answer.body).map_or_else(CallError::Unanswered, CallError::Failed))
        }
        _ => Err(CallError::not_served()),
    }
}

/// A request that is on its way. Dropping it drops the handler's future too.
#[must_use]
pub struct Call<T>(pub(crate) Progress<T>);

pub(crate) enum Progress<T> {
    Failed(CallError),
    Local(JoinHandle<Result<T>>),
    Remote {
        link: Arc<Link>,
        id: u64,
        answer: oneshot::Receiver<Result<Frame, CallError>>,
    },
}

impl<T: DeserializeOwned> Future for Call<T> {
    type Output = Result<T, CallError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(match &mut self.0 {
            Progress::Failed(error) => Err(error.clone()),
            Progress::Local(task) => match ready!(Pin::new(task).poll(context)) {
                Ok(result) => result.map_err(CallError::Failed),
                Err(_) => Err(CallError::stopped()),
            },
            Progress::Remote { answer, .. } => match ready!(Pin::new(answer).poll(context)) {
                Ok(answer) => answer.and_then(|answer| decode_answer(&answer)),
                Err(_) => Err(CallError::stopped()),
            },
        })
    }
}

impl<T> Drop for Call<T> {
    fn drop(&mut self) {
        match &self.0 {
            Progress::Local(task) => task.abort(),
            Progress::Remote { link, id, answer } if !answer.is_terminated() => link.cancel(*id),
            _ => {}
        }
    }
}
