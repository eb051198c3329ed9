//! Adding nodes, and draining them.

use std::time::Duration;

use albireo_types::{Error, NodeId, Result, ShardId};
use tokio::time::Instant;

use super::steering::cannot;
use super::{Leader, no_such_node};
use crate::group::{Change, News, NodeRecord};
use crate::placement::{Activity, Condition, MASTER, Picture, ShardPicture};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A drain is called off when nothing has moved, or been moving, for this long.
const STALL_PATIENCE: Duration = Duration::from_secs(30);

/// The groups that have, or are getting, a replica on `node`.
fn groups_on(picture: &Picture, node: NodeId) -> impl Iterator<Item = &ShardPicture> {
    let groups = picture.shards.iter().chain([&picture.master]);
    groups.filter(move |group| {
        let mut stores = group.route.members().chain(group.stores());
        stores.any(|store| store.node() == node)
    })
}

impl Leader {
    pub(super) async fn add_node(&self, record: NodeRecord) -> Result<(NodeId, News)> {
        let token = record.token;
        self.commit(&Change::AddNode(record)).await?;
        let state = self.state();
        let node = state.roster.node_with(token);
        let node = node.ok_or_else(|| Error::internal("a node was removed while it joined"))?;
        tracing::info!("node {node} has joined");
        let mut news = state.news_since(None);
        // It fetches the routes when it has started.
        news.first_routes.clear();
        Ok((node, news))
    }

    /// Marks the node, which is all that placement needs, and waits until the driver has removed it.
    pub(super) async fn drain(&self, node: NodeId) -> Result<()> {
        let is_gone = || self.state().roster.was_removed(node).then_some(());
        let draining = self.draining.lock().await;
        match self.state().roster.nodes.get(&node) {
            None => return is_gone().ok_or_else(|| no_such_node(node)),
            Some(record) if record.is_draining => {}
            Some(_) => {
                check_spare(&self.picture(), node, Condition::is_live)?;
                self.commit(&Change::SetDraining(node, true)).await?;
            }
        }
        drop(draining);

        let (mut fewest, mut last_progress) = (usize::MAX, Instant::now());
        while self.until(CHECK_INTERVAL, is_gone).await.is_none() {
            let picture = self.picture();
            let left: Vec<_> = groups_on(&picture, node).collect();
            let is_moving = |group: &&ShardPicture| matches!(group.activity, Activity::Moving(_));
            if left.len() < fewest || left.iter().any(is_moving) {
                (fewest, last_progress) = (fewest.min(left.len()), Instant::now());
            }
            let obstacle = match left.first() {
                Some(stuck) if last_progress.elapsed() > STALL_PATIENCE => {
                    Err(stalled(node, stuck))
                }
                Some(_) => check_spare(&picture, node, |condition| condition != Condition::Dead),
                None => Ok(()),
            };
            if let Err(error) = obstacle {
                self.commit(&Change::SetDraining(node, false)).await?;
                return is_gone().ok_or(error);
            }
        }
        Ok(())
    }

    /// A draining node that holds nothing any more.
    pub(super) fn drained_node(&self, picture: &Picture) -> Option<NodeId> {
        let mut draining = picture.nodes.iter().filter(|node| node.is_draining);
        let drained = draining.find(|node| {
            let census = self.census.lock();
            let mut replicas = census.shards.values().flat_map(|shard| &shard.replicas);
            groups_on(picture, node.id).next().is_none()
                && (!node.condition.is_live() || replicas.all(|held| held.store.node() != node.id))
        });
        drained.map(|node| node.id)
    }
}

fn stalled(node: NodeId, stuck: &ShardPicture) -> Error {
    let name = match stuck.id() {
        MASTER => "The master".to_owned(),
        ShardId(id) => format!("Shard {id}"),
    };
    let reason = match stuck.leader {
        None => "has no leader",
        Some(_) => "could not be moved",
    };
    cannot(format!("could not drain node {node}")).with_detail(format!("{name} {reason}."))
}

/// Refuses if some group would be left with fewer voters than it has now.
fn check_spare(picture: &Picture, node: NodeId, counts: impl Fn(Condition) -> bool) -> Result<()> {
    let others = picture
        .nodes
        .iter()
        .filter(|other| other.id != node && !other.is_draining);
    let available = others.filter(|other| counts(other.condition)).count();
    let groups = picture.shards.iter().chain([&picture.master]);
    let needed = groups
        .map(|group| group.route.replicas.len())
        .max()
        .unwrap_or(1);
    if available >= needed {
        return Ok(());
    }
    let error = cannot(format!(
        "cannot drain node {node}: too few nodes would be left"
    ));
    let detail = format!("Live nodes needed for the replicas: {needed}. Left: {available}.");
    Err(error.with_detail(detail).with_hint("Add a node first."))
}
