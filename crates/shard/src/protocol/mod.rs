//! What transactions ask of shards, and why the answers add up to atomic, isolated commits.
//!
//! ```text
//! one shard   Lock.. ─► Commit ──────────────────────────► answer
//! several     Lock.. ─► Prepare on each, in parallel ────► answer ─► Resolve on each
//! no answer   Inquire: it is committed or prepared, or else it is now refused for ever
//! ```
//!
//! This is two-phase commit with no coordinator's record, as in Sinfonia (Aguilera et al., 2007).
//!
//! **Atomicity.** An [`Attempt`] is committed exactly when all its participants have logged its prepare, and aborted
//! once one of them never can. Both facts are permanent, and anyone can learn which holds by asking each participant:
//! an [`Inquire`] that finds no prepare logs a refusal. So coordinators and recoverers cannot disagree. A shard keeps
//! an outcome until no other participant is still prepared, and takes no commit as old as an outcome that it forgot.
//!
//! **At most once.** A commit that is delivered twice runs once, so an answer that says "nothing happened" is true.
//! After no answer, the next attempt starts only once an inquiry has refused the last.
//!
//! **Snapshots.** A leader marks a commit's keys before it asks for a timestamp, and unmarks them once they are
//! applied. The commit's timestamp is the highest of its participants'. So a reader, who got its own timestamp first,
//! finds each commit at or below it applied or marked, and waits for the marked ones. A lease shows that no other
//! leader had marked anything by then.
//!
//! **Locks** live in the leader's memory under a [`Hold`], which a commit must present. A lost hold is replaced by a
//! [`Relock`], which succeeds only if nobody that the locks would have stopped has committed meanwhile. A prepare
//! logs its locks and its reads, and the next leader takes them over before it serves.

mod commit;
mod lock;
mod read;

use albireo_types::{Error, NodeId, StoreId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use commit::{
    Anchor, Attempt, Changes, Commit, Decision, DropKeyspace, Inquire, OldestPrepared, Partner,
    Reserve, Resolve, StageChunk, StagedLoad, Status,
};
pub use lock::{
    Claim, Held, Hold, Lock, LockMany, LockMode, LockOwner, LockRange, LockReply, LockTable,
    Lockable, LockedRow, Release, ReleaseFrom, Relock, Relocked, Rollback, TableIntent, TableLock,
    WaitPolicy,
};
pub use read::{Get, GetMany, ReadBarrier, Replay, Scan, ScanReply};

use crate::Shard;
use crate::host::Descriptor;

/// A key in a request. Most need no allocation.
pub type Key = smallvec::SmallVec<[u8; 48]>;

/// Names a transaction throughout the cluster, for ever. Later ones tend to sort higher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TransactionId {
    pub number: u64,
    /// Its coordinator.
    pub node: NodeId,
}

/// Nothing happened, and the request may be sent again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Redirect {
    /// With the leader, if it is known. Also the answer of a node that has no replica or cannot be reached.
    NotLeader(Option<StoreId>),
    /// With the shards that the replica knows to be there.
    WrongShard(Vec<Descriptor>),
    /// The leader is taking over, handing over, splitting or merging.
    Busy,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Rejection {
    Redirect(Redirect),
    /// The table's definition changed after the statement was planned.
    SchemaChanged,
    /// The hold is gone, with its locks and staged chunks. Nothing happened; [`Relock`] gives a new one.
    HoldLost,
    /// An inquiry or a later attempt has ended this attempt. Nothing happened, and the next one may succeed.
    Refused,
    /// The request may have run, or may yet. A [`Commit`] must be followed by [`Inquire`]; others can be sent again.
    Unanswered(Error),
    /// An error for the client. A commit that gets it wrote nothing, and its locks at this shard are free.
    Failed(Error),
}

pub type Answer<T> = Result<T, Rejection>;

impl From<Error> for Rejection {
    fn from(error: Error) -> Rejection {
        Rejection::Failed(error)
    }
}

impl From<Redirect> for Rejection {
    fn from(redirect: Redirect) -> Rejection {
        Rejection::Redirect(redirect)
    }
}

/// A request to a shard's leader. Its future may be dropped at any point.
pub trait ShardRequest: Serialize + DeserializeOwned + Clone + Send + Sync + 'static {
    const NAME: &'static str;
    /// Whether a second delivery of one message must not run.
    const AT_MOST_ONCE: bool = false;
    type Reply: Serialize + DeserializeOwned + Send + 'static;

    /// A request that need not wait is ready when it is first polled.
    fn run(&self, shard: &Shard) -> impl Future<Output = Answer<Self::Reply>> + Send;
}

/// Ties each request to its reply and to the method of [`Shard`] that serves it, and lists them for the network.
macro_rules! requests {
    ($($request:ty => $method:ident -> $reply:ty $(, at_most_once = $once:literal)?;)*) => {
        $(impl ShardRequest for $request {
            const NAME: &'static str = concat!("shard.", stringify!($method));
            $(const AT_MOST_ONCE: bool = $once;)?
            type Reply = $reply;

            #[inline]
            fn run(&self, shard: &Shard) -> impl Future<Output = Answer<$reply>> + Send {
                shard.$method(self)
            }
        })*

        pub(crate) fn serve_each(service: &crate::client::Service) {
            $(service.serve::<$request>();)*
        }
    };
}

requests! {
    Get => get -> Option<bytes::Bytes>;
    GetMany => get_many -> Vec<Option<bytes::Bytes>>;
    Scan => scan -> ScanReply;
    ReadBarrier => read_barrier -> u64;
    Replay => replay -> Vec<albireo_storage::CommittedChange>;
    Lock => lock -> LockReply;
    LockMany => lock_many -> (Held, Vec<Option<albireo_storage::Newest>>);
    Claim => claim -> (Held, Vec<usize>);
    LockRange => lock_range -> (Held, bool);
    LockTable => lock_table -> Held;
    Relock => relock -> Held;
    ReleaseFrom => release_from -> ();
    StageChunk => stage_chunk -> ();
    Commit => commit -> albireo_types::CommitTs, at_most_once = true;
    Resolve => resolve -> ();
    Inquire => inquire -> Status;
    OldestPrepared => oldest_prepared -> Option<albireo_types::CommitTs>;
    Reserve => reserve -> u64;
    DropKeyspace => drop_keyspace -> ();
}
