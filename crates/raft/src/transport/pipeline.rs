//! Sends a leader's appends to one follower without waiting for each answer.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use albireo_rpc::Call;
use futures::{FutureExt, Stream, StreamExt};
use openraft::EntryPayload;
use openraft::errors::RPCError;
use openraft::raft::{AppendEntriesRequest, AppendResult};
use tokio::time::{Instant, Sleep, sleep};

use super::client::{Line, unreachable};
use super::messages::{Append, Appended};
use crate::config::Types;

/// While this many requests or bytes are unanswered, new entries gather into one request.
const WINDOW_REQUESTS: usize = 8;
const WINDOW_BYTES: usize = 4 << 20;

/// News of a commit waits this long for entries to ride with, which halves a busy group's messages.
const COMMIT_DELAY: Duration = Duration::from_millis(4);

type Request = AppendEntriesRequest<Types>;

pub(super) struct Pipeline<S> {
    line: Line,
    /// `None` once it has ended.
    requests: Option<S>,
    /// With the bytes of each.
    unanswered: VecDeque<(Call<Appended>, usize)>,
    /// A request without entries, which any later one makes needless.
    held: Option<Request>,
    release: Pin<Box<Sleep>>,
}

impl<S> Pipeline<S> {
    pub fn new(line: Line, requests: S) -> Self {
        Pipeline {
            line,
            requests: Some(requests),
            unanswered: VecDeque::new(),
            held: None,
            release: Box::pin(sleep(Duration::ZERO)),
        }
    }

    fn has_room(&self) -> bool {
        let bytes: usize = self.unanswered.iter().map(|(_, bytes)| bytes).sum();
        self.unanswered.len() < WINDOW_REQUESTS && bytes < WINDOW_BYTES
    }

    fn admit(&mut self, request: Request) {
        if !request.entries.is_empty() {
            self.held = None;
            self.send(request);
        } else if self.held.replace(request).is_none() {
            self.release.as_mut().reset(Instant::now() + COMMIT_DELAY);
        }
    }

    fn send(&mut self, request: Request) {
        let lengths = request.entries.iter().map(|entry| match &entry.payload {
            EntryPayload::Normal(command) => command.0.len(),
            _ => 0,
        });
        let bytes = lengths.sum();
        let Line { replica, to, .. } = &self.line;
        let append = Append {
            address: self.line.address(),
            request,
            replicated: replica.replicated(),
        };
        let call = replica.host.transport.network().call(to.node(), &append);
        self.unanswered.push_back((call, bytes));
    }

    fn record(&self, result: Option<&AppendResult<Types>>) {
        self.line
            .replica
            .record_append(self.line.term, self.line.to, result);
    }
}

impl<S: Stream<Item = Request> + Unpin> Stream for Pipeline<S> {
    type Item = Result<AppendResult<Types>, RPCError<Types>>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while self.has_room()
            && let Some(requests) = &mut self.requests
            && let Poll::Ready(request) = requests.poll_next_unpin(context)
        {
            match request {
                Some(request) => self.admit(request),
                None => self.requests = None,
            }
        }
        if self.held.is_some()
            && (self.requests.is_none() || self.release.poll_unpin(context).is_ready())
            && let Some(request) = self.held.take()
        {
            self.send(request);
        }

        let Some((call, _)) = self.unanswered.front_mut() else {
            return if self.requests.is_none() {
                Poll::Ready(None)
            } else {
                Poll::Pending
            };
        };
        let answer = ready!(call.poll_unpin(context)).map(AppendResult::from);
        self.unanswered.pop_front();
        self.record(answer.as_ref().ok());
        Poll::Ready(Some(answer.map_err(|error| unreachable(error).into())))
    }
}

impl<S> Drop for Pipeline<S> {
    fn drop(&mut self) {
        if self.held.is_some() || !self.unanswered.is_empty() {
            self.record(None);
        }
    }
}
