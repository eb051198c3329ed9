//! Rebuilding a cluster from the nodes that are left, when a majority is lost for good.
//!
//! It runs offline, in one process that has the directories of all the survivors:
//!
//! 1. Each directory is marked, so that no node starts on half-done work, and the mark keeps what a
//!    second attempt could no longer find out.
//! 2. Every replica becomes its shard's only member, which commits the rest of its log.
//! 3. For each key the newest replica is kept. Keys that none holds get an empty shard.
//! 4. The master is founded anew, with the survivors as its only members. The others are thereby
//!    removed, and stop as soon as they reach a survivor.
//!
//! Once the nodes run again, placement restores the replicas as it would after any growth.

mod choice;
mod survivors;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use albireo_raft::{GroupId, LogPosition, Members};
use albireo_shard::host::Descriptor;
use albireo_storage::{Bounds, Clock, Disk, failpoint};
use albireo_types::{DataspaceId, Error, NodeId, Result, ShardId, SqlState};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use self::choice::{Candidate, Choice};
use self::survivors::{Knowledge, Survivors};
use crate::dataspace::{DataspaceInfo, RoutingPrefix};
use crate::group::{Checkpoint, State};
use crate::membership::Memory;
use crate::record_file::{Record, RecordFile};
use crate::routes::Route;

/// The lost nodes may have given out ids that no survivor has heard of. So many are skipped.
const NODE_ID_MARGIN: u64 = 16;
const DATASPACE_ID_MARGIN: u32 = 1000;
const SHARD_ID_MARGIN: u64 = 100_000;

/// What recovery does, or would do.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    pub survivors: Vec<NodeId>,
    /// The members that are removed, with their last addresses.
    pub shut_out: Vec<(NodeId, String)>,
    /// What suggests that the directories are not all that is left, or not the right ones.
    pub doubts: Vec<String>,
    /// In the order of dataspaces and keys.
    pub shards: Vec<ShardFinding>,
}

#[derive(Clone, Debug)]
pub struct ShardFinding {
    pub bounds: Bounds,
    pub fate: Fate,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    /// The survivors share in every majority of its voters, so it has every acknowledged commit.
    Complete { shard: ShardId, node: NodeId },
    /// It lacks the commits that only lost replicas had.
    MayLackCommits { shard: ShardId, node: NodeId },
    /// No replica survived, so the keys start empty. These shards held them, as far as is known.
    Lost { shards: Vec<ShardId> },
}

/// Marks a directory while it is being recovered.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Mark {
    /// The end of each replica's log and its members, from before it became its own only member.
    before: BTreeMap<ShardId, (Option<LogPosition>, Members)>,
}

impl Record for Mark {
    const FILE_NAME: &'static str = "recovery";
    const MAGIC: &'static [u8; 8] = b"ALBRECOV";
}

pub(crate) fn check_finished<'path>(
    disk: &Arc<dyn Disk>,
    directories: impl Iterator<Item = &'path Path>,
) -> Result<()> {
    for directory in directories {
        if RecordFile::<Mark>::new(disk, directory).read()?.is_some() {
            let path = directory.display();
            let error = refusal(format!("the recovery of \"{path}\" was interrupted"));
            return Err(error.with_hint("Run \"albireo recover\" again, on the same directories."));
        }
    }
    Ok(())
}

fn refusal(message: String) -> Error {
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}

/// The survivors' disks, opened. Nothing is lost until [`Recovery::rebuild`].
pub struct Recovery {
    survivors: Survivors,
    known: Knowledge,
}

impl Recovery {
    /// `directories` are those of all survivors.
    pub async fn open(directories: &[PathBuf], disk: Arc<dyn Disk>) -> Result<Recovery> {
        let survivors = Survivors::open(directories, disk).await?;
        let known = survivors.knowledge(false).await?;
        Ok(Recovery { survivors, known })
    }

    /// What rebuilding would do. Fails if the catalog has no survivor, since no table could be read.
    pub fn survey(&self) -> Result<Findings> {
        let choice = self.choose()?;
        Ok(self.findings(&choice))
    }

    /// Closes the disks as they are.
    pub async fn abandon(self) -> Result<()> {
        for survivor in self.survivors.disks {
            survivor.offline.release().await?;
        }
        Ok(())
    }

    pub async fn rebuild(mut self, clock: &dyn Clock) -> Result<Findings> {
        self.choose()?;
        for survivor in &mut self.survivors.disks {
            survivor.file().write(&survivor.mark)?;
        }
        self.survivors.count_recovery()?;
        for survivor in &mut self.survivors.disks {
            // From left to right, because a merge in a log needs the neighbour as it was.
            let replicas = survivor.offline.replicas().into_iter();
            let in_order = replicas
                .map(|replica| replica.descriptor)
                .sorted_by_key(|descriptor| {
                    (
                        descriptor.bounds.dataspace,
                        descriptor.bounds.range.start.clone(),
                    )
                });
            for descriptor in in_order {
                survivor.offline.adopt(descriptor.id).await?;
            }
        }
        self.known = self.survivors.knowledge(true).await?;
        failpoint::pass("recover.after_adopting");

        let choice = self.choose()?;
        let findings = self.findings(&choice);
        let mut state = self.next_state(&choice, clock);
        // Before anything is removed, so that a second attempt skips these ids too.
        self.survivors
            .write_all(&Memory::of_news(&state.news_since(None)))?;
        for Candidate {
            store, descriptor, ..
        } in &choice.dropped
        {
            self.survivors.disk(*store).remove(descriptor.id).await?;
        }
        let routes = self.fill_gaps(choice, &mut state).await?;
        for (dataspace, routes) in routes
            .into_iter()
            .into_group_map_by(|route| route.dataspace())
        {
            if let Some(info) = state.dataspaces.get(&dataspace).cloned() {
                state.add_dataspace(info, routes);
            }
        }
        failpoint::pass("recover.before_founding_master");
        self.found_master(state).await?;
        Ok(findings)
    }

    fn choose(&self) -> Result<Choice> {
        let candidates = self.survivors.candidates();
        let known = &self.known.memory;
        // One that is not listed was dropped, unless it is newer than the list.
        let recent = candidates
            .iter()
            .map(|candidate| candidate.descriptor.bounds.dataspace);
        let recent = recent.filter(|&id| id > known.issued.last_dataspace);
        let listed = known.dataspaces.iter().map(|info| info.id);
        let dataspaces = listed.chain(recent).chain([DataspaceId::DEFAULT]).collect();
        let choice = Choice::make(&dataspaces, candidates);
        let is_catalog =
            |gap: &Bounds| gap.dataspace == DataspaceId::DEFAULT && gap.range.start.is_empty();
        if choice.gaps.iter().any(is_catalog) {
            return Err(
                refusal("no replica of the catalog has survived".to_owned()).with_hint(
                    "Give the directories of every surviving node, or restore from a backup.",
                ),
            );
        }
        Ok(choice)
    }

    fn findings(&self, choice: &Choice) -> Findings {
        let survivors = self.survivors.nodes();
        let kept = choice.kept.iter().map(|kept| {
            let (shard, node) = (kept.descriptor.id, kept.store.node());
            let fate = match choice.is_complete(kept) {
                true => Fate::Complete { shard, node },
                false => Fate::MayLackCommits { shard, node },
            };
            (kept.descriptor.bounds.clone(), fate)
        });
        let lost = choice.gaps.iter().map(|gap| {
            let routes = self
                .known
                .state
                .routes
                .overlapping(gap.dataspace, &gap.range);
            let shards = routes.iter().map(|route| route.id()).collect();
            (gap.clone(), Fate::Lost { shards })
        });
        let shards = (kept.chain(lost))
            .sorted_by_key(|(bounds, _)| (bounds.dataspace, bounds.range.start.clone()));
        let members = self.known.memory.roster.nodes.iter();
        Findings {
            shut_out: (members.filter(|(id, _)| !survivors.contains(id)))
                .map(|(id, record)| (*id, record.address.text.clone()))
                .collect(),
            survivors,
            doubts: self.survivors.doubts(&self.known),
            shards: shards
                .map(|(bounds, fate)| ShardFinding { bounds, fate })
                .collect(),
        }
    }

    /// The new master's state, but for the routes.
    fn next_state(&self, choice: &Choice, clock: &dyn Clock) -> State {
        let known = &self.known.memory;
        let mut state = State::default();
        let mut roster = self.survivors.roster(&self.known);
        roster.last_node.0 += NODE_ID_MARGIN;
        state.roster = Arc::new(roster);
        state.issued = known.issued;
        state.dataspaces = (known.dataspaces.iter())
            .map(|info| (info.id, info.clone()))
            .collect();
        for Candidate { descriptor, .. } in &choice.kept {
            let id = descriptor.bounds.dataspace;
            if state.dataspaces.get(&id).is_none() {
                state.dataspaces.insert(id, unlisted_dataspace(descriptor));
            }
            if self.known.state.mergeable.get(&descriptor.id).is_some() {
                state.mergeable.insert(descriptor.id, ());
            }
            state.issued.last_dataspace = state.issued.last_dataspace.max(id);
            state.issued.last_shard = state.issued.last_shard.max(descriptor.id);
        }
        state.issued.last_dataspace.0 += DATASPACE_ID_MARGIN;
        state.issued.last_shard.0 += SHARD_ID_MARGIN;
        state.issued.timestamp_limit = state.issued.timestamp_limit.max(clock.now_nanos());
        state
    }

    /// Returns the routes of all shards, in order.
    async fn fill_gaps(&mut self, choice: Choice, state: &mut State) -> Result<Vec<Arc<Route>>> {
        let kept = choice.kept.into_iter();
        let mut homes = kept.map(|kept| (kept.descriptor, kept.store)).collect_vec();
        let store = self.survivors.disks[0].store;
        for bounds in choice.gaps {
            state.issued.last_shard.0 += 1;
            let info = state.dataspaces.get(&bounds.dataspace);
            let descriptor = Descriptor {
                id: state.issued.last_shard,
                is_exclusive: info.is_some_and(|info| info.is_exclusive),
                bounds,
                epoch: 1,
            };
            self.survivors.disk(store).found(descriptor.clone()).await?;
            homes.push((descriptor, store));
        }
        homes.sort_by_key(|(shard, _)| (shard.bounds.dataspace, shard.bounds.range.start.clone()));
        let route =
            |(descriptor, store)| Arc::new(Route::new(descriptor, vec![store], Vec::new(), 0));
        Ok(homes.into_iter().map(route).collect())
    }

    /// On the store that holds the catalog.
    async fn found_master(self, state: State) -> Result<()> {
        let catalog = state.routes.locate(DataspaceId::DEFAULT, &[]);
        let home = catalog.map(|route| route.leader());
        self.survivors
            .write_all(&Memory::of_news(&state.news_since(None)))?;
        let mut marks = Vec::new();
        for survivor in self.survivors.disks {
            let file = survivor.file::<Checkpoint>();
            marks.push(survivor.file::<Mark>());
            file.remove()?;
            survivor.offline.raft().erase_group(GroupId::MASTER).await?;
            survivor.offline.close().await?;
            if home == Some(survivor.store) {
                file.write(&Checkpoint {
                    is_founding: true,
                    state: state.clone(),
                })?;
            }
        }
        marks.iter().try_for_each(RecordFile::remove)
    }
}

/// For one that was created in the last moments. Its shard key is not known, so it never splits.
fn unlisted_dataspace(descriptor: &Descriptor) -> DataspaceInfo {
    DataspaceInfo {
        id: descriptor.bounds.dataspace,
        created: Default::default(),
        is_exclusive: descriptor.is_exclusive,
        replicas: crate::placement::MASTER_REPLICAS,
        prefix: RoutingPrefix::Bytes(0),
    }
}
