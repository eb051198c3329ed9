//! Spreads leaders over the nodes: busy shards by their load, and the others by their number.

use albireo_types::StoreId;

use super::fleet::FleetNode;
use super::{Activity, Condition, MASTER, Order, Round, ShardPicture};

const MOST_IN_A_ROUND: usize = 64;

pub(super) fn plan(round: &mut Round) {
    let steady = round.fleet.nodes.iter().filter(|node| may_lead(node));
    let (nodes, leaders) =
        steady.fold((0, 0), |(count, sum), node| (count + 1, sum + node.leaders));
    let tolerance = (leaders / u64::max(nodes, 1) / 10).max(1);

    let mut count = 0;
    for (position, shard) in round.shards() {
        if count == MOST_IN_A_ROUND || !round.is_free(position) {
            continue;
        }
        let target = match shard.route.is_first() {
            true => beside_master(round, shard),
            false => less_burdened(round, shard, tolerance),
        };
        if let Some((from, to)) = shard.leader.zip(target) {
            if let Some(node) = round.fleet.node_mut(from.node()) {
                node.leaders -= 1;
                node.load -= shard.load;
            }
            if let Some(node) = round.fleet.node_mut(to.node()) {
                node.leaders += 1;
                node.load += shard.load;
            }
            let shard = shard.id();
            round.give(position, Order::TransferLeader { shard, to });
            count += 1;
        }
    }
}

fn may_lead(node: &FleetNode) -> bool {
    node.condition == Condition::Steady && !node.is_draining
}

fn fit_voters<'a>(
    round: &'a Round,
    shard: &'a ShardPicture,
) -> impl Iterator<Item = (StoreId, &'a FleetNode)> {
    let voters = shard.route.replicas.iter();
    let held = voters.filter_map(|&store| Some((store, round.fleet.holder(store)?)));
    held.filter(|(_, node)| may_lead(node))
}

fn less_burdened(round: &Round, shard: &ShardPicture, tolerance: u64) -> Option<StoreId> {
    let leader = round.fleet.node(shard.leader?.node())?;
    let voters = fit_voters(round, shard);
    let busy = round.settings.split_load / 8;
    if shard.load > busy {
        let (store, node) = voters.min_by_key(|(_, node)| node.load)?;
        let margin = shard.load / 2 + leader.load / 10;
        (leader.load > node.load + shard.load + margin).then_some(store)
    } else {
        let (store, node) = voters.min_by_key(|(_, node)| node.leaders)?;
        // One that is nearly busy stays, or the two rules would take turns with it.
        (leader.leaders > node.leaders + tolerance && shard.load <= busy / 2).then_some(store)
    }
}

/// Most commits go through the catalog's shard, and each needs a timestamp. So that shard follows
/// the master's leader, and where it cannot, the master's leader follows it.
fn beside_master(round: &mut Round, shard: &ShardPicture) -> Option<StoreId> {
    let master = &round.picture.master;
    let home = master.leader?.node();
    if shard.route.voter_on(home).is_some() {
        let (store, _) = fit_voters(round, shard).find(|(_, node)| node.id == home)?;
        return (shard.leader != Some(store)).then_some(store);
    }
    let is_changing = |order: &Order| matches!(order, Order::ChangeMembers { shard: MASTER, .. });
    if master.activity == Activity::Idle && !round.orders.iter().any(is_changing) {
        let shared =
            fit_voters(round, master).filter(|(_, node)| shard.route.voter_on(node.id).is_some());
        let leader = shard.leader.map(StoreId::node);
        let (to, _) = shared.max_by_key(|(_, node)| Some(node.id) == leader)?;
        round
            .orders
            .push(Order::TransferLeader { shard: MASTER, to });
    }
    None
}
