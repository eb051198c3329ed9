//! Becoming a member: founding a cluster, joining one, or coming back to one.

mod addresses;
mod identity;
mod memory;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use albireo_rpc::{CallError, Identity};
use albireo_shard::Timestamps;
use albireo_types::{Error, NodeId, Result, SqlState, StoreId};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep};

pub(crate) use addresses::{AddressBook, keep_in_touch};
pub(crate) use identity::{Directories, NodeIdentity, Recoveries, read_store};
pub(crate) use memory::{Memory, TIMESTAMP_MARGIN, keep_memory};

use crate::dataspace::check_replicas;
use crate::group::{Address, Checkpoint, NodeRecord, State};
use crate::messages::{AddNode, Admission, Join};
use crate::node::Node;
use crate::record_file::RecordFile;
use crate::recovery;
use crate::settings::ClusterSettings;
use crate::timestamps::NodeTimestamps;

pub(crate) const FOUNDER: NodeId = NodeId(1);

const JOIN_PAUSE: Duration = Duration::from_millis(100);
const JOIN_REMINDER: Duration = Duration::from_secs(10);

/// A node that knows who it is, and can open its disks. [`Master::start`](crate::Master::start) takes it from there.
pub struct Member(pub(crate) Arc<Node>);

impl Member {
    /// With empty directories this founds a cluster, or waits for as long as it takes to join one.
    /// Otherwise it needs no other node, but fails if those that it reaches turn it away.
    pub async fn establish(settings: ClusterSettings) -> Result<Member> {
        check_replicas(settings.replicas)?;
        settings.network.advertise(&settings.peer_address);
        let mut directories = Directories::read(&settings.disk, &settings.directories)?;
        recovery::check_finished(&settings.disk, directories.claimed())?;
        let (owner, memory) = match directories.owner() {
            Some(owner) => (owner, Memory::read(&settings.disk, directories.claimed())?),
            None if settings.join.is_empty() => found(&settings, &directories)?,
            None => join(&settings, &mut directories).await?,
        };
        if memory.was_removed {
            return Err(removed(owner.node));
        }
        let identity = directories.claim(owner, &memory)?;
        settings.network.identify(owner);

        let listed = memory
            .roster
            .nodes
            .get(&owner.node)
            .map(|record| &record.address);
        let earlier = memory.addresses.get(&owner.node).into_iter().chain(listed);
        let last_run = earlier.map(|address| address.run).max();
        let address = Address {
            run: next_run(&settings, last_run.unwrap_or(0)),
            text: settings.peer_address.clone(),
        };
        let addresses = AddressBook::new(owner.node, address);
        let node = Arc::new(Node::new(settings, identity, addresses));
        memory.restore(&node);
        memory::write(&node);
        addresses::serve_greetings(&node);
        serve_joins(&node);
        if let Err(refusal) = addresses::greet_at_start(&node).await {
            memory::note_refusal(&node, &refusal);
            return Err(refusal);
        }
        Ok(Member(node))
    }

    pub fn node(&self) -> NodeId {
        self.0.id()
    }

    pub fn cluster(&self) -> u128 {
        self.0.identity.cluster
    }

    /// The data directories, but for those that cannot be read.
    pub fn stores(&self) -> &[(StoreId, PathBuf)] {
        &self.0.identity.stores
    }

    pub fn is_founder(&self) -> bool {
        self.node() == FOUNDER
    }

    pub fn timestamps(&self) -> Arc<dyn Timestamps> {
        Arc::new(NodeTimestamps(self.0.clone()))
    }
}

pub(crate) fn removed(node: NodeId) -> Error {
    let message = format!("node {node} was removed from the cluster");
    Error::new(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message)
        .with_hint("To add it again, empty its data directories.")
}

pub(crate) fn is_removal(error: &Error) -> bool {
    error.state == SqlState::INVALID_AUTHORIZATION_SPECIFICATION
}

/// The clock keeps runs rising if the last was forgotten, and the last does if the clock went back.
fn next_run(settings: &ClusterSettings, last: u64) -> u64 {
    (settings.clock.now_nanos() / 1_000_000).max(last + 1)
}

fn new_record(settings: &ClusterSettings, stores: Vec<StoreId>, token: u128) -> NodeRecord {
    NodeRecord {
        address: Address {
            run: 0,
            text: settings.peer_address.clone(),
        },
        zone: settings.zone.clone(),
        stores,
        is_draining: false,
        token,
    }
}

/// The cluster exists once a directory has its identity. Until then, the next start founds anew.
fn found(settings: &ClusterSettings, directories: &Directories) -> Result<(Identity, Memory)> {
    let record = new_record(settings, directories.first_stores(FOUNDER), rand::random());
    let state = State::founding(record, settings.replicas);
    let memory = Memory::of_news(&state.news_since(None));
    RecordFile::new(&settings.disk, &settings.directories[0]).write(&Checkpoint {
        is_founding: true,
        state,
    })?;
    let owner = Identity {
        cluster: rand::random(),
        node: FOUNDER,
    };
    Ok((owner, memory))
}

async fn join(
    settings: &ClusterSettings,
    directories: &mut Directories,
) -> Result<(Identity, Memory)> {
    // Left by a founding that was cut short.
    RecordFile::<Checkpoint>::new(&settings.disk, &settings.directories[0]).remove()?;
    let stores = directories.first_stores(NodeId::MIN);
    let request = Join(new_record(settings, stores, directories.join_token()?));
    let mut attempts: FuturesUnordered<_> = (settings.join.iter())
        .map(|address| join_at(settings, address, &request))
        .collect();
    // One address may have passed to another cluster, so only a refusal by all of them is final.
    let mut refusal = Error::internal("there is no address to join");
    while let Some(attempt) = attempts.next().await {
        match attempt {
            Ok(Admission {
                cluster,
                node,
                news,
            }) => {
                tracing::info!("joined the cluster as node {node}");
                return Ok((Identity { cluster, node }, Memory::of_news(&news)));
            }
            Err(error) if attempts.is_empty() => refusal = error,
            Err(error) => tracing::error!("could not join: {error}"),
        }
    }
    Err(refusal)
}

async fn join_at(settings: &ClusterSettings, address: &str, request: &Join) -> Result<Admission> {
    let mut reminder = Instant::now() + Duration::from_secs(1);
    loop {
        let obstacle = match settings.network.call_address(address, request).await {
            Ok(admission) => return Ok(admission),
            Err(CallError::Failed(error)) if error.state == SqlState::INVALID_PASSWORD => {
                return Err(error);
            }
            Err(error) => Error::from(error),
        };
        if Instant::now() > reminder {
            tracing::warn!("waiting to join the cluster at {address}: {obstacle}");
            reminder = Instant::now() + JOIN_REMINDER;
        }
        sleep(JOIN_PAUSE).await;
    }
}

fn serve_joins(node: &Arc<Node>) {
    let weak = Arc::downgrade(node);
    node.network().serve(move |_, Join(record)| {
        let node = weak.upgrade();
        async move {
            let node = node.ok_or_else(crate::node::stopping)?;
            let (id, news) = node.ask(&AddNode(record)).await?;
            Ok(Admission {
                cluster: node.identity.cluster,
                node: id,
                news,
            })
        }
    });
}
