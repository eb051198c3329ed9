//! The disks that are left, and what they know of the cluster.

use std::path::PathBuf;
use std::sync::Arc;

use albireo_columnar::ColumnSettings;
use albireo_raft::{GroupId, LogSettings, Start};
use albireo_shard::host::{HostSettings, OfflineDisk};
use albireo_storage::{Disk, StoreSettings};
use albireo_types::{MemoryBudget, NodeId, Result, StoreId};
use itertools::Itertools;

use super::choice::Candidate;
use super::{Mark, refusal};
use crate::group::{Checkpoint, Issued, MasterMachine, NodeRecord, Roster, State};
use crate::membership::{Memory, Recoveries, TIMESTAMP_MARGIN, read_store};
use crate::record_file::{Record, RecordFile};

const MEMORY_FOR_EACH_DISK: usize = 1 << 30;

pub(super) struct Survivors {
    /// In the order of their stores.
    pub disks: Vec<SurvivingDisk>,
}

pub(super) struct SurvivingDisk {
    pub store: StoreId,
    pub offline: OfflineDisk,
    pub mark: Mark,
    memory: Memory,
    recoveries: Recoveries,
    directory: PathBuf,
    disk: Arc<dyn Disk>,
}

pub(super) struct Knowledge {
    /// The latest roster and dataspaces, and the furthest that anything was issued.
    pub memory: Memory,
    /// Of the best replica of the master, or empty.
    pub state: Arc<State>,
}

impl SurvivingDisk {
    pub fn file<T: Record>(&self) -> RecordFile<T> {
        RecordFile::new(&self.disk, &self.directory)
    }

    /// As far as its log is known to be committed, or else to its end, which changes the log.
    async fn master_state(&self, is_final: bool) -> Result<Arc<State>> {
        let (raft, id) = (self.offline.raft(), GroupId::MASTER);
        let checkpoint = self.file::<Checkpoint>().read()?;
        let state = checkpoint.map(|checkpoint| checkpoint.state);
        let machine = MasterMachine::new(self.file(), state.unwrap_or_default());
        if raft.logged_position(id).is_none() {
            return Ok(machine.state());
        }
        if is_final {
            raft.force_voters(id, &[self.store]).await?;
        }
        let group = raft
            .open_group(id, Start::Existing, Arc::new(machine.clone()))
            .await?;
        let mut leadership = group.leadership();
        tokio::select! {
            _ = leadership.wait_for(|leadership| leadership.is_serving || !is_final) => {}
            error = raft.failure() => return Err(error),
        }
        raft.close_group(id).await?;
        Ok(machine.state())
    }
}

impl Survivors {
    pub async fn open(directories: &[PathBuf], disk: Arc<dyn Disk>) -> Result<Survivors> {
        let mut labelled = Vec::<(u128, StoreId, &PathBuf)>::new();
        for directory in directories {
            let path = directory.display();
            let (cluster, store) = read_store(&disk, directory)?
                .ok_or_else(|| refusal(format!("\"{path}\" holds no data of any node")))?;
            for (other_cluster, other_store, other) in &labelled {
                let problem = match () {
                    () if *other_cluster != cluster => "has data from another cluster than",
                    () if *other_store == store => "is a copy of",
                    () => continue,
                };
                return Err(refusal(format!(
                    "\"{path}\" {problem} \"{}\"",
                    other.display()
                )));
            }
            labelled.push((cluster, store, directory));
        }

        let mut disks = Vec::new();
        for (_, store, directory) in labelled.into_iter().sorted() {
            let settings = HostSettings {
                disks: Vec::new(),
                disk: disk.clone(),
                memory: MemoryBudget::new(MEMORY_FOR_EACH_DISK),
                log: LogSettings::default(),
                store: StoreSettings::for_memory(MEMORY_FOR_EACH_DISK),
                columns: ColumnSettings::for_memory(MEMORY_FOR_EACH_DISK),
            };
            let offline = OfflineDisk::open(store, directory.clone(), settings).await?;
            let mark = RecordFile::new(&disk, directory)
                .read()?
                .unwrap_or_else(|| {
                    let replicas = offline.replicas().into_iter();
                    let before = replicas.map(|it| (it.descriptor.id, (it.position, it.members)));
                    Mark {
                        before: before.collect(),
                    }
                });
            disks.push(SurvivingDisk {
                store,
                offline,
                mark,
                memory: Memory::read(&disk, [directory.as_path()].into_iter())?,
                recoveries: Recoveries::read(&disk, directory)?,
                directory: directory.clone(),
                disk: disk.clone(),
            });
        }
        Ok(Survivors { disks })
    }

    pub fn nodes(&self) -> Vec<NodeId> {
        self.disks
            .iter()
            .map(|disk| disk.store.node())
            .dedup()
            .collect()
    }

    pub fn disk(&mut self, store: StoreId) -> &mut OfflineDisk {
        let position = self.disks.partition_point(|disk| disk.store < store);
        &mut self.disks[position].offline
    }

    pub fn write_all(&self, memory: &Memory) -> Result<()> {
        self.disks
            .iter()
            .try_for_each(|disk| disk.file().write(memory))
    }

    /// Sets these directories apart from the survivors' others.
    pub fn count_recovery(&self) -> Result<()> {
        let counts = self.disks.iter().map(|disk| disk.recoveries.0);
        let next = Recoveries(counts.max().unwrap_or(0) + 1);
        self.disks
            .iter()
            .try_for_each(|disk| disk.file().write(&next))
    }

    pub async fn knowledge(&self, is_final: bool) -> Result<Knowledge> {
        let mut states = Vec::new();
        for disk in &self.disks {
            match disk.master_state(is_final).await {
                Ok(state) if state.roster.nodes.is_empty() => {}
                Ok(state) => states.push(state),
                Err(error) => tracing::warn!("ignoring a replica of the master: {error}"),
            }
        }
        let of_states = states.iter().map(|state| {
            let mut memory = Memory::of_news(&state.news_since(None));
            memory.issued.timestamp_limit += TIMESTAMP_MARGIN;
            memory
        });
        let remembered = self.disks.iter().map(|disk| disk.memory.clone());
        let memories = remembered.chain(of_states).collect_vec();
        let issued = memories.iter().map(|memory| memory.issued);
        let issued = issued.reduce(Issued::max).unwrap_or_default();
        // A recovery begins a new log, but skips node ids.
        let latest = (memories.into_iter()).max_by_key(|it| (it.roster.last_node, it.index));
        let best = (states.into_iter()).max_by_key(|it| (it.roster.last_node, it.applied_index));
        Ok(Knowledge {
            memory: Memory {
                issued,
                ..latest.unwrap_or_default()
            },
            state: best.unwrap_or_default(),
        })
    }

    pub fn candidates(&self) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for disk in &self.disks {
            for replica in disk.offline.replicas() {
                let before = disk.mark.before.get(&replica.descriptor.id);
                let (position, members) = before.cloned().unwrap_or_default();
                candidates.push(Candidate {
                    store: disk.store,
                    descriptor: replica.descriptor,
                    position,
                    members,
                });
            }
        }
        candidates
    }

    /// With only the survivors, and only their disks that are here.
    pub fn roster(&self, known: &Knowledge) -> Roster {
        let old = &known.memory.roster;
        let mut roster = Roster {
            last_node: old.last_node,
            ..Roster::default()
        };
        for disk in &self.disks {
            let node = disk.store.node();
            let earlier = old.nodes.get(&node);
            let remembered = disk.memory.addresses.get(&node);
            let address = remembered.or(earlier.map(|record| &record.address));
            let record = roster.nodes.entry(node).or_insert_with(|| NodeRecord {
                address: address.cloned().unwrap_or_default(),
                zone: earlier.and_then(|record| record.zone.clone()),
                stores: Vec::new(),
                is_draining: false,
                token: rand::random(),
            });
            record.stores.push(disk.store);
            roster.last_node = roster.last_node.max(node);
        }
        roster
    }

    pub fn doubts(&self, known: &Knowledge) -> Vec<String> {
        let roster = &known.memory.roster;
        let mut doubts = Vec::new();
        for node in self.nodes() {
            let disks = || self.disks.iter().filter(|disk| disk.store.node() == node);
            if roster.was_removed(node) || disks().any(|disk| disk.memory.was_removed) {
                doubts.push(format!(
                    "node {node} was removed from the cluster, so its data is old"
                ));
            }
            if !disks().map(|disk| disk.recoveries).all_equal() {
                doubts.push(format!(
                    "a directory of node {node} was left out of an earlier recovery, so its data is old"
                ));
            }
            let stores = roster
                .nodes
                .get(&node)
                .map_or(&[][..], |record| &record.stores);
            let missing = stores
                .iter()
                .filter(|&&store| disks().all(|disk| disk.store != store));
            if let missing @ 1.. = missing.count() {
                let total = stores.len();
                doubts.push(format!(
                    "{missing} of node {node}'s {total} data directories are not given"
                ));
            }
        }
        doubts
    }
}
