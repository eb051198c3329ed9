//! A node's regular word with the master: its report and its oldest snapshot go out, and the
//! horizon and the news come back.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use albireo_shard::host::{ReportScope, ShardHost};
use tokio::sync::SetOnce;
use tokio::time::sleep;

use crate::group::Replicas;
use crate::messages::Heartbeat;
use crate::node::Node;

pub(crate) const INTERVAL: Duration = Duration::from_millis(500);

/// Changes are reported at once, but those of a burst share a heartbeat.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(2);

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// Longer than the master takes to elect a leader.
const CUT_OFF_AFTER: Duration = Duration::from_secs(3);

/// Runs while a heartbeat is unanswered. A shard's leader that reaches its followers but not the master gets no
/// timestamps and no orders, and nobody would stand against it.
async fn give_way_while_cut_off(node: &Node, host: &ShardHost) -> Infallible {
    loop {
        sleep(CUT_OFF_AFTER).await;
        // Otherwise the master is only slow, and would be so for the next leader too.
        let members = node.members();
        if members.into_iter().any(|member| !node.is_live(member)) {
            host.hand_over_leadership().await;
        }
    }
}

pub(crate) async fn beat(
    node: Arc<Node>,
    host: ShardHost,
    replicas: Arc<Replicas>,
    is_heard: Arc<SetOnce<()>>,
) {
    let stores = node.identity.stores.iter();
    let directories: Vec<_> = stores
        .map(|(store, path)| (*store, path.display().to_string()))
        .collect();
    let mut scope = ReportScope::Changes;
    for sequence in 1.. {
        let leader_found = node.leader_found.notified();
        let master_replicas = replicas.all();
        let heartbeat = Heartbeat {
            address: node.addresses.own.clone(),
            sequence,
            clock: node.settings.clock.now_nanos(),
            zone: node.settings.zone.clone(),
            directories: directories.clone(),
            floor: node.snapshots.floor(),
            report: host.report(scope),
            master_replicas: (master_replicas.iter())
                .map(|replica| replica.group.store())
                .collect(),
            known_index: node.view.rest().known_index(),
        };
        // If this one is lost, the leader sees the gap in the sequence and asks for everything.
        scope = ReportScope::Changes;
        let answer = tokio::select! {
            answer = node.ask(&heartbeat) => answer,
            never = give_way_while_cut_off(&node, &host) => match never {},
        };
        let pause = match answer {
            Ok(reply) => {
                node.snapshots.advance(reply.next);
                node.advance_horizon(reply.horizon);
                node.take_in(reply.news);
                let routes = node.view.routes.load_full();
                for hint in reply.hints {
                    routes
                        .get(hint.shard)
                        .inspect(|route| route.take_hint(hint));
                }
                if reply.wants_complete_report {
                    scope = ReportScope::All;
                    continue;
                }
                let _ = is_heard.set(());
                INTERVAL
            }
            Err(error) => {
                if node.failure.get().is_none() {
                    tracing::warn!("could not report to the master: {error}");
                }
                sleep(RETRY_INTERVAL).await;
                Duration::ZERO
            }
        };
        tokio::select! {
            () = sleep(pause) => {}
            () = leader_found => {}
            () = host.changed() => sleep(SHORTEST_INTERVAL).await,
        }
    }
}
