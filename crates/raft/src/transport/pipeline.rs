//! Sends a leader's appends to one follower without waiting for each answer.
//!
//! A commit waits only for the quickest majority. A follower whose last answer was not among those is
//! sent its entries in batches, which spares it and the leader most of their messages and fsyncs.
//! As soon as its answer is the one that commits, it gets each entry at once again.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use albireo_rpc::Call;
use futures::future::BoxFuture;
use futures::{FutureExt, Stream, StreamExt};
use openraft::EntryPayload;
use openraft::errors::RPCError;
use openraft::raft::{AppendEntriesRequest, AppendResult};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, Sleep, sleep};

use super::client::{Line, unreachable};
use super::messages::{Append, Appended};
use super::peers::BULK_BYTES;
use crate::config::Types;

/// While this many requests or bytes are unanswered, new entries gather into one request.
const WINDOW_REQUESTS: usize = 8;
const WINDOW_BYTES: usize = 4 << 20;

/// Smaller requests do not wait for those of other groups.
const BULKY_REQUEST_BYTES: usize = 32 << 10;

/// News of a commit waits this long for entries to ride with, which halves a busy group's messages.
const COMMIT_DELAY: Duration = Duration::from_millis(4);

/// The time between batches for a follower that commits do not wait for. A commit is delayed by at
/// most this when a quicker follower stalls.
const BATCH_INTERVAL: Duration = Duration::from_millis(4);

type Request = AppendEntriesRequest<Types>;

struct Unanswered {
    call: Call<Appended>,
    bytes: usize,
    _share: Option<OwnedSemaphorePermit>,
}

pub(super) struct Pipeline<S> {
    line: Line,
    /// `None` once it has ended.
    requests: Option<S>,
    /// A large request that waits for its share of the peer's budget.
    bulky: Option<BoxFuture<'static, (Request, Option<OwnedSemaphorePermit>)>>,
    unanswered: VecDeque<Unanswered>,
    /// A request without entries, which any later one makes needless.
    held: Option<Request>,
    release: Pin<Box<Sleep>>,
    /// Whether the last commit waited for this follower.
    is_needed: bool,
    has_open_batch: bool,
    next_batch: Option<Instant>,
    pause: Pin<Box<Sleep>>,
}

fn command_bytes(request: &Request) -> usize {
    let lengths = request.entries.iter().map(|entry| match &entry.payload {
        EntryPayload::Normal(command) => command.0.len(),
        _ => 0,
    });
    lengths.sum()
}

impl<S> Pipeline<S> {
    pub fn new(line: Line, requests: S) -> Self {
        Pipeline {
            line,
            requests: Some(requests),
            bulky: None,
            unanswered: VecDeque::new(),
            held: None,
            release: Box::pin(sleep(Duration::ZERO)),
            is_needed: true,
            has_open_batch: false,
            next_batch: None,
            pause: Box::pin(sleep(Duration::ZERO)),
        }
    }

    fn has_room(&self) -> bool {
        let bytes: usize = self.unanswered.iter().map(|request| request.bytes).sum();
        self.unanswered.len() < WINDOW_REQUESTS && bytes < WINDOW_BYTES
    }

    fn admit(&mut self, request: Request) {
        if request.entries.is_empty() {
            if self.held.replace(request).is_none() {
                self.release.as_mut().reset(Instant::now() + COMMIT_DELAY);
            }
            return;
        }
        self.held = None;
        self.has_open_batch = true;
        let bytes = command_bytes(&request);
        if bytes < BULKY_REQUEST_BYTES {
            return self.send(request, None);
        }
        let budget = self.line.peer.bulk_bytes.clone();
        let share = budget.acquire_many_owned(bytes.min(BULK_BYTES) as u32);
        self.bulky = Some(share.map(|share| (request, share.ok())).boxed());
    }

    fn send(&mut self, request: Request, share: Option<OwnedSemaphorePermit>) {
        let bytes = command_bytes(&request);
        let Line { replica, to, .. } = &self.line;
        let append = Append {
            address: self.line.address(),
            request,
            replicated: replica.replicated(),
        };
        let call = replica.host.transport.network().call(to.node(), &append);
        self.unanswered.push_back(Unanswered {
            call,
            bytes,
            _share: share,
        });
    }

    fn record(&mut self, result: Option<&AppendResult<Types>>) {
        let Line {
            replica, term, to, ..
        } = &self.line;
        if let Some(is_needed) = replica.record_append(*term, *to, result) {
            self.is_needed = is_needed;
        }
    }

    fn is_between_batches(&mut self, context: &mut Context<'_>) -> bool {
        let Some(next_batch) = self.next_batch.filter(|_| !self.is_needed) else {
            return false;
        };
        if self.pause.deadline() != next_batch {
            self.pause.as_mut().reset(next_batch);
        }
        self.pause.poll_unpin(context).is_pending()
    }
}

impl<S: Stream<Item = Request> + Unpin> Pipeline<S> {
    fn send_what_is_ready(&mut self, context: &mut Context<'_>) {
        loop {
            if let Some(bulky) = &mut self.bulky {
                let Poll::Ready((request, share)) = bulky.poll_unpin(context) else {
                    return;
                };
                self.bulky = None;
                self.send(request, share);
            }
            if self.is_between_batches(context) || !self.has_room() {
                return;
            }
            let Some(requests) = &mut self.requests else {
                break;
            };
            match requests.poll_next_unpin(context) {
                Poll::Ready(Some(request)) => self.admit(request),
                Poll::Ready(None) => self.requests = None,
                Poll::Pending => {
                    if std::mem::take(&mut self.has_open_batch) {
                        self.next_batch = Some(Instant::now() + BATCH_INTERVAL);
                    }
                    break;
                }
            }
        }
        if self.held.is_some()
            && (self.requests.is_none() || self.release.poll_unpin(context).is_ready())
            && let Some(request) = self.held.take()
        {
            self.send(request, None);
        }
    }
}

impl<S: Stream<Item = Request> + Unpin> Stream for Pipeline<S> {
    type Item = Result<AppendResult<Types>, RPCError<Types>>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.send_what_is_ready(context);
        let Some(Unanswered { call, .. }) = self.unanswered.front_mut() else {
            let has_ended = self.requests.is_none() && self.held.is_none();
            return if has_ended {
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
