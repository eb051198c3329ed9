//! Changes of a group's members and of its leader.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use albireo_storage::failpoint;
use albireo_types::{Error, Result, SqlState, StoreId};
use openraft::{ChangeMembers, EmptyNode};
use tokio::time::timeout;

use super::role::{Role, Stage};
use super::{Replica, until};
use crate::members::{ids, is_majority};
use crate::transport::{Address, TakeOver};

/// How long a successor has to catch up while the leader still serves.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);

/// How long the leader then waits for its commands in flight.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) enum Change {
    AddLearner(StoreId),
    RemoveLearner(StoreId),
    SetVoters(Vec<StoreId>),
}

impl Replica {
    fn serving_term(&self) -> Result<u64> {
        let role = self.role.lock();
        let is_serving = role.stage() == Some(Stage::Serving);
        is_serving
            .then(|| role.term())
            .ok_or_else(|| self.not_leading())
    }

    fn leads_in(&self, term: u64) -> bool {
        let role = self.role.lock();
        role.leading.is_some() && role.term() == term
    }

    pub async fn change_members(self: Arc<Self>, change: Change) -> Result<()> {
        let _changing = self.changing.lock().await;
        let term = self.serving_term()?;
        self.leave_joint(term).await?;
        let edit = self.plan(&self.role.lock(), change)?;
        match edit {
            Some(edit) => self.commit_members(term, edit).await,
            None => Ok(()),
        }
    }

    /// `None` if the members are already as wanted.
    fn plan(&self, role: &Role, change: Change) -> Result<Option<ChangeMembers<u64, EmptyNode>>> {
        let members = &role.members;
        let refusal = |store: StoreId, problem: &str| {
            let message = format!("store {store} {problem} of {}", self.id);
            Err(Error::new(
                SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                message,
            ))
        };
        Ok(Some(match change {
            Change::AddLearner(store) if members.contains(store) => return Ok(None),
            Change::AddLearner(store) => {
                ChangeMembers::AddNodes(BTreeMap::from([(store.0, EmptyNode {})]))
            }
            Change::RemoveLearner(store) if !members.contains(store) => return Ok(None),
            Change::RemoveLearner(store) if members.has_vote(store) => {
                return refusal(store, "is a voter");
            }
            Change::RemoveLearner(store) => ChangeMembers::RemoveNodes(ids(&[store])),
            Change::SetVoters(voters) if ids(&voters) == ids(&members.voters) => return Ok(None),
            Change::SetVoters(mut voters) => {
                voters.sort();
                voters.dedup();
                if let Some(&stranger) = voters.iter().find(|&&store| !members.contains(store)) {
                    return refusal(stranger, "is not a member");
                }
                // Otherwise the change would stall the group, and could not be taken back.
                let is_answering = |store| {
                    let has_log = role
                        .other(store)
                        .is_none_or(|member| member.progress.matched.is_some());
                    has_log && role.is_up(store)
                };
                if !is_majority(&voters, is_answering) {
                    return Err(self.retryable("cannot reach a majority of the new voters"));
                }
                ChangeMembers::ReplaceAllVoters(ids(&voters))
            }
        }))
    }

    async fn commit_members(&self, term: u64, edit: ChangeMembers<u64, EmptyNode>) -> Result<()> {
        tokio::select! {
            biased;
            changed = self.raft().change_membership(edit, false) => match changed {
                Ok(_) => Ok(()),
                Err(error) => Err(self.retryable("could not change its members").with_detail(error.to_string())),
            },
            () = until(&self.changed, || !self.leads_in(term)) => Err(self.not_leading()),
        }
    }

    /// Finishes a joint change that an earlier leader began.
    async fn leave_joint(&self, term: u64) -> Result<()> {
        let members = self.role.lock().members.clone();
        if !members.is_joint() {
            return Ok(());
        }
        self.commit_members(term, ChangeMembers::ReplaceAllVoters(ids(&members.voters)))
            .await
    }

    /// Leaves a joint configuration, and hands over if this leader is no longer a voter.
    pub(super) async fn settle_members(self: Arc<Self>) {
        let Ok(_changing) = self.changing.try_lock() else {
            return;
        };
        let settled = async {
            let term = self.serving_term()?;
            self.leave_joint(term).await?;
            let successor = {
                let role = self.role.lock();
                let voters = role
                    .others
                    .iter()
                    .filter(|member| role.members.has_vote(member.store));
                let best =
                    voters.max_by_key(|member| (role.is_up(member.store), member.progress.matched));
                best.map(|member| member.store)
                    .filter(|_| !role.members.has_vote(self.store))
            };
            match successor {
                Some(successor) => self.hand_over(term, successor).await,
                None => Ok(()),
            }
        };
        if let Err(error) = settled.await {
            tracing::debug!("{} has not settled its members: {error}", self.id);
        }
    }

    pub async fn transfer_leader(self: Arc<Self>, to: StoreId) -> Result<()> {
        let _changing = self.changing.lock().await;
        if to != self.store && self.leadership.borrow().leader == Some(to) {
            return Ok(());
        }
        let term = self.serving_term()?;
        if to == self.store {
            return Ok(());
        }
        if !self.role.lock().members.voters.contains(&to) {
            let message = format!("store {to} is not a voter of {}", self.id);
            return Err(Error::new(
                SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                message,
            ));
        }
        let last = self.last_index();
        let caught_up = until(&self.progressed, || {
            self.has_matched(term, to, last) || !self.leads_in(term)
        });
        let _ = timeout(CATCH_UP_TIMEOUT, caught_up).await;
        if !self.has_matched(term, to, last) || !self.role.lock().is_up(to) {
            return Err(self.retryable(&format!(
                "cannot hand over to store {to}, which is down or behind"
            )));
        }
        self.hand_over(term, to).await
    }

    fn last_index(&self) -> u64 {
        self.log.last().map_or(0, |last| last.index)
    }

    fn has_matched(&self, term: u64, member: StoreId, index: u64) -> bool {
        let mut role = self.role.lock();
        role.progress(term, member)
            .is_some_and(|progress| progress.matched >= Some(index))
    }

    async fn hand_over(&self, term: u64, to: StoreId) -> Result<()> {
        {
            let mut role = self.role.lock();
            if role.term() != term || role.stage() != Some(Stage::Serving) {
                return Err(self.not_leading());
            }
            self.set_stage(&mut role, Stage::HandingOver);
        }
        self.publish();
        let is_drained = || {
            let is_idle = self.proposals.lock().is_empty();
            is_idle && self.has_matched(term, to, self.last_index()) || !self.leads_in(term)
        };
        let _ = timeout(DRAIN_TIMEOUT, until(&self.progressed, is_drained)).await;

        self.role
            .lock()
            .election
            .back(to, self.host.log.sync_time());
        self.end_term(term);
        failpoint::pass("raft.after_resigning");
        let request = TakeOver {
            address: Address { group: self.id, to },
            term,
        };
        let taken = self
            .host
            .transport
            .network()
            .call(to.node(), &request)
            .await;
        taken.map_err(|error| {
            let problem = format!("has resigned, but store {to} did not take over");
            self.retryable(&problem)
                .with_detail(Error::from(error).to_string())
        })
    }
}
