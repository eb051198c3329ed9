//! Gives every group the members that it should have: growth, repair, draining and zones.

use albireo_types::StoreId;

use super::fleet::{Fleet, voters_for};
use super::{Activity, MASTER, Order, Round, ShardPicture, Stores, is_same};

/// Returns whether any shard is waiting for, or has been given, such a change.
pub(super) fn plan(round: &mut Round) -> bool {
    let master = &round.picture.master;
    if takes_orders(master)
        && let Some((voters, standbys)) = better_members(&round.fleet, master, usize::MAX)
    {
        round.orders.push(Order::ChangeMembers {
            shard: MASTER,
            voters,
            standbys,
        });
    }
    // Whoever sees a shard with three votes may count on surviving the loss of any node.
    let most_voters = match master.route.replicas.len() {
        1 => 1,
        _ => usize::MAX,
    };

    let survey = Survey::of(&round.fleet);
    let mut needy: Vec<_> = (round.shards())
        .filter(|(_, shard)| takes_orders(shard) && !survey.is_sound(&round.fleet, shard))
        .map(|(position, shard)| (live_voters(&round.fleet, shard), position))
        .collect();
    // Those that are one failure from stopping go first.
    needy.sort_unstable();
    let mut is_repairing = false;
    let mut refusals = 0;
    for (_, position) in needy {
        let shard = &round.picture.shards[position];
        if !round.fleet.can_send(shard) {
            is_repairing = true;
        } else if let Some((voters, standbys)) = better_members(&round.fleet, shard, most_voters) {
            is_repairing = true;
            refusals += usize::from(!round.change_members(position, voters, standbys));
            if refusals > 8 * round.fleet.nodes.len() {
                break;
            }
        }
    }
    is_repairing
}

fn takes_orders(shard: &ShardPicture) -> bool {
    matches!(shard.activity, Activity::Idle | Activity::Resting) && shard.leader.is_some()
}

fn live_voters(fleet: &Fleet, shard: &ShardPicture) -> usize {
    let holders = (shard.route.replicas.iter()).filter_map(|&store| fleet.holder(store));
    holders.filter(|node| node.condition.is_live()).count()
}

/// Tells most shards apart quickly as needing nothing.
struct Survey {
    members: usize,
    /// How many zones have a node that takes replicas.
    zones: usize,
}

impl Survey {
    fn of(fleet: &Fleet) -> Survey {
        let open = fleet.nodes.iter().filter(|node| node.takes_replicas());
        let zones: hashbrown::HashSet<_> = open.map(|node| node.zone).collect();
        Survey {
            members: fleet.member_count(),
            zones: zones.len(),
        }
    }

    fn is_sound(&self, fleet: &Fleet, shard: &ShardPicture) -> bool {
        let (voters, learners) = (&shard.route.replicas, &shard.route.learners);
        let crowding = |&store: &StoreId| {
            let node = fleet.holder(store).filter(|node| node.keeps_replicas());
            node.map(|node| fleet.count_in_zone(node.zone, voters))
        };
        let fair_crowding = voters.len().div_ceil(self.zones.max(1));
        voters.len() == voters_for(shard.wanted_replicas, self.members)
            && learners.len() == usize::from(self.members == 2)
            && learners.iter().all(|&store| fleet.keeps(store))
            && (voters.iter().map(crowding)).all(|count| count.is_some_and(|n| n <= fair_crowding))
    }
}

/// The voters and standbys that the shard should have now, if it has others.
fn better_members(
    fleet: &Fleet,
    shard: &ShardPicture,
    most_voters: usize,
) -> Option<(Stores, Stores)> {
    let (present, learners) = (&shard.route.replicas, &shard.route.learners);
    let target = voters_for(shard.wanted_replicas, fleet.member_count()).min(most_voters);
    // A group gives up votes only when it has more than were asked for.
    let target = target.max(present.len().min(shard.wanted_replicas.into()));

    let (mut voters, mut leaving): (Stores, Stores) =
        (present.iter().copied()).partition(|&store| fleet.keeps(store));
    voters.sort_by_key(|&store| Some(store) != shard.leader);
    voters.truncate(target);
    while voters.len() < target
        && let Some(home) = fleet.best_home(shard, &voters)
    {
        voters.push(home);
    }
    // With nowhere to go, a lost voter keeps its place: it may return.
    leaving.retain(|store| voters.iter().all(|other| other.node() != store.node()));
    leaving.sort_by_key(|&store| {
        !fleet
            .holder(store)
            .is_some_and(|node| node.condition.is_live())
    });
    let vacancies = target - voters.len();
    voters.extend(leaving.into_iter().take(vacancies));
    if voters.len() == 2 && present.len() == 1 {
        voters = present[..].into();
    }
    if is_same(&voters, present) && shard.activity == Activity::Idle {
        spread_over_zones(fleet, shard, &mut voters);
    }

    let mut standbys = Stores::new();
    if voters.len() == 1 {
        let is_fit = |store: &StoreId| fleet.keeps(*store) && store.node() != voters[0].node();
        let kept = learners.iter().copied().find(is_fit);
        standbys.extend(kept.or_else(|| fleet.best_home(shard, &voters)));
    }
    let is_change = !is_same(&voters, present) || !is_same(&standbys, learners);
    is_change.then_some((voters, standbys))
}

/// Moves one voter out of the most crowded zone, if another has fewer by two.
fn spread_over_zones(fleet: &Fleet, shard: &ShardPicture, voters: &mut Stores) -> Option<()> {
    let crowding = |store: StoreId, among: &[StoreId]| {
        let node = fleet.node(store.node());
        node.map_or(0, |node| fleet.count_in_zone(node.zone, among))
    };
    let (position, &crowded) = (voters.iter().enumerate())
        .max_by_key(|&(_, &store)| (crowding(store, voters), Some(store) != shard.leader))?;
    let home = fleet.best_home(shard, voters)?;
    let has_room = fleet.holder(home)?.has_room();
    if has_room && crowding(home, voters) + 1 < crowding(crowded, voters) {
        voters[position] = home;
    }
    Some(())
}
