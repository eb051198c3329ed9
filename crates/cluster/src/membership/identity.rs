//! Which cluster, node and store each data directory belongs to.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use albireo_rpc::Identity;
use albireo_storage::Disk;
use albireo_types::{Error, NodeId, Result, SqlState, StoreId};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::Memory;
use crate::record_file::{Record, RecordFile, is_unknown_format};

pub(crate) struct NodeIdentity {
    pub cluster: u128,
    pub node: NodeId,
    pub stores: Vec<(StoreId, PathBuf)>,
}

/// It is written before anything else is stored in the directory.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Label {
    /// The node has asked to join with this token, and may have been given an id.
    Joining {
        token: u128,
    },
    Store {
        cluster: u128,
        store: StoreId,
    },
}

impl Record for Label {
    const FILE_NAME: &'static str = "identity";
    const MAGIC: &'static [u8; 8] = b"ALBIDENT";
}

/// How many recoveries a directory has been through. One that missed any may hold the sole voter of a shard or of the
/// master, which would take the place of what recovery made.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Recoveries(pub u32);

impl Record for Recoveries {
    const FILE_NAME: &'static str = "recoveries";
    const MAGIC: &'static [u8; 8] = b"ALBRECNT";
}

impl Recoveries {
    pub fn read(disk: &Arc<dyn Disk>, directory: &Path) -> Result<Recoveries> {
        Ok(RecordFile::new(disk, directory).read()?.unwrap_or_default())
    }
}

/// A node's readable directories.
pub(crate) struct Directories {
    disk: Arc<dyn Disk>,
    labels: Vec<(PathBuf, Option<Label>)>,
}

impl Directories {
    /// A directory that cannot be read is left out like a failed disk, if another says who the node is.
    pub fn read(disk: &Arc<dyn Disk>, paths: &[PathBuf]) -> Result<Directories> {
        let mut directories = Directories {
            disk: disk.clone(),
            labels: Vec::new(),
        };
        let mut faults = Vec::new();
        for path in paths {
            match read_label(disk, path) {
                Ok(label) => directories.labels.push((path.clone(), label)),
                Err(error) if is_unknown_format(&error) => return Err(error),
                Err(error) => faults.push(error),
            }
        }
        directories.check_agreement()?;
        for fault in faults {
            if directories.owner().is_none() {
                return Err(fault);
            }
            tracing::error!("leaving out a data directory: {fault}");
        }
        if directories.labels.is_empty() {
            return Err(Error::new(
                SqlState::INVALID_PARAMETER_VALUE,
                "a node needs a data directory",
            ));
        }
        Ok(directories)
    }

    /// The cluster and the store of each directory that has them.
    pub fn stores(&self) -> impl Iterator<Item = (&Path, u128, StoreId)> + Clone {
        self.labels.iter().filter_map(|(path, label)| match label {
            Some(Label::Store { cluster, store }) => Some((path.as_path(), *cluster, *store)),
            _ => None,
        })
    }

    pub fn claimed(&self) -> impl Iterator<Item = &Path> {
        self.stores().map(|(path, ..)| path)
    }

    pub fn owner(&self) -> Option<Identity> {
        let (_, cluster, store) = self.stores().next()?;
        let node = store.node();
        Some(Identity { cluster, node })
    }

    fn check_agreement(&self) -> Result<()> {
        for [(first, cluster, store), (path, other_cluster, other)] in
            self.stores().array_combinations()
        {
            let (first, path) = (first.display(), path.display());
            let message = if other_cluster != cluster {
                format!("data directory \"{path}\" has data from another cluster than \"{first}\"")
            } else if other.node() != store.node() {
                let (node, other) = (store.node(), other.node());
                format!(
                    "data directory \"{path}\" belongs to node {other}, but \"{first}\" to node {node}"
                )
            } else if other == store {
                format!("data directory \"{path}\" is a copy of \"{first}\"")
            } else {
                continue;
            };
            return Err(
                Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                    .with_hint("Only an empty directory can be added to a node."),
            );
        }
        Ok(())
    }

    /// Refuses a directory that was left out of a recovery.
    fn common_recoveries(&self) -> Result<Recoveries> {
        let read = |path| Ok((Recoveries::read(&self.disk, path)?, path));
        let counts = self.claimed().map(read).collect::<Result<Vec<_>>>()?;
        let Some(((fewest, path), (most, _))) = counts.into_iter().minmax().into_option() else {
            return Ok(Recoveries::default());
        };
        if fewest < most {
            let path = path.display();
            let message =
                format!("data directory \"{path}\" was left out of a recovery, so its data is old");
            return Err(
                Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                    .with_hint("Empty it, or start without it."),
            );
        }
        Ok(most)
    }

    /// The stores of a new node.
    pub fn first_stores(&self, node: NodeId) -> Vec<StoreId> {
        let serials = 1..=self.labels.len() as u32;
        serials.map(|serial| StoreId::new(node, serial)).collect()
    }

    /// The same on every attempt to join, across crashes too.
    pub fn join_token(&mut self) -> Result<u128> {
        for (_, label) in &self.labels {
            if let Some(Label::Joining { token }) = label {
                return Ok(*token);
            }
        }
        let token = rand::random();
        let (path, label) = &mut self.labels[0];
        RecordFile::new(&self.disk, path).write(label.insert(Label::Joining { token }))?;
        Ok(token)
    }

    /// Gives a store id to each directory that has none.
    pub fn claim(self, owner: Identity, memory: &Memory) -> Result<NodeIdentity> {
        let is_new_node = self.owner().is_none();
        let recoveries = self.common_recoveries()?;
        let mut stores = Vec::new();
        for (position, (path, label)) in (1..).zip(self.labels) {
            let store = match label {
                Some(Label::Store { store, .. }) => store,
                _ => {
                    // No list of the serials used so far is sure to have survived, and a replica
                    // must never come back under an old name without its votes.
                    let serial = match is_new_node {
                        true => position,
                        false => rand::random_range(1 << 16..1 << 31),
                    };
                    let (cluster, store) = (owner.cluster, StoreId::new(owner.node, serial));
                    if recoveries != Recoveries::default() {
                        RecordFile::new(&self.disk, &path).write(&recoveries)?;
                    }
                    RecordFile::new(&self.disk, &path).write(memory)?;
                    RecordFile::new(&self.disk, &path).write(&Label::Store { cluster, store })?;
                    store
                }
            };
            stores.push((store, path));
        }
        Ok(NodeIdentity {
            cluster: owner.cluster,
            node: owner.node,
            stores,
        })
    }
}

/// The cluster and the store of a directory, if it has them.
pub(crate) fn read_store(
    disk: &Arc<dyn Disk>,
    directory: &Path,
) -> Result<Option<(u128, StoreId)>> {
    Ok(match RecordFile::new(disk, directory).read()? {
        Some(Label::Store { cluster, store }) => Some((cluster, store)),
        _ => None,
    })
}

fn read_label(disk: &Arc<dyn Disk>, directory: &Path) -> Result<Option<Label>> {
    disk.create_directory(directory)?;
    let label = RecordFile::new(disk, directory).read()?;
    if label.is_none() && disk.list(directory)?.contains(&directory.join("log")) {
        return Err(Error::corrupted(format!(
            "data directory \"{}\" holds data, but has lost its file \"identity\"",
            directory.display()
        )));
    }
    Ok(label)
}
