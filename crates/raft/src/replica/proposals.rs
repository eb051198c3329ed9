//! Commands on their way into the log, and those who wait for them.
//!
//! openraft would keep a proposer waiting until its entry is applied or overwritten, which on a
//! leader that is cut off may be never. So the callbacks are kept here, and fail when it resigns.

use std::collections::VecDeque;
use std::sync::Arc;

use albireo_types::{Error, SqlState};
use bytes::Bytes;
use futures::FutureExt;
use openraft::raft::ClientWriteResult;
use openraft::raft::responder::Responder;
use openraft::vote::leader_id_std::CommittedLeaderId;
use tokio::runtime::Handle;
use tokio::task::unconstrained;

use super::Replica;
use crate::config::{CommandBytes, Types};
use crate::{MAX_COMMAND_BYTES, ProposeError};

type Callback = Box<dyn FnOnce(Result<u64, ProposeError>) + Send>;

#[derive(Default)]
pub(super) struct Proposals {
    accepted_term: Option<u64>,
    /// The number of the first in `waiting`, among all that were ever proposed.
    first: u64,
    waiting: VecDeque<Callback>,
}

impl Proposals {
    pub fn accept(&mut self, term: Option<u64>) {
        self.accepted_term = term;
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}

/// Tells its proposers, when it is dropped, that their outcome is unknown.
struct Unanswered(VecDeque<Callback>);

impl Drop for Unanswered {
    fn drop(&mut self) {
        self.0
            .drain(..)
            .for_each(|callback| callback(Err(ProposeError::unknown())));
    }
}

/// Moves [`Unanswered`] to the host's runtime when it is dropped, so that callbacks stay in order.
pub(super) struct Abandoned(VecDeque<Callback>, Handle);

impl Drop for Abandoned {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            let unanswered = Unanswered(std::mem::take(&mut self.0));
            self.1.spawn(async move { drop(unanswered) });
        }
    }
}

impl Replica {
    pub fn propose(self: &Arc<Self>, term: u64, command: Bytes, on_done: Callback) {
        if command.len() > MAX_COMMAND_BYTES {
            let message = format!(
                "log entry of {} bytes exceeds the maximum of {MAX_COMMAND_BYTES}",
                command.len()
            );
            let error = Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message);
            return on_done(Err(ProposeError::NotLogged(error)));
        }
        let mut proposals = self.proposals.lock();
        if proposals.accepted_term != Some(term) {
            drop(proposals);
            return on_done(Err(ProposeError::NotLogged(self.not_leading())));
        }
        let (replica, number) = (
            self.clone(),
            proposals.first + proposals.waiting.len() as u64,
        );
        let reply = Reply(Box::new(move |result| {
            replica.finish_proposal(term, number, result)
        }));
        proposals.waiting.push_back(on_done);

        // openraft's queue always has room, so one poll does it. If its core has ended instead, the
        // replica is being stopped, which answers the proposer.
        let write = self.raft().write(CommandBytes(command));
        let write = write
            .with_leader(CommittedLeaderId::new(term))
            .responder(reply);
        let _ = unconstrained(write.into_future()).now_or_never();
    }

    fn finish_proposal(&self, term: u64, number: u64, result: ClientWriteResult<Types>) {
        let Ok(response) = result else {
            return self.end_term(term);
        };
        let mut proposals = self.proposals.lock();
        if proposals.first == number
            && let Some(on_done) = proposals.waiting.pop_front()
        {
            proposals.first += 1;
            drop(proposals);
            on_done(Ok(response.log_id.index));
        }
    }

    pub(super) fn abandon_proposals(&self) -> Abandoned {
        let mut proposals = self.proposals.lock();
        proposals.accepted_term = None;
        proposals.first += proposals.waiting.len() as u64;
        Abandoned(
            std::mem::take(&mut proposals.waiting),
            self.host.runtime.clone(),
        )
    }
}

/// Brings openraft's answer to a proposal.
pub(crate) struct Reply<T>(Box<dyn FnOnce(T) + Send>);

impl<T: Send + 'static> Responder<Types, T> for Reply<T> {
    fn on_complete(self, result: T) {
        self.0(result);
    }
}
