//! What a node remembers of the cluster, in a file on each of its disks.
//!
//! It is enough to find the others after a restart, and for recovery to rebuild the master when no
//! replica of that has survived.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use albireo_shard::run_blocking;
use albireo_storage::Disk;
use albireo_types::{Error, NodeId, Result};
use serde::{Deserialize, Serialize};

use super::is_removal;
use crate::dataspace::DataspaceInfo;
use crate::group::{Address, Issued, News, Roster};
use crate::node::Node;
use crate::record_file::{Record, RecordFile, is_unknown_format};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

/// The remembered limit is this far above the master's, in nanoseconds, so that it is seldom written.
pub(crate) const TIMESTAMP_MARGIN: u64 = 60_000_000_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Memory {
    /// Of the master's log.
    pub index: u64,
    pub issued: Issued,
    pub roster: Arc<Roster>,
    pub dataspaces: Vec<DataspaceInfo>,
    pub addresses: BTreeMap<NodeId, Address>,
    /// The node must not start again, not even among others that were removed with it.
    pub was_removed: bool,
}

impl Record for Memory {
    const FILE_NAME: &'static str = "cluster";
    const MAGIC: &'static [u8; 8] = b"ALBCLUST";
}

impl Memory {
    /// The news must be complete.
    pub fn of_news(news: &News) -> Memory {
        Memory {
            index: news.index,
            issued: news.issued,
            roster: news.roster.clone().unwrap_or_default(),
            dataspaces: news.created.clone(),
            ..Memory::default()
        }
    }

    /// The latest that can be read. With none, the node depends on `--join` and on being dialled.
    pub fn read<'path>(
        disk: &Arc<dyn Disk>,
        directories: impl Iterator<Item = &'path Path>,
    ) -> Result<Memory> {
        let mut copies = Vec::new();
        for directory in directories {
            match RecordFile::<Memory>::new(disk, directory).read() {
                Ok(copy) => copies.extend(copy),
                Err(error) if is_unknown_format(&error) => return Err(error),
                Err(error) => tracing::warn!("{error}"),
            }
        }
        let latest = (copies.into_iter()).max_by_key(|copy| (copy.was_removed, copy.index));
        Ok(latest.unwrap_or_default())
    }

    pub fn restore(self, node: &Node) {
        for (&peer, address) in &self.addresses {
            node.addresses.learn(node.network(), peer, address);
        }
        node.view.recall(self);
        node.follow_roster();
    }
}

/// Returns the limit written. A disk that fails here is left for its own writes to take out.
pub(super) fn write(node: &Node) -> u64 {
    let rest = node.view.rest();
    let limit = rest.issued.timestamp_limit + TIMESTAMP_MARGIN;
    let memory = Memory {
        index: rest.index,
        issued: Issued {
            timestamp_limit: limit.max(rest.recalled_limit),
            ..rest.issued
        },
        roster: node.view.roster.load_full(),
        dataspaces: rest.dataspaces.values().cloned().collect(),
        addresses: node.addresses.all().into_iter().collect(),
        was_removed: node.failure.get().is_some_and(is_removal),
    };
    for (_, directory) in &node.identity.stores {
        if let Err(error) = RecordFile::new(&node.settings.disk, directory).write(&memory) {
            tracing::warn!("{error}");
        }
    }
    memory.issued.timestamp_limit
}

/// For a node that is turned away before it has started.
pub(super) fn note_refusal(node: &Node, refusal: &Error) {
    let _ = node.failure.set(refusal.clone());
    write(node);
}

/// Writes the memory whenever it is out of date, and returns once the node has failed.
pub(crate) async fn keep_memory(node: Arc<Node>) {
    let (mut written_edition, mut written_limit) = (0, 0);
    loop {
        let has_failed = tokio::select! {
            _ = node.failure.wait() => true,
            () = node.view.changed.notified() => false,
        };
        let rest = node.view.rest();
        if has_failed
            || rest.edition != written_edition
            || rest.issued.timestamp_limit + TIMESTAMP_MARGIN / 4 > written_limit
        {
            let node = node.clone();
            written_edition = rest.edition;
            written_limit = run_blocking(move || Ok(write(&node))).await.unwrap_or(0);
            tokio::time::sleep(SHORTEST_INTERVAL).await;
        }
        if has_failed {
            return;
        }
    }
}
