//! Answers the requests for the master's leader, or says who that is.

use std::sync::Arc;

use albireo_types::{NodeId, Result, SqlState};

use super::{Leader, deposed};
use crate::messages::{
    AddNode, AdvanceHorizon, CreateDataspace, DrainNode, DropDataspace, FetchNews, FindMiddle,
    ForLeader, Heartbeat, ListNodes, ListShards, MergeShards, MoveShard, NotLeader, SplitShard,
    TakeTimestamps,
};
use crate::node::Node;

pub(crate) fn serve(node: &Arc<Node>) {
    answer(node, |leader, _, TakeTimestamps(demand)| async move {
        leader.issue(demand).await
    });
    answer_in_background(node, |leader, from, heartbeat: Heartbeat| async move {
        leader.hear(from, heartbeat).await
    });
    answer_in_background(node, |leader, _, FetchNews { known_index }| async move {
        leader.confirm().await?;
        Ok(leader.state().news_since(known_index))
    });
    answer_in_background(node, |leader, _, AdvanceHorizon| async move {
        Ok(leader.gather_floors().await)
    });
    answer_in_background(node, |leader, _, AddNode(record)| async move {
        leader.add_node(record).await
    });
    answer_in_background(node, |leader, _, ListNodes| async move {
        leader.list_nodes().await
    });
    answer_in_background(node, |leader, _, ListShards| async move {
        leader.list_shards().await
    });
    answer_in_background(
        node,
        |leader, _, CreateDataspace { token, spec }| async move {
            leader.create_dataspace(token, spec).await
        },
    );
    answer_in_background(node, |leader, _, DropDataspace(id)| async move {
        leader.drop_dataspace(id).await
    });
    answer_in_background(node, |leader, _, FindMiddle(shard)| async move {
        leader.find_middle(shard).await
    });
    answer_in_background(
        node,
        |leader, _, SplitShard { dataspace, key }| async move {
            leader.split_on_request(dataspace, &key).await
        },
    );
    answer_in_background(node, |leader, _, MergeShards { left, right }| async move {
        leader.merge_on_request(left, right).await
    });
    answer_in_background(
        node,
        |leader, _, MoveShard { shard, from, to }| async move {
            leader.move_on_request(shard, from, to).await
        },
    );
    answer_in_background(node, |leader, _, DrainNode(node)| async move {
        leader.drain(node).await
    });
}

/// `handler` runs on the network's thread.
fn answer<R: ForLeader, F: Future<Output = Result<R::Answer>> + Send + 'static>(
    node: &Arc<Node>,
    handler: impl Fn(Arc<Leader>, NodeId, R) -> F + Send + Sync + 'static,
) {
    let weak = Arc::downgrade(node);
    node.network().serve(move |from, request: R| {
        let node = weak.upgrade();
        let leader = node.as_ref().and_then(|node| node.leading.load_full());
        let hint = node.and_then(|node| node.leader());
        let answering = leader.map(|leader| handler(leader, from, request));
        async move {
            let Some(answering) = answering else {
                return Ok(Err(NotLeader(hint)));
            };
            match answering.await {
                Err(error) if is_loss_of_lead(error.state) => Ok(Err(NotLeader(None))),
                answer => answer.map(Ok),
            }
        }
    });
}

/// `handler` may take its time, and goes on if the caller does not wait.
fn answer_in_background<R: ForLeader, F: Future<Output = Result<R::Answer>> + Send + 'static>(
    node: &Arc<Node>,
    handler: impl Fn(Arc<Leader>, NodeId, R) -> F + Send + Sync + 'static,
) {
    answer(node, move |leader, from, request| {
        let task = leader.spawn(|leader| handler(leader, from, request));
        async { task.await.ok().flatten().unwrap_or_else(|| Err(deposed())) }
    });
}

fn is_loss_of_lead(state: SqlState) -> bool {
    state == SqlState::SERIALIZATION_FAILURE || state == SqlState::STATEMENT_COMPLETION_UNKNOWN
}
