//! What a group applies its commands to.

use albireo_types::{Error, Result};
use bytes::Bytes;

use crate::Members;

/// A committed command.
#[derive(Clone, Debug)]
pub struct Command {
    /// Its position in the log. Positions rise, with gaps where Raft logged entries of its own.
    pub index: u64,
    pub bytes: Bytes,
}

pub trait StateMachine: Send + Sync + 'static {
    /// The index of the last command or snapshot whose effects would survive a crash now, or 0 for
    /// none. At start-up the machine must hold the effects of exactly the commands up to this one.
    fn durable_index(&self) -> Result<u64>;

    /// Applies commands in log order. `members` are those as of these commands, and so the same on
    /// every replica. A host applies to one machine at a time.
    ///
    /// An error fails the host, since a replica that went on would differ from the others.
    fn apply(&self, commands: &[Command], members: &Members) -> Result<()>;

    /// Whether applying this command waits for the disk, and so must not hold up the host's runtime.
    fn may_block(&self, _command: &Command) -> bool {
        false
    }

    /// Makes durable what was applied before the call. It may block, and runs beside `apply`.
    fn make_durable(&self) -> Result<()>;

    /// Captures the state as it is now, between two calls of `apply`. It must be quick. After an
    /// error it is asked again later.
    fn open_snapshot(&self) -> Result<Box<dyn SnapshotSource>>;

    /// Prepares for the snapshot with this [`SnapshotSource::header`]. It may block. An error refuses
    /// the snapshot for now. There is one sink at a time.
    fn receive_snapshot(&self, header: &[u8]) -> Result<Box<dyn SnapshotSink>>;
}

/// A machine's state at one index, in pieces. It is read on a thread that may block.
pub trait SnapshotSource: Send {
    /// What the receiver needs in order to accept or refuse the snapshot.
    fn header(&self) -> Vec<u8>;

    /// At most [`crate::MAX_COMMAND_BYTES`]; `None` at the end. An error ends only this transfer.
    fn next_chunk(&mut self) -> Result<Option<Bytes>>;
}

/// Takes in a snapshot, on a thread that may block. It is dropped if the transfer breaks.
pub trait SnapshotSink: Send {
    /// Sets a chunk aside. The machine must stay as it is, for `apply` may run meanwhile.
    fn write(&mut self, chunk: Bytes) -> Result<()>;

    /// Durably replaces the machine's state, whose durable index is then `index`. A crash may leave
    /// the old state, the new, or none, with a durable index of 0. An error fails the host.
    fn install(self: Box<Self>, index: u64) -> Result<()>;
}

pub(crate) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(Error::internal)?
}
